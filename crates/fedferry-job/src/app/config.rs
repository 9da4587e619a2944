//! An app's `config_fed_client.json`, and what that says of who can run it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fedferry_stats::Analysis;
use hocon::{Token, TokenKind};
use serde::Deserialize;
use serde_json::Value as Json;

use super::client_api::{CLIENT_API_EXECUTOR, ClientApi};
use super::native::{NATIVE_EXECUTOR, Native};
use super::variables::Variables;
use super::{CONFIG_FILE, CONFIG_FOLDER};
use crate::support::files;

const TO_FED_EVENT: &str = "nvflare.app_common.widgets.convert_to_fed_event.ConvertToFedEvent";
const STREAMER: &str = "nvflare.app_opt.tensor_stream.client.TensorClientStreamer";
/// Components whose work the site does for every native job.
const BUILT_IN: [&str; 2] = [TO_FED_EVENT, STREAMER];
const METRICS_EVENT: &str = "analytix_log_stats";
/// How the names of the executors end that NVFlare 2.9 has dropped.
const DROPPED: [&str; 2] = ["InProcessClientAPIExecutor", "ClientAPILauncherExecutor"];

/// Who can run an app.
pub enum Runs {
    /// Its executor is `fedferry.Trainer`.
    OnlyNatively(Native),
    /// It is an app of NVFlare's Client API, with nothing that a site cannot do itself.
    EitherWay(Native),
    /// It needs NVFlare's worker, for this reason.
    OnlyInWorker(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    executors: Vec<Json>,
    components: Vec<Json>,
    handlers: Vec<Json>,
    task_data_filters: Vec<Json>,
    task_result_filters: Vec<Json>,
}

/// The site's config of the app in `folder`, in the first of NVFlare's dialects that it has.
pub fn config_in(folder: &Path) -> Option<PathBuf> {
    let json = folder.join(CONFIG_FOLDER).join(CONFIG_FILE);
    let endings = ["json", "conf", "yml", "yaml", "json.default"];
    endings
        .into_iter()
        .map(|ending| json.with_extension(ending))
        .find(|path| path.exists())
}

impl Runs {
    /// How the site itself would run it, if it can.
    pub fn native(&self) -> Option<&Native> {
        match self {
            Self::OnlyNatively(native) | Self::EitherWay(native) => Some(native),
            Self::OnlyInWorker(_) => None,
        }
    }

    /// That of its trainer, or nothing if only NVFlare's worker can run it.
    pub fn command(&self) -> &[String] {
        self.native().map_or(&[], |native| &native.command)
    }

    /// The names of those that it may read.
    pub fn datasets(&self) -> &[String] {
        match self {
            Self::OnlyNatively(native) => &native.datasets,
            _ => &[],
        }
    }

    /// The analysis that it is, if it is one.
    pub fn analysis(&self) -> Option<&Analysis> {
        match self {
            Self::OnlyNatively(native) => native.analysis.as_ref(),
            _ => None,
        }
    }

    /// Fails for an app that nobody can run.
    pub fn read(variables: &Variables<'_>) -> Result<Self> {
        let path = config_in(variables.app)
            .with_context(|| format!("the app has no {CONFIG_FOLDER}/{CONFIG_FILE}"))?;
        let text = files::read_text(&path)?;
        if text.contains(NATIVE_EXECUTOR) {
            let config: Config = serde_json::from_str(&text)
                .with_context(|| format!("a native app needs a {CONFIG_FILE} in plain JSON"))?;
            if let Some(native) = config.trainer()? {
                return Ok(Self::OnlyNatively(native));
            }
        }
        // The worker reads more dialects than we do, so what we cannot read is left to it.
        let parsed = parse(&path, &text).and_then(|json| Ok((Config::deserialize(&json)?, json)));
        let (config, json) = match parsed {
            Ok(parsed) => parsed,
            Err(obstacle) => {
                return Ok(Self::OnlyInWorker(format!(
                    "a native site cannot read its config: {obstacle:#}"
                )));
            }
        };
        config.refuse_dropped()?;
        Ok(match config.client_api(&json, variables) {
            Ok(native) => Self::EitherWay(native),
            Err(obstacle) => Self::OnlyInWorker(format!("{obstacle:#}")),
        })
    }
}

fn parse(path: &Path, text: &str) -> Result<Json> {
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("yml" | "yaml") => bail!("it is in YAML; write it as JSON"),
        Some("conf") => parse_hocon(text),
        _ => Ok(serde_json::from_str(text)?),
    }
}

fn parse_hocon(text: &str) -> Result<Json> {
    // Either would read the site's files or environment before the app has been authorised.
    let reaches_out = |token: &Token| {
        token.kind == TokenKind::Substitution
            || (token.kind == TokenKind::Unquoted && token.value.starts_with("include"))
    };
    ensure!(
        !hocon::tokenize(text)?.iter().any(reaches_out),
        "it has an include or a substitution"
    );
    Ok(hocon::parse(text)?.deserialize()?)
}

impl Config {
    fn executors(&self) -> impl Iterator<Item = &Json> {
        self.executors.iter().map(|entry| &entry["executor"])
    }

