//! The admin commands with which a server starts and ends a job at a site. `fedferry-admin` has their envelope, and
//! serves those about resources itself.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_admin::{AdminMessage, Person, Refusal, header, topic};
use fedferry_core::{Map, Shareable, Value};
use fedferry_net::Certificate;
use fedferry_resource::Requirement;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::seal::{Seal, Sealed, Seals, hash_of_app};
use super::texts;
use crate::software::Versions;
use crate::spec::JobSpec;

/// Both the channel and the cell topic of every admin command.
pub const CHANNEL: &str = "admin";
pub const SHELL: &str = "sys.shell";
/// The reply is a JSON list of the shares that the site has free.
pub const FREE_RESOURCES: &str = "fedferry.free_resources";
/// It brings what a deploy does, and changes nothing. The reply is a [`Readiness`] in JSON.
pub const CHECK_JOB: &str = "fedferry.check_job";

const RESOURCES: &str = "fedferry_resources";
const APP_NAME: &str = "app_name";
const APP: &str = "fedferry_app";
const SEAL: &str = "fedferry_seal";
const REVOKED: &str = "fedferry_revoked";
const LOST_FILES: &str = "fedferry_lost_files";
const BYOC: &str = "byoc";
const CONFIG: &str = "fedferry_config";
const SITE_KEYS: &str = "fedferry_site_keys";
const RANGE_UNSET: &str = "fedferry_range_unset";
const STUDY: &str = "fedferry_study";
const METRIC: &str = "fedferry_metric";
const ONLY_ASKS: &str = "fedferry_only_asks";
const WAITS_FOR_APPROVAL: &str = "fedferry_waits_for_approval";

/// Makes the commands for one job.
pub struct JobCommands {
    pub id: String,
    /// What the ids of all the job's attempts begin with.
    pub study: String,
    pub job: Arc<JobSpec>,
    pub seals: Seals,
    /// Who has made those.
    pub signer: Certificate,
    /// Whether the app is the study's earlier one, less some of its files.
    pub has_lost_files: bool,
}

impl JobCommands {
    /// [`hold_token`] reads its reply. Unless it `is_turn`, the site holds nothing, and refuses with whatever else
    /// stands in the job's way.
    pub fn check_resources(&self, is_turn: bool) -> AdminMessage {
        let meta = self.meta().with(ONLY_ASKS, !is_turn);
        self.about_resources(topic::CHECK_RESOURCE)
            .with_header(header::JOB_META, meta)
    }

    pub fn cancel_hold(&self, token: &str) -> AdminMessage {
        self.about_resources(topic::CANCEL_RESOURCE)
            .with_header(header::TOKEN, token)
    }

    /// [`Deploy`] reads it. `app` is a zip.
    pub fn deploy(&self, site: &str, app: Bytes) -> AdminMessage {
        let command = AdminMessage::new(topic::DEPLOY, app)
            .with_header(APP_NAME, &self.job.name)
            .authorized_as("submit_job", &self.submitter());
        self.about_job(command)
            .with_header(header::JOB_META, self.sealed_meta(site))
    }

    /// [`Deploy`] reads it too, and [`wanted_resources`].
    pub fn check_job(&self, site: &str, app: Bytes) -> AdminMessage {
        let mut command = self.deploy(site, app);
        command.topic = CHECK_JOB.into();
        command.with_header(RESOURCES, self.resources())
    }

    /// `revoked` is the root's revocation list in PEM form.
    pub fn start(&self, site: &str, token: &str, revoked: Option<String>) -> AdminMessage {
        let meta = self
            .sealed_meta(site)
            .with(STUDY, &self.study)
            .with(LOST_FILES, self.has_lost_files)
            .with(REVOKED, revoked);
        self.about_resources(topic::START_JOB)
            .with_header(header::JOB_META, meta)
            .with_header(header::TOKEN, token)
    }

    /// [`AbortReply`] reads its reply.
    pub fn abort(&self) -> AdminMessage {
        self.about_job(
            AdminMessage::new(topic::ABORT, ()).authorized_as("abort_job", &self.submitter()),
        )
    }

    fn about_resources(&self, topic: &str) -> AdminMessage {
        self.about_job(AdminMessage::new(topic, self.resources()))
    }

    fn resources(&self) -> Map {
        let amounts = self.job.resources.iter();
        amounts.map(|(key, amount)| (key, *amount)).collect()
    }

    fn about_job(&self, command: AdminMessage) -> AdminMessage {
        command
            .with_header(header::JOB_ID, &self.id)
            .with_header(header::JOB_META, self.meta())
    }

    fn submitter(&self) -> Person {
        Person::new(&self.signer.name, &self.signer.org, &self.signer.role)
    }

