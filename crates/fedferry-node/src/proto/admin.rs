//! The admin commands with which a server starts and ends a job at a site. `fedferry-admin` has their envelope, and
//! serves those about resources itself.

use anyhow::{Context, Result};
use bytes::Bytes;
use fedferry_admin::{AdminMessage, Person, header, topic};
use fedferry_core::{Map, Shareable, Value};
use serde_json::{Value as Json, json};

use super::texts;

/// Both the channel and the cell topic of every admin command.
pub(crate) const CHANNEL: &str = "admin";
pub(crate) const SHELL: &str = "sys.shell";
/// NVFlare shows the reply to a shell command as it is, so this is all that marks a failure.
pub(crate) const SHELL_FAILED: &str = "Error: ";
/// Why a site that is stopping takes no job. The coordinator knows by it that the site may be back.
pub(crate) const SHUTTING_DOWN: &str = "the site is shutting down";
/// Why a site holds nothing for a job whose app it has not seen.
pub(crate) const SEND_THE_APP: &str = "the site must see the app before it holds resources";
/// How a refusal begins that lasts until the site's operator has decided, and one that lasts.
pub(crate) const AWAITS_APPROVAL: &str = "the site's operator has yet to approve";
pub(crate) const REFUSED_BY_POLICY: &str = "the site's operator does not allow it";

const APP_NAME: &str = "app_name";
const BYOC: &str = "byoc";
const CONFIG: &str = "fedferry_config";
const SITE_KEYS: &str = "fedferry_site_keys";
const RANGE_UNSET: &str = "fedferry_range_unset";
const STUDY: &str = "fedferry_study";
const METRIC: &str = "fedferry_metric";
const WAITS_FOR_APPROVAL: &str = "fedferry_waits_for_approval";

/// Makes the commands for one job.
pub(crate) struct JobCommands {
    pub(crate) id: String,
    /// What the ids of all the job's attempts begin with.
    pub(crate) study: String,
    pub(crate) name: String,
    pub(crate) resources: Map,
    /// The score that decides the best model.
    pub(crate) metric: Option<String>,
    /// Whether it has secure aggregation with no `range`.
    pub(crate) is_range_unset: bool,
    pub(crate) submitter: Person,
    /// A signed zip.
    pub(crate) app: Bytes,
}

impl JobCommands {
    /// [`CheckReply`] reads its reply.
    pub(crate) fn check_resources(&self) -> AdminMessage {
        self.about_resources(topic::CHECK_RESOURCE)
    }

    pub(crate) fn cancel_hold(&self, token: &str) -> AdminMessage {
        self.about_resources(topic::CANCEL_RESOURCE)
            .with_header(header::TOKEN, token)
    }

    /// `config` is that of the one site which gets this command. [`JobDetails`] reads it.
    pub(crate) fn deploy(&self, config: Map) -> AdminMessage {
        let command =
            AdminMessage::new(topic::DEPLOY, self.app.clone()).with_header(APP_NAME, &self.name);
        self.about_job(command.authorized_as("submit_job", &self.submitter))
            .with_header(header::JOB_META, self.meta().with(CONFIG, config))
    }

    /// `config` is as in [`deploy`](Self::deploy), and its `site_keys` are from `[site_config]`.
    pub(crate) fn start(&self, token: &str, config: Map, site_keys: Vec<String>) -> AdminMessage {
        let meta = self
            .meta()
            .with(CONFIG, config)
            .with(SITE_KEYS, Value::from_iter(site_keys))
            .with(RANGE_UNSET, self.is_range_unset)
            .with(STUDY, &self.study);
        self.about_resources(topic::START_JOB)
            .with_header(header::JOB_META, meta)
            .with_header(header::TOKEN, token)
    }

    /// [`AbortReply`] reads its reply.
    pub(crate) fn abort(&self) -> AdminMessage {
        self.about_job(
            AdminMessage::new(topic::ABORT, ()).authorized_as("abort_job", &self.submitter),
        )
    }

    fn about_resources(&self, topic: &str) -> AdminMessage {
        self.about_job(AdminMessage::new(topic, self.resources.clone()))
    }

    fn about_job(&self, command: AdminMessage) -> AdminMessage {
        command
            .with_header(header::JOB_ID, &self.id)
            .with_header(header::JOB_META, self.meta())
    }

    fn meta(&self) -> Map {
        Map::new()
            .with("name", &self.name)
            .with("job_id", &self.id)
            .with(METRIC, self.metric.as_deref())
            .with(WAITS_FOR_APPROVAL, true)
    }
}

/// What fedferry's coordinator adds to a job's meta for one site.
pub(crate) struct JobDetails {
    pub(crate) config: Map,
    /// Only a start has this and the next two.
    pub(crate) study: Option<String>,
    /// Those in `config` that the job sets for this site alone.
    pub(crate) site_keys: Vec<String>,
    pub(crate) is_range_unset: bool,
    pub(crate) metric: Option<String>,
    /// Whether the server sends the app when asked, and asks again until that is approved.
    pub(crate) waits_for_approval: bool,
}

impl JobDetails {
    pub(crate) fn decode(meta: &Map) -> Self {
        Self {
            config: meta.map(CONFIG).cloned().unwrap_or_default(),
            study: meta.str(STUDY).map(String::from),
            site_keys: texts(meta.list(SITE_KEYS)),
            is_range_unset: meta.is_set(RANGE_UNSET),
            metric: meta.str(METRIC).map(String::from),
            waits_for_approval: meta.is_set(WAITS_FOR_APPROVAL),
        }
    }
}