    fn trainer(&self) -> Result<Option<Native>> {
        let Some(ours) = self
            .executors()
            .find(|executor| class_name(executor) == NATIVE_EXECUTOR)
        else {
            return Ok(None);
        };
        let is_another =
            |other: &&Json| other["args"] != ours["args"] || class_name(other) != NATIVE_EXECUTOR;
        if let Some(other) = self.executors().find(is_another) {
            bail!(
                "a native app has one trainer, so it cannot also run {}",
                class_name(other)
            );
        }
        refuse_filters(self.filters())?;
        if let Some(component) = self.foreign_component() {
            bail!(
                "a native app cannot run the component {component}; remove it from {CONFIG_FILE}"
            );
        }
        let mut native: Native = serde_json::from_value(ours["args"].clone())
            .with_context(|| format!("in the args of {NATIVE_EXECUTOR}"))?;
        match &native.analysis {
            // One that needs no approval must not bring a command along.
            Some(analysis) => {
                analysis.check()?;
                ensure!(
                    native.command.is_empty() && native.datasets == [analysis.dataset.as_str()],
                    "an analysis has no command, and only its own dataset"
                );
            }
            None => ensure!(
                !native.command.is_empty(),
                "the command of {NATIVE_EXECUTOR} is empty"
            ),
        }
        native.tasks = task_names(self.executors.iter().map(|entry| &entry["tasks"]));
        ensure!(
            !native.tasks.is_empty(),
            r#"{NATIVE_EXECUTOR} is given no tasks; add "tasks": ["train"] beside "executor""#
        );
        Ok(Some(native))
    }

    fn refuse_dropped(&self) -> Result<()> {
        let is_dropped = |name: &&str| {
            name.starts_with("nvflare.") && DROPPED.iter().any(|ending| name.ends_with(ending))
        };
        if let Some(name) = self.executors().map(class_name).find(is_dropped) {
            bail!(
                "the app was exported by NVFlare 2.8 or older, and 2.9 has dropped its executor {name}; export the job again with NVFlare 2.9"
            );
        }
        Ok(())
    }

    /// The error is what keeps it from running natively. `top` is the whole config, whose keys are variables too.
    fn client_api(&self, top: &Json, variables: &Variables<'_>) -> Result<Native> {
        let is_foreign = |name: &&str| ![CLIENT_API_EXECUTOR, "ClientAPIExecutor"].contains(name);
        if let Some(other) = self.executors().map(class_name).find(is_foreign) {
            bail!("a native app cannot run the executor {other}");
        }
        let [entry] = &self.executors[..] else {
            bail!(
                "a native app has one executor, and this has {}",
                self.executors.len()
            );
        };
        refuse_filters(self.filters())?;
        if let Some(component) = self
            .foreign_component()
            .or(self.handlers.first().map(class_name))
        {
            bail!("a native app cannot run the component {component}");
        }
        let entry = variables.expand(entry, top)?;
        let (command, client_api) = ClientApi::read(
            &entry["executor"]["args"],
            variables.app,
            self.converts_metrics()?,
        )?;
        for args in self.args_of(STREAMER) {
            let format = args["format"].as_str().unwrap_or("pytorch");
            ensure!(
                format == client_api.exchange.server_expected_format,
                "its TensorClientStreamer has the format {format:?}, which is not the executor's server_expected_format"
            );
        }
        Ok(Native {
            command,
            tasks: task_names([&entry["tasks"]]),
            client_api: Some(client_api),
            // The trainer's package sees to formats and differences, since only it knows each value's type.
            ..Native::default()
        })
    }

    /// Whether it has NVFlare send on the metrics that are logged within the worker.
    fn converts_metrics(&self) -> Result<bool> {
        let mut converts = false;
        for args in self.args_of(TO_FED_EVENT) {
            let prefix = args["fed_event_prefix"].as_str().unwrap_or("fed.");
            ensure!(
                prefix == "fed.",
                "a native app cannot give its events the prefix {prefix:?}"
            );
            converts |= args["events_to_convert"]
                .as_array()
                .is_some_and(|events| events.contains(&METRICS_EVENT.into()));
        }
        Ok(converts)
    }

    /// Of each component of this class.
    fn args_of(&self, class: &str) -> impl Iterator<Item = &Json> {
        self.components
            .iter()
            .filter(move |component| class_name(component) == class)
            .map(|component| &component["args"])
    }

    fn filters(&self) -> impl Iterator<Item = &Json> {
        let chains = self
            .task_data_filters
            .iter()
            .chain(&self.task_result_filters);
        chains.flat_map(|chain| match &chain["filters"] {
            Json::Array(filters) => &filters[..],
            _ => std::slice::from_ref(chain),
        })
    }

    fn foreign_component(&self) -> Option<&str> {
        self.components
            .iter()
            .map(class_name)
            .find(|name| !BUILT_IN.contains(name))
    }
}

fn task_names<'a>(lists: impl IntoIterator<Item = &'a Json>) -> Vec<String> {
    let names = lists.into_iter().filter_map(Json::as_array).flatten();
    names.filter_map(Json::as_str).map(String::from).collect()
}

/// Filters are Python classes. Running without one would drop a protection silently.
pub fn refuse_filters<'a>(filters: impl IntoIterator<Item = &'a Json>) -> Result<()> {
    let names: Vec<_> = filters.into_iter().map(class_name).collect();
    ensure!(
        names.is_empty(),
        "a native app cannot apply the filter {}",
        names.join(", ")
    );
    Ok(())
}

fn class_name(component: &Json) -> &str {
    ["path", "class_path", "name"]
        .iter()
        .find_map(|key| component[key].as_str())
        .unwrap_or("(unnamed)")
}