    fn meta(&self) -> Map {
        Map::new()
            .with("name", &self.job.name)
            .with("job_id", &self.id)
            .with(WAITS_FOR_APPROVAL, true)
    }

    /// [`JobDetails`] reads it.
    fn sealed_meta(&self, site: &str) -> Map {
        let sealed = Sealed::of(&self.job, &self.seals.app, site);
        self.meta()
            .with(APP, sealed.app)
            .with(CONFIG, sealed.config)
            .with(SITE_KEYS, Value::from_iter(sealed.site_keys))
            .with(RANGE_UNSET, sealed.is_range_unset)
            .with(METRIC, sealed.metric)
            .with(SEAL, self.seals.of_site(site).encode())
    }
}

/// What fedferry's coordinator adds to a job's meta for one site.
pub struct JobDetails {
    pub sealed: Sealed,
    pub seal: Option<Seal>,
    /// Whether the server sends the app when asked, and asks again until that is approved.
    pub waits_for_approval: bool,
    /// Whether earlier jobs have the first claim on resources, so that none are to be held.
    pub only_asks: bool,
    /// Only a start has this and the rest.
    pub study: Option<String>,
    pub has_lost_files: bool,
    pub revoked: Option<String>,
}

impl JobDetails {
    pub fn decode(meta: &Map) -> Self {
        let text = |key| meta.str(key).map(String::from);
        Self {
            sealed: Sealed {
                app: text(APP).unwrap_or_default(),
                name: text("name").unwrap_or_default(),
                config: meta.map(CONFIG).cloned().unwrap_or_default(),
                site_keys: texts(meta.list(SITE_KEYS)),
                is_range_unset: meta.is_set(RANGE_UNSET),
                metric: text(METRIC),
            },
            seal: meta.map(SEAL).map(Seal::decode),
            waits_for_approval: meta.is_set(WAITS_FOR_APPROVAL),
            only_asks: meta.is_set(ONLY_ASKS),
            study: text(STUDY),
            has_lost_files: meta.is_set(LOST_FILES),
            revoked: text(REVOKED),
        }
    }
}

/// Those of a job that is being checked.
pub fn wanted_resources(command: &AdminMessage) -> Requirement {
    let amounts = command
        .headers
        .map(RESOURCES)
        .into_iter()
        .flat_map(Map::iter);
    let amounts = amounts.map(|(key, amount)| (key.to_key(), amount.as_f64().unwrap_or(f64::NAN)));
    amounts.collect()
}

/// Whether a job could start at a site.
#[derive(Default, Serialize, Deserialize)]
pub struct Readiness {
    /// Each with its remedy. A site that is ready has none.
    pub problems: Vec<String>,
    pub software: Versions,
}

/// The reply to a shell command. NVFlare shows its text as it is, even that of a refusal.
pub fn shell_reply(command: &AdminMessage, output: Result<String, Refusal>) -> AdminMessage {
    match output {
        Ok(text) => command.reply(text),
        Err(refusal) => command
            .reply(format!("Error: {refusal}"))
            .with_refusal(&refusal),
    }
}

/// The token in the reply to a check that has not been refused.
pub fn hold_token(reply: AdminMessage) -> String {
    let headers = Shareable::try_from(reply.body).unwrap_or_default().headers;
    headers.str(header::TOKEN).unwrap_or_default().into()
}

pub struct AbortReply {
    /// If so, a report of the job's end will follow.
    pub was_running: bool,
}

impl AbortReply {
    pub fn decode(reply: &AdminMessage) -> Self {
        Self {
            was_running: reply.headers.is_set(header::WAS_RUNNING),
        }
    }
}

/// The id of the job that a command is about.
pub fn job_id(command: &AdminMessage) -> Result<&str> {
    command.required(header::JOB_ID).map_err(anyhow::Error::msg)
}

/// That of the job which a command is about.
pub fn span_of(command: &AdminMessage) -> Option<tracing::Span> {
    let id = job_id(command).ok()?;
    let name = command
        .headers
        .map(header::JOB_META)
        .and_then(|meta| meta.str("name"));
    Some(crate::support::job_span(id, name.unwrap_or(id)))
}

/// The person who gave a command, unless the server gave it by itself.
pub fn user(command: &AdminMessage) -> Option<&str> {
    command
        .headers
        .str("_userName")
        .filter(|user| !user.is_empty())
}

/// The command that hands a site a job's app.
pub struct Deploy<'a> {
    pub app_name: &'a str,
    pub meta: JobMeta,
    pub details: JobDetails,
    pub zip: &'a [u8],
}

