use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fedferry_job::support::{Limits, Meters};
use fedferry_launch::Console;

type SetLogLevel = dyn Fn(&str) -> anyhow::Result<()> + Send + Sync;

/// What the operator said on the command line.
#[derive(Clone)]
pub struct Options {
    /// The interpreter of stock workers, and of the scripts of NVFlare's Client API.
    pub python: PathBuf,
    /// Whether an app that can run either way runs natively even if the site has NVFlare.
    pub prefers_native: bool,
    /// How long a stock worker may take to say that it has started.
    pub start_within: Duration,
    /// Where metrics and health are served.
    pub monitor: Option<SocketAddr>,
    /// How long a job's folder outlasts the job.
    pub prune_after: Duration,
    pub use_proxy: bool,
    /// In place of the log in each native job's folder.
    pub trainer_log: Option<PathBuf>,
    /// The output folder of the `run` that has started this site. What must outlast the kit goes there.
    pub run_output: Option<PathBuf>,
    /// The user's folder that the app of that `run` is a copy of.
    pub own_app: Option<PathBuf>,
    /// What trainers have of its terminal.
    pub console: Console,
    pub limits: Limits,
    pub meters: Meters,
    /// For an admin who asks for another level, by its name.
    pub set_log_level: Arc<SetLogLevel>,
}
