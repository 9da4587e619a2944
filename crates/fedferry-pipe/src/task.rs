//! What a site asks of its trainer, and the answer.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use fedferry_core::{Map, Protocol, Value};

use crate::{Error, Message};

/// One piece of work for a trainer.
#[derive(Debug, Clone, PartialEq, Default)]
#[non_exhaustive]
pub struct Task {
    /// Tells it from the job's other tasks.
    pub id: String,
    /// What to do, such as `train`.
    pub name: String,
    /// The round, counted from 0.
    pub round: u64,
    /// The round that this run of the job began with. It is above 0 if the job has gone on from an earlier run.
    pub start_round: u64,
    /// How many rounds the job has, if the server says.
    pub total_rounds: Option<u64>,
    /// A safetensors file with the tensors that the job trains, which are all unless it has [`frozen`](Self::frozen)
    /// ones. The site never rewrites or truncates it, so it can be mapped.
    pub trainable: PathBuf,
    /// A second such file, with the rest of the model. The result needs none of its tensors.
    pub frozen: Option<PathBuf>,
    /// The further models that a workflow has sent, by name, each a safetensors file.
    pub models: BTreeMap<String, PathBuf>,
    /// Where the trainer writes its result, as a safetensors file.
    pub result: PathBuf,
    /// An empty folder. What the trainer has put there when it answers is kept at the site if the answer counts.
    pub state_dir: PathBuf,
    /// The last such folder that was kept and not empty. It is only to be read.
    pub previous_state_dir: Option<PathBuf>,
    /// Whatever else the server sent along.
    pub meta: Map,
    /// Only for an app of NVFlare's Client API: the task's `kind`, `headers` and `data` as NVFlare sent them. There
    /// and in `meta`, each tensor is a stand-in that names one in `trainable`.
    pub outline: Option<Map>,
}

impl Task {
    /// The topic of its pipe message.
    pub const TOPIC: &str = "task";

    /// The whole model, with its frozen tensors.
    #[cfg(feature = "model")]
    pub fn open_model(&self) -> Result<fedferry_tensor::Model, fedferry_tensor::Error> {
        let trainable = fedferry_tensor::Model::open(&self.trainable)?;
        match &self.frozen {
            Some(frozen) => trainable.overlay(&fedferry_tensor::Model::open(frozen)?),
            None => Ok(trainable),
        }
    }

    /// Where the trainer writes the further model `name`, which it then lists in [`Outcome::models`].
    pub fn result_of(&self, name: &str) -> PathBuf {
        self.result.with_extension(format!("{name}.safetensors"))
    }

    /// Whether the trainer is to score the model with [`Outcome::scores`], and not to train it.
    pub fn is_evaluate(&self) -> bool {
        self.name == "validate"
    }
}

impl From<&Task> for Message {
    fn from(task: &Task) -> Self {
        let path = |path: &Path| Bytes::copy_from_slice(path.as_os_str().as_bytes());
        let models = task.models.iter().map(|(name, file)| (name, path(file)));
        let previous_state_dir = task.previous_state_dir.as_deref().map(path);
        let data = Map::new()
            .with(Protocol::KEY, Protocol::OURS.number())
            .with("id", &task.id)
            .with("name", &task.name)
            .with("round", task.round)
            .with("total_rounds", task.total_rounds)
            .with("trainable", path(&task.trainable))
            .with("frozen", task.frozen.as_deref().map(path))
            .with("models", Map::from_iter(models))
            .with("result", path(&task.result))
            .with("state_dir", path(&task.state_dir))
            .with("previous_state_dir", previous_state_dir)
            .with("start_round", task.start_round)
            .with("meta", task.meta.clone())
            .with("outline", task.outline.clone());
        Message::new(Task::TOPIC, data)
    }
}

impl TryFrom<&Value> for Task {
    type Error = Error;