impl<'a> Deploy<'a> {
    pub fn decode(command: &'a AdminMessage) -> Result<Self> {
        let meta = command.headers.map(header::JOB_META);
        let meta = meta.context("the command lacks the job's meta")?;
        let details = JobDetails::decode(meta);
        let zip = command.body.as_bin().context("the command holds no app")?;
        ensure!(
            details.seal.is_none() || details.sealed.app == hash_of_app(zip),
            "the app is not the one that was signed"
        );
        Ok(Self {
            app_name: command.required(APP_NAME).map_err(anyhow::Error::msg)?,
            meta: JobMeta::decode(meta),
            details,
            zip,
        })
    }
}

/// What the server says of a job. A site stores all of it, since NVFlare's worker reads more than we do.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct JobMeta(Json);

impl JobMeta {
    pub fn decode(meta: &Map) -> Self {
        Self(json!(meta))
    }

    fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> Option<&str> {
        self.0["name"].as_str()
    }

    /// Only NVFlare has several apps in a job, and so a map of which goes where.
    pub fn is_from_nvflare(&self) -> bool {
        self.0["deploy_map"].is_object()
    }

    pub fn submitter(&self) -> Person {
        Person::new(
            self.text("submitter_name"),
            self.text("submitter_org"),
            self.text("submitter_role"),
        )
    }

    /// The privacy scope that it asks for, which is empty for the site's default.
    pub fn scope(&self) -> &str {
        self.text("scope")
    }

    /// What an NVFlare job's meta has for its code to read, and its privacy scope, each in JSON by a dotted key.
    pub fn settings(&self) -> impl Iterator<Item = (String, String)> {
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

    pub fn uses_predeployed_flower(&self) -> bool {
        self.0["flower_predeployed"] == true
    }

    /// NVFlare counts a container image or interpreter of the submitter's choice as their own code, whatever the
    /// launcher.
    pub fn names_its_own_program(&self, site: &str) -> bool {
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
    pub fn changed_since(&self, deployed: &Self) -> Option<&'static str> {
        let fixed = [
            "job_id",
            "resource_spec",
            "launcher_spec",
            "scope",
            "study",
            APP,
        ];
        fixed.into_iter().find(|key| self.0[key] != deployed.0[key])
    }

    /// Whether a stored meta says that the app brings its own code.
    pub fn is_byoc(&self) -> bool {
        self.0[BYOC] == true
    }

    /// The text to store. `byoc` comes from what the site saw, never from what the server says: it lifts the worker's
    /// list of allowed classes.
    pub fn into_stored(mut self, byoc: bool) -> String {
        self.0[BYOC] = byoc.into();
        format!("{:#}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kit::{Authority, Kit};

    #[test]
    fn a_seal_holds_only_for_its_whole_app_its_settings_and_its_site() {
        let folder = tempfile::tempdir().unwrap();
        let url = "tcp://localhost:1".parse().unwrap();
        let authority = Authority::new().unwrap();
        authority.write_server_kit(folder.path(), &url).unwrap();
        let kit = Kit::open(folder.path()).unwrap();
        let job = JobSpec {
            name: "heart".into(),
            sites: vec!["a".into()],
            config: "data = 'heart'".parse().unwrap(),
            ..JobSpec::default()
        };
        let signer = kit.submitter().unwrap();
        let commands = JobCommands {
            id: "study-1".into(),
            study: "study".into(),
            seals: Seals::new(&job, hash_of_app(b"zip"), &signer).unwrap(),
            job: Arc::new(job),
            signer: signer.certificate().clone(),
            has_lost_files: false,
        };
        let good = commands.deploy("a", Bytes::from_static(b"zip"));
        let holds = |command: &AdminMessage, site| {
            Deploy::decode(command).is_ok_and(|Deploy { details, .. }| {
                let seal = details.seal.unwrap();
                seal.verify(&details.sealed, site, &kit.roots).is_ok()
            })
        };
        let with = |key, value: Value| {
            let meta = good.headers.map(header::JOB_META).unwrap().clone();
            good.clone()
                .with_header(header::JOB_META, meta.with(key, value))
        };
        assert!(holds(&good, "a") && !holds(&good, "b"));
        for (key, value) in [
            (CONFIG, Map::new().with("data", "oncology").into()),
            (SITE_KEYS, Value::from_iter(["config.data"])),
            (RANGE_UNSET, true.into()),
            (METRIC, "loss".into()),
            ("name", "other".into()),
        ] {
            assert!(!holds(&with(key, value), "a"), "{key}");
        }
        for mut command in [good.clone(), with(APP, hash_of_app(b"zi").into())] {
            command.body = Bytes::from_static(b"zi").into();
            assert!(!holds(&command, "a"));
        }
    }
}
