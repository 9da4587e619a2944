//! `job.save`: which of a script's saves are written, now that some may have been made by an earlier attempt.

use std::collections::{BTreeMap, BTreeSet};

use fedferry_job::proto::task::MODEL;
use fedferry_job::spec::Role;
use fedferry_job::support::{a_few, names};
use fedferry_pipe::workflow::wire::Reply;
use fedferry_tensor::Model;

use super::Session;
use crate::workflow::script::failure::{Failure, Outcome, require};
use crate::workflow::script::node::{Id, Node};
use crate::workflow::study::checkpoint::OutputFolder;

/// The output folder has files of its own under these names.
const RESERVED: [&str; 2] = ["best_model", "latest_model"];
/// The state of the output folder lists them.
const MAX_NAMES: usize = 10_000;

pub(super) struct Saves {
    /// How many rounds the folder had when this attempt began. Earlier models are set aside under that number.
    rounds_before: u64,
    /// The names that have been saved since the last step.
    recent: BTreeSet<String>,
    /// By name: the latest save among the replayed steps, if that has no file.
    missed: BTreeMap<String, Node>,
    /// Whether the script has saved the job's model at all.
    pub(super) has_model: bool,
}

impl Saves {
    pub(super) fn new(output: &OutputFolder) -> Self {
        Self {
            rounds_before: output.progress().rounds_done,
            recent: BTreeSet::new(),
            missed: BTreeMap::new(),
            has_model: false,
        }
    }

    pub(super) fn since_last_step(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.recent)
    }
}

impl Session {
    pub(super) fn save(&mut self, node: &Node, name: &str) -> Outcome<Reply> {
        names::check_segment("a saved model's name, which has no ending", name)
            .map_err(Failure::invalid)?;
        let is_reserved = RESERVED.iter().any(|it| it.eq_ignore_ascii_case(name));
        require(!is_reserved, || {
            format!(
                "{name}.safetensors is the output folder's own; save the model under another name"
            )
        })?;
        let id = Id::made_by(&format!("save {name}"), std::slice::from_ref(node));
        self.unless_refused(&id, |session| {
            session.saves.missed.remove(name);
            if !session.journal.is_replaying() {
                session.write_saved(node, name)?;
                session.saves.recent.insert(name.into());
            } else if !session.recorder.output.has_saved(name, node.id().as_str()) {
                session.saves.missed.insert(name.into(), node.clone());
            }
            session.saves.has_model |= name == MODEL;
            Ok(Reply::Done)
        })
    }

    fn write_saved(&mut self, node: &Node, name: &str) -> Outcome<()> {
        let output = self.recorder.output.clone();
        let saved = output.journal().saved;
        require(saved.len() < MAX_NAMES || saved.contains(name), || {
            format!("the workflow is past the limit of {MAX_NAMES} saved models")
        })?;
        let model = match name {
            MODEL => self.whole_model(node)?,
            _ => node.model()?,
        };
        let saving = output.save(name, &model, self.saves.rounds_before);
        saving.map_err(|error| match error.downcast::<fedferry_tensor::Error>() {
            Ok(of_values) => Failure::from(of_values),
            Err(error) => error.into(),
        })?;
        Ok(output.note_saved(name, node.id().as_str())?)
    }

    /// In the types of the job's model, and with its frozen tensors. A mere part of that must not pass for it.
    fn whole_model(&mut self, node: &Node) -> Outcome<Model> {
        let (model, study) = (self.as_main(node)?.model()?, &self.recorder.study);
        let names = study
            .part(Role::Shared)
            .layout()
            .tensors()
            .iter()
            .map(|it| &it.name);
        let (kept, lacking): (Vec<_>, Vec<_>) =
            names.partition(|it| model.layout().tensor(it).is_some());
        let is_free = study.job.outputs().free.contains_key(MODEL);
        require(is_free || kept.is_empty() || lacking.is_empty(), || {
            format!(
                "the model to be saved lacks {} of the job's model; save that part under another name, or name the tensors to train under [tensors]",
                a_few(lacking.iter().map(|name| format!("{name:?}")))
            )
        })?;
        Ok(study.whole(&model)?)
    }

    /// Once the steps have been replayed: writes what a save among them has lost since, or has never written as it is now.
    pub(super) fn catch_up_on_saves(&mut self) -> Outcome<()> {
        for (name, node) in std::mem::take(&mut self.saves.missed) {
            if node.is_gone() {
                tracing::warn!(
                    "{name}.safetensors is not written, since the workflow saves it amid finished steps whose models are no longer on disk"
                );
                self.recorder.output.set_aside_saved(&name, None)?;
            } else {
                self.write_saved(&node, &name)?;
            }
        }
        Ok(())
    }

    /// Before a step. What an earlier attempt saved at its end must not pass for the result of this one.
    pub(super) fn leave_last_saves_behind(&mut self) -> anyhow::Result<()> {
        let again = self.saves.since_last_step();
        let output = &self.recorder.output;
        output.set_aside_last_saved(&again, self.saves.rounds_before)
    }
}