    fn try_from(value: &Value) -> Result<Self, Error> {
        let malformed = || Error::Malformed("it is not a task".into());
        let map = value.as_map().ok_or_else(malformed)?;
        Protocol::of(map)
            .check("the site", "the trainer")
            .map_err(Error::Protocol)?;
        let read = || {
            let as_path = |value: &Value| Some(OsStr::from_bytes(value.as_bin()?).into());
            let path = |key| map.get(key).and_then(as_path);
            let models = map.map("models")?.iter();
            let models = models.map(|(name, file)| Some((name.to_key(), as_path(file)?)));
            Some(Self {
                id: map.str("id")?.into(),
                name: map.str("name")?.into(),
                round: map.u64("round")?,
                total_rounds: map.u64("total_rounds"),
                trainable: path("trainable")?,
                frozen: path("frozen"),
                models: models.collect::<Option<_>>()?,
                result: path("result")?,
                state_dir: path("state_dir")?,
                previous_state_dir: path("previous_state_dir"),
                start_round: map.u64("start_round")?,
                meta: map.map("meta")?.clone(),
                outline: map.map("outline").cloned(),
            })
        };
        read().ok_or_else(malformed)
    }
}

/// What a trainer wrote to [`Task::result`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Params {
    /// The trained model.
    Full,
    /// The trained model less the one it was given.
    Difference,
}

/// A trainer's answer to a task.
#[derive(Debug, Clone, PartialEq, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// What the result file holds, or `None` if none was written.
    pub params: Option<Params>,
    /// The names of the further models that were written, each to [`Task::result_of`]. The job file must list them.
    pub models: BTreeSet<String>,
    /// Scores of the model that was received.
    pub metrics: Map,
    /// Goes to the server as the result's meta.
    pub meta: Map,
    /// Only in answer to a task with an [outline](Task::outline): the result's data. There and in `meta`, each tensor
    /// is a stand-in that names one in the result file, which is then written even if it is empty.
    pub outline: Option<Map>,
}

impl Outcome {
    /// The topic of its pipe message.
    pub const TOPIC: &str = "result";
    /// The key in `meta` of the result's weight in the average. Either every site's result has one, or none.
    pub const WEIGHT: &str = "NUM_STEPS_CURRENT_ROUND";

    /// The key in its pipe message of how long the trainer has had the task.
    pub const SECONDS: &str = "seconds";

    /// A trained model, which counts `weight` times in the average.
    pub fn weights(weight: f64) -> Self {
        Self {
            params: Some(Params::Full),
            meta: Map::new().with(Self::WEIGHT, weight),
            ..Self::default()
        }
    }

    /// A difference from the model that was received, which counts `weight` times in the average.
    pub fn difference(weight: f64) -> Self {
        Self {
            params: Some(Params::Difference),
            ..Self::weights(weight)
        }
    }

    /// Scores only.
    pub fn scores(metrics: Map) -> Self {
        Self {
            metrics,
            ..Self::default()
        }
    }

    pub(crate) fn into_message(self, task: &Task, seconds: Option<f64>) -> Message {
        let params = self.params.map(|params| {
            if params == Params::Full {
                "full"
            } else {
                "difference"
            }
        });
        let data = Map::new()
            .with("task", &task.id)
            .with("params", params)
            .with(Self::SECONDS, seconds)
            .with("models", Value::from_iter(self.models))
            .with("metrics", self.metrics)
            .with("outline", self.outline);
        Message::new(Self::TOPIC, data.with("meta", self.meta))
    }

    /// Reads the data of a pipe message, if it answers `task`.
    pub fn answering(task: &Task, data: &Value) -> Result<Self, Error> {
        let map = data
            .as_map()
            .filter(|map| map.str("task") == Some(&task.id));
        let map =
            map.ok_or_else(|| Error::Malformed("it is not a result of the present task".into()))?;
        let params = match map.str("params") {
            None => None,
            Some("full") => Some(Params::Full),
            Some("difference") => Some(Params::Difference),
            Some(other) => {
                return Err(Error::Malformed(format!(
                    "unknown kind of result {other:?}"
                )));
            }
        };
        let part = |key| map.map(key).cloned().unwrap_or_default();
        Ok(Self {
            params,
            models: map.list("models").iter().map(Value::to_key).collect(),
            metrics: part("metrics"),
            meta: part("meta"),
            outline: map.map("outline").cloned(),
        })
    }
}
