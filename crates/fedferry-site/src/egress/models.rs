//! The models that a task brings, and those that its result has.

use std::collections::BTreeMap;

use fedferry_job::proto::task::Task;
use fedferry_pipe::Params;
use fedferry_tensor::Model;

use crate::store::model_parts::ModelParts;
use crate::store::tasks::{Entry, ResultFiles};

/// All that a task's result is made from.
pub(crate) struct TaskInputs {
    pub(crate) task: Task,
    /// Its shared tensors, if fedferry's coordinator has sent them.
    pub(crate) start: Option<Model>,
    /// Those that a workflow has sent beside that, by name.
    pub(crate) further: BTreeMap<String, Model>,
    pub(crate) parts: Option<ModelParts>,
    /// The hash of the trainer's settings.
    pub(crate) settings: String,
    pub(crate) entry: Entry,
}

pub(super) struct Tensors {
    pub(super) kind: Params,
    pub(super) model: Model,
}

/// All the models of a result.
pub(super) struct Written {
    pub(super) tensors: Option<Tensors>,
    /// Whether those need not be like the task's model.
    pub(super) is_free: bool,
    pub(super) further: BTreeMap<String, Model>,
    /// As the trainer has written them.
    pub(super) files: ResultFiles,
}