pub(crate) enum CheckReply {
    Held { token: String },
    Refused { reason: String, is_busy: bool },
}

impl CheckReply {
    pub(crate) fn decode(reply: AdminMessage) -> Self {
        let headers = Shareable::try_from(reply.body).unwrap_or_default().headers;
        let text = headers.str(header::TOKEN).unwrap_or_default().to_owned();
        if headers.is_set(header::ENOUGH) {
            Self::Held { token: text }
        } else {
            Self::Refused {
                reason: text,
                is_busy: headers.is_set(header::BUSY),
            }
        }
    }
}

pub(crate) struct AbortReply {
    /// If so, a report of the job's end will follow.
    pub(crate) was_running: bool,
}

impl AbortReply {
    pub(crate) fn decode(reply: &AdminMessage) -> Self {
        Self {
            was_running: reply.headers.is_set(header::WAS_RUNNING),
        }
    }
}

/// The id of the job that a command is about.
pub(crate) fn job_id(command: &AdminMessage) -> Result<&str> {
    command.required(header::JOB_ID).map_err(anyhow::Error::msg)
}

/// The person who gave a command, unless the server gave it by itself.
pub(crate) fn user(command: &AdminMessage) -> Option<&str> {
    command
        .headers
        .str("_userName")
        .filter(|user| !user.is_empty())
}

/// The command that hands a site a job's app.
pub(crate) struct Deploy<'a> {
    pub(crate) app_name: &'a str,
    pub(crate) meta: JobMeta,
    pub(crate) details: JobDetails,
    pub(crate) zip: &'a [u8],
}

impl<'a> Deploy<'a> {
    pub(crate) fn decode(command: &'a AdminMessage) -> Result<Self> {
        let meta = command.headers.map(header::JOB_META);
        let meta = meta.context("the command lacks the job's meta")?;
        Ok(Self {
            app_name: command.required(APP_NAME).map_err(anyhow::Error::msg)?,
            meta: JobMeta::decode(meta),
            details: JobDetails::decode(meta),
            zip: command.body.as_bin().context("the command holds no app")?,
        })
    }
}

/// What the server says of a job. A site stores all of it, since NVFlare's worker reads more than we do.
#[derive(serde::Deserialize)]
#[serde(transparent)]
pub(crate) struct JobMeta(Json);

impl JobMeta {
    pub(crate) fn decode(meta: &Map) -> Self {
        Self(json!(meta))
    }

    fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.0["name"].as_str()
    }

    /// Only NVFlare has several apps in a job, and so a map of which goes where.
    pub(crate) fn is_from_nvflare(&self) -> bool {
        self.0["deploy_map"].is_object()
    }

    pub(crate) fn submitter(&self) -> Person {
        Person::new(
            self.text("submitter_name"),
            self.text("submitter_org"),
            self.text("submitter_role"),
        )
    }

    /// The privacy scope that it asks for, which is empty for the site's default.
    pub(crate) fn scope(&self) -> &str {
        self.text("scope")
    }

    /// What an NVFlare job's meta has for its code to read, and its privacy scope, each in JSON by a dotted key.
    pub(crate) fn settings(&self) -> impl Iterator<Item = (String, String)> {
        let properties = &self.0["custom_props"];
        let mut settings: Vec<_> = match properties {
            Json::Null => Vec::new(),
            Json::Object(each) => each
                .iter()
                .map(|(key, value)| (format!("custom_props.{key}"), value))
                .collect(),
            other => vec![("custom_props".into(), other)],
        };
        if !self.scope().is_empty() {
            settings.push(("scope".into(), &self.0["scope"]));
        }
        settings
            .into_iter()
            .map(|(key, value)| (key, value.to_string()))
    }

    pub(crate) fn uses_predeployed_flower(&self) -> bool {
        self.0["flower_predeployed"] == true
    }

    /// NVFlare counts a container image or interpreter of the submitter's choice as their own code, whatever the
    /// launcher.
    pub(crate) fn names_its_own_program(&self, site: &str) -> bool {
        let meta = &self.0;
        let specs = [
            &meta["launcher_spec"]["default"],
            &meta["launcher_spec"][site],
            &meta["resource_spec"][site],
        ];
        let mut launchers = specs
            .into_iter()
            .flat_map(|spec| ["docker", "k8s", "slurm"].map(|mode| &spec[mode]));
        let keys = [
            "image",
            "python_path",
            "entrypoint",
            "additional_node_command",
        ];
        launchers.any(|launcher| keys.iter().any(|key| !launcher[key].is_null()))
    }

    /// The first key that a start must leave as it was deployed, and does not.
    pub(crate) fn changed_since(&self, deployed: &Self) -> Option<&'static str> {
        let fixed = ["job_id", "resource_spec", "launcher_spec", "scope", "study"];
        fixed.into_iter().find(|key| self.0[key] != deployed.0[key])
    }

    /// Whether a stored meta says that the app brings its own code.
    pub(crate) fn is_byoc(&self) -> bool {
        self.0[BYOC] == true
    }

    /// The text to store. `byoc` comes from what the site saw, never from what the server says: it lifts the worker's
    /// list of allowed classes.
    pub(crate) fn into_stored(mut self, byoc: bool) -> String {
        self.0[BYOC] = byoc.into();
        format!("{:#}", self.0)
    }
}
