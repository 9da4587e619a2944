//! An app's `config_fed_client.json`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::{CONFIG_FILE, CONFIG_FOLDER};
use crate::files;
use crate::job::Format;
use crate::protocol::task;

const NATIVE_EXECUTOR: &str = "fedferry.Trainer";

/// An app whose tasks the site fetches itself, and hands to a command.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Native {
    pub(crate) command: Vec<String>,
    #[serde(default)]
    pub(crate) format: Format,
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
    json!({"format_version": 2, "executors": [{"tasks": [task::TRAIN], "executor": executor}]})
}

impl Native {
    /// What the app in `folder` runs, or `None` if it is not a native app.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(CONFIG_FOLDER).join(CONFIG_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let config: Config =
            serde_json::from_str(&files::read_text(&path)?).with_context(|| format!("cannot use {CONFIG_FILE}"))?;
        let executors: Vec<_> = config.executors.iter().map(|entry| &entry["executor"]).collect();
        let Some(ours) = executors.iter().find(|executor| class_name(executor) == NATIVE_EXECUTOR) else {
            return Ok(None);
        };
        if let Some(other) =
            executors.iter().find(|other| other["args"] != ours["args"] || class_name(other) != NATIVE_EXECUTOR)
        {
            bail!("a native app has one trainer, so it cannot also run {}", class_name(other));
        }
        let chains = config.task_data_filters.iter().chain(&config.task_result_filters);
        Self::refuse_filters(
            chains.flat_map(|chain| chain["filters"].as_array().map_or(std::slice::from_ref(chain), Vec::as_slice)),
        )?;
        if let Some(component) = config.components.first() {
            bail!("a native app cannot run the component {}; remove it from {CONFIG_FILE}", class_name(component));
        }
        let native: Self = serde_json::from_value(ours["args"].clone())
            .with_context(|| format!("in the args of {NATIVE_EXECUTOR}"))?;
        ensure!(!native.command.is_empty(), "the command of {NATIVE_EXECUTOR} is empty");
        Ok(Some(native))
    }

    /// Filters are Python classes. Running without one would drop a protection silently.
    pub(crate) fn refuse_filters<'a>(filters: impl IntoIterator<Item = &'a Json>) -> Result<()> {
        let names: Vec<_> = filters.into_iter().map(class_name).collect();
        ensure!(names.is_empty(), "a native app cannot apply the filter {}", names.join(", "));
        Ok(())
    }
}

fn class_name(component: &Json) -> &str {
    ["path", "class_path", "name"].iter().find_map(|key| component[key].as_str()).unwrap_or("(unnamed)")
}
