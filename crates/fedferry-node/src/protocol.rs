//! The words that site and server share. All but those that start with `fedferry` are NVFlare's.

use fedferry_core::{Map, Shareable, Value};

pub(crate) const SERVER: &str = "server";
/// The NVFlare whose protocol this is, and whose worker a site can start.
pub(crate) const NVFLARE_RELEASE: &str = "2.9";

/// Joining and leaving, between a site and the server.
pub(crate) mod member {
    pub(crate) const CHANNEL: &str = "task";
    pub(crate) const CHALLENGE: &str = "challenge";
    pub(crate) const REGISTER: &str = "register";
    pub(crate) const HEARTBEAT: &str = "heart_beat";
    /// Reports success too.
    pub(crate) const OUTCOME: &str = "report_job_failure";
    pub(crate) const QUIT: &str = "quit";

    pub(crate) const NAME: &str = "client_name";
    pub(crate) const PROJECT: &str = "project_name";
    pub(crate) const TOKEN: &str = "__token__";
    pub(crate) const TOKEN_SIGNATURE: &str = "__token_signature__";
    pub(crate) const SESSION: &str = "ssid";
    pub(crate) const JOB_IDS: &str = "job_ids";
    /// Beside those, the jobs that hold resources and have not started.
    pub(crate) const HELD_FOR: &str = "fedferry_held_for";
    pub(crate) const ABORT_JOBS: &str = "abort_jobs";
    pub(crate) const PROTOCOL_VERSION: &str = "federation_protocol_version";
    pub(crate) const FEDFERRY_VERSION: &str = "fedferry_version";
}

/// Both the channel and the cell topic of every admin command.
pub(crate) const ADMIN: &str = "admin";

/// Tasks and results, between a job's two cells.
pub(crate) mod task {
    pub(crate) const CHANNEL: &str = "server_command";
    pub(crate) const GET: &str = "get_task";
    pub(crate) const SUBMIT: &str = "submit_update";

    /// In the reply to `get_task`: a task's name, or one of the two below.
    pub(crate) const NEXT: &str = "task_name";
    pub(crate) const TRY_AGAIN: &str = "__try_again__";
    pub(crate) const END_RUN: &str = "__end_run__";
    pub(crate) const WAIT: &str = "__wait_time__";
    pub(crate) const ID: &str = "__task_id__";
    pub(crate) const NAME: &str = "__task_name__";
    pub(crate) const COOKIES: &str = "__cookie_jar__";
    pub(crate) const ROUND: &str = "current_round";
    pub(crate) const ROUNDS: &str = "num_rounds";
    /// In a result's meta: the scores of the model that the site was given.
    pub(crate) const SCORES: &str = "initial_metrics";
    pub(crate) const TRAIN: &str = "train";
}

/// Other messages between a job's two cells.
pub(crate) mod aux {
    pub(crate) const CHANNEL: &str = "aux_communication";
    pub(crate) const SYNC: &str = "__sync_runner__";
    pub(crate) const HEARTBEAT: &str = "__job_heartbeat__";
    pub(crate) const TASK_CHECK: &str = "__task_check__";
    pub(crate) const END_RUN: &str = "__end_run__";
    /// Carries one metric to NVFlare.
    pub(crate) const EVENT: &str = "fed.event";
    pub(crate) const METRICS: &str = "fedferry.metrics";

    pub(crate) const TOPIC: &str = "__topic__";
    pub(crate) const CODE: &str = "__rc__";
    pub(crate) const OK: &str = "OK";
    pub(crate) const TASK_UNKNOWN: &str = "TASK_UNKNOWN";
    pub(crate) const TOPIC_UNKNOWN: &str = "TOPIC_UNKNOWN";
    /// In `SYNC` and its reply: what each end can do beyond NVFlare.
    pub(crate) const FEATURES: &str = "fedferry_features";
}

/// What fedferry peers can do that NVFlare cannot.
pub(crate) mod feature {
    pub(crate) use fedferry_tensor::net::BLOCKS_FEATURE as BLOCKS;
    /// `get_task` is held until there is a task.
    pub(crate) const HELD_TASKS: &str = "held_tasks";
    /// Metrics go in numbered batches that are acknowledged.
    pub(crate) const METRIC_BATCHES: &str = "metric_batches";
    pub(crate) const ALL: [&str; 3] = [BLOCKS, HELD_TASKS, METRIC_BATCHES];
}

/// How a job ended at a site.
pub(crate) mod code {
    pub(crate) const DONE: i64 = 0;
    /// A failure that leaves the job's fate to the server.
    pub(crate) const LATE_FAILURE: i64 = 1;
    pub(crate) const ABORTED: i64 = 9;
    pub(crate) const EXCEPTION: i64 = 101;
    /// The job's process never came up.
    pub(crate) const INFRASTRUCTURE: i64 = 104;
}

/// A Shareable that says who sends it, in NVFlare's `FLContext`.
pub(crate) fn from_peer(properties: &Map) -> Shareable {
    let public =
        |(key, value): (&Value, &Value)| (key.clone(), Map::new().with("value", value.clone()).with("mask", 0));
    let context = vec![Value::Nil, properties.iter().map(public).collect::<Map>().into()];
    let decomposer = "nvflare.apis.utils.decomposers.flare_decomposers.ContextDecomposer";
    Shareable::new()
        .with_header("__peer_ctx__", Value::object("nvflare.apis.fl_context.FLContext", decomposer, context))
}
