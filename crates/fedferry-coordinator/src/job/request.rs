//! What an exchange asks of its sites, as the machine holds it.

use std::collections::BTreeMap;

use fedferry_job::proto::task::{MODEL, Task};
use fedferry_tensor::Model;
use parking_lot::Mutex;

use super::arrivals::Arrivals;
use super::machine::RequiredSites;
use super::step::{Input, Inputs, SiteResult, Step, Traffic};

pub(crate) struct Request {
    /// That of its task, and of its exchange.
    pub(super) id: String,
    pub(super) step: Step,
    /// Whether the step's outputs come in this exchange.
    pub(super) expects_models: bool,
    /// Reads whether a result counts only together with certain sites. It fails for one that is of no use.
    pub(super) read_required: fn(&SiteResult) -> Result<Option<RequiredSites>, String>,
    /// What the step's earlier exchanges have taken.
    pub(super) seconds_before: f64,
    /// By name: earlier models, from which a slow link carries only the difference.
    pub(super) bases: Mutex<BTreeMap<String, Model>>,
    pub(super) traffic: Mutex<Traffic>,
    pub(super) arrivals: Arrivals,
}

impl Request {
    pub(super) fn new(step: Step) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            step,
            expects_models: true,
            read_required: |_| Ok(None),
            seconds_before: 0.0,
            bases: Mutex::default(),
            traffic: Mutex::default(),
            arrivals: Arrivals::default(),
        }
    }

    /// Takes the `previous` models as its bases, and puts its own in their place.
    pub(super) fn swap_bases(&self, previous: &mut BTreeMap<String, Model>) {
        self.bases.lock().clone_from(previous);
        let inputs = self
            .step
            .sites
            .values()
            .take(1)
            .flat_map(|inputs| &inputs.models);
        let inputs = inputs.map(|(name, input)| (name.clone(), input.model.clone()));
        let inputs: BTreeMap<_, _> = inputs.collect();
        // Each holds a file open, and a workflow may use ever new names.
        previous.retain(|name, _| name == MODEL || inputs.is_empty());
        previous.extend(inputs);
    }

    pub(super) fn drop_bases(&self) {
        self.bases.lock().clear();
    }

    pub(super) fn main_model(&self, site: &str) -> Option<&Input> {
        self.step.sites.get(site)?.models.get(MODEL)
    }

    pub(super) fn task(&self, inputs: &Inputs) -> Task {
        let models = inputs.models.iter();
        Task {
            id: self.id.clone(),
            name: self.step.task.clone(),
            round: self.step.label.round,
            total_rounds: Some(self.step.total_rounds).filter(|rounds| *rounds > 0),
            meta: inputs.values.clone(),
            inputs: models
                .map(|(name, input)| (name.clone(), input.fingerprint.clone()))
                .collect(),
            outputs: self.step.outputs.keys().cloned().collect(),
            after: inputs.after.clone(),
            kept: inputs.kept.clone(),
            state: inputs.state.clone(),
            for_site: self.step.for_sites.clone(),
            ..Task::default()
        }
    }
}
