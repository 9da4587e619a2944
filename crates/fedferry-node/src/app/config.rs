//! An app's `config_fed_client.json`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::{CONFIG_FILE, CONFIG_FOLDER};
use crate::job::{Format, TensorRules};
use crate::support::files;

const NATIVE_EXECUTOR: &str = "fedferry.Trainer";
/// Components whose work the site does for every native job.
const BUILT_IN: [&str; 2] = [
    "nvflare.app_common.widgets.convert_to_fed_event.ConvertToFedEvent",
    "nvflare.app_opt.tensor_stream.client.TensorClientStreamer",
];

/// An app whose tasks the site fetches itself, and hands to a command.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Native {
    pub(crate) command: Vec<String>,
    #[serde(default)]
    pub(crate) format: Format,
    #[serde(default, skip_serializing_if = "TransferType::is_full")]
    pub(crate) params_transfer_type: TransferType,
    /// Sites of earlier releases refuse this argument too.
    #[serde(default, skip_serializing_if = "TensorRules::is_whole_model")]
    pub(crate) tensors: TensorRules,
    /// The names of the tasks that it takes. A `*` stands for any text.
    #[serde(skip)]
    pub(crate) tasks: Vec<String>,
}

/// What the server expects of a trainer that sends whole weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum TransferType {
    #[default]
    #[serde(rename = "FULL")]
    Full,
    /// Their difference from the task's model.
    #[serde(rename = "DIFF")]
    Difference,
}

impl TransferType {
    /// Sites of earlier releases refuse the argument, so it is left out where it says nothing.
    fn is_full(&self) -> bool {
        *self == Self::Full
    }
}

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    executors: Vec<Json>,
    #[serde(default)]
    components: Vec<Json>,
    #[serde(default)]
    task_data_filters: Vec<Json>,
    #[serde(default)]
    task_result_filters: Vec<Json>,
}

pub(crate) fn native_config(native: &Native) -> Json {
    let executor = json!({"path": NATIVE_EXECUTOR, "args": native});
    json!({"format_version": 2, "executors": [{"tasks": native.tasks, "executor": executor}]})
}

impl Native {
    /// What the app in `folder` runs, or `None` if it is not a native app.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let json = folder.join(CONFIG_FOLDER).join(CONFIG_FILE);
        let mut forms = ["json", "conf", "yml", "yaml", "json.default"]
            .into_iter()
            .map(|ending| json.with_extension(ending));
        let path = forms
            .find(|path| path.exists())
            .with_context(|| format!("the app has no {CONFIG_FOLDER}/{CONFIG_FILE}"))?;
        // Any other app is the worker's to read, in whatever dialect it is written.
        let text = files::read_text(&path)?;
        if !text.contains(NATIVE_EXECUTOR) {
            return Ok(None);
        }
        let config: Config = serde_json::from_str(&text)
            .with_context(|| format!("a native app needs a {CONFIG_FILE} in plain JSON"))?;
        let executors: Vec<_> = config
            .executors
            .iter()
            .map(|entry| &entry["executor"])
            .collect();
        let Some(ours) = executors
            .iter()
            .find(|executor| class_name(executor) == NATIVE_EXECUTOR)
        else {
            return Ok(None);
        };
        if let Some(other) = executors
            .iter()
            .find(|other| other["args"] != ours["args"] || class_name(other) != NATIVE_EXECUTOR)
        {
            bail!(
                "a native app has one trainer, so it cannot also run {}",
                class_name(other)
            );
        }
        let chains = config
            .task_data_filters
            .iter()
            .chain(&config.task_result_filters);
        Self::refuse_filters(chains.flat_map(|chain| {
            chain["filters"]
                .as_array()
                .map_or(std::slice::from_ref(chain), Vec::as_slice)
        }))?;
        if let Some(component) = config
            .components
            .iter()
            .find(|component| !BUILT_IN.contains(&class_name(component)))
        {
            bail!(
                "a native app cannot run the component {}; remove it from {CONFIG_FILE}",
                class_name(component)
            );
        }
        let mut native: Self = serde_json::from_value(ours["args"].clone())
            .with_context(|| format!("in the args of {NATIVE_EXECUTOR}"))?;
        ensure!(
            !native.command.is_empty(),
            "the command of {NATIVE_EXECUTOR} is empty"
        );
        let lists = config
            .executors
            .iter()
            .filter_map(|entry| entry["tasks"].as_array());
        native.tasks = lists
            .flatten()
            .filter_map(Json::as_str)
            .map(String::from)
            .collect();
        ensure!(
            !native.tasks.is_empty(),
            r#"{NATIVE_EXECUTOR} is given no tasks; add "tasks": ["train"] beside "executor""#
        );
        Ok(Some(native))
    }

    pub(crate) fn takes(&self, task: &str) -> bool {
        self.tasks
            .iter()
            .any(|pattern| match pattern.split_once('*') {
                Some((start, end)) => task
                    .strip_prefix(start)
                    .is_some_and(|rest| rest.ends_with(end)),
                None => pattern == task,
            })
    }

    /// Filters are Python classes. Running without one would drop a protection silently.
    pub(crate) fn refuse_filters<'a>(filters: impl IntoIterator<Item = &'a Json>) -> Result<()> {
        let names: Vec<_> = filters.into_iter().map(class_name).collect();
        ensure!(
            names.is_empty(),
            "a native app cannot apply the filter {}",
            names.join(", ")
        );
        Ok(())
    }
}

fn class_name(component: &Json) -> &str {
    ["path", "class_path", "name"]
        .iter()
        .find_map(|key| component[key].as_str())
        .unwrap_or("(unnamed)")
}
