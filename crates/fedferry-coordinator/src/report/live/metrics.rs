//! A snapshot for Prometheus. The only text in a label is a site's name, which needs no escaping.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::json;

use crate::job::snapshot::Snapshot;

type Labelled = Family<Vec<(&'static str, String)>, Gauge<u64, AtomicU64>>;

pub(super) fn registry(snapshot: &Snapshot) -> Registry {
    let mut registry = Registry::with_prefix("fedferry");
    let best = snapshot.best.as_ref();
    for (name, help, value) in [
        (
            "rounds",
            "Rounds that the job has",
            Some(snapshot.rounds as f64),
        ),
        (
            "rounds_done",
            "Rounds that are finished",
            Some(snapshot.rounds_done as f64),
        ),
        (
            "step_seconds",
            "How long the open step has taken",
            snapshot.step_seconds,
        ),
        (
            "usual_step_seconds",
            "How long such a step usually takes",
            snapshot.usual_seconds,
        ),
        (
            "time_left_seconds",
            "For the rest of the job, at the usual pace",
            snapshot.seconds_left,
        ),
        (
            "best_round",
            "The round that made the best model",
            best.map(|best| best.round as f64),
        ),
        (
            "best_value",
            "The deciding metric of the best model",
            best.map(|best| best.value),
        ),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
    registry.register(
        "sent_bytes",
        "Bytes of models that finished steps sent",
        ConstCounter::new(snapshot.sent_bytes),
    );
    registry.register(
        "received_bytes",
        "Bytes of results that finished steps received",
        ConstCounter::new(snapshot.received_bytes),
    );

    let job_state = Labelled::default();
    job_state
        .get_or_create(&vec![("state", snapshot.state().into())])
        .set(1);
    registry.register("job_state", "1 for the state that the job is in", job_state);

    let states = Labelled::default();
    let awaited = Labelled::default();
    for site in &snapshot.sites {
        let name = ("site", site.name.clone());
        let state = (
            "state",
            json!(site.state).as_str().unwrap_or_default().to_owned(),
        );
        states.get_or_create(&vec![name.clone(), state]).set(1);
        awaited.get_or_create(&vec![name]).set(site.awaited.into());
    }
    registry.register("site_state", "1 for the state that a site is in", states);
    registry.register("site_awaited", "Whether the job waits for a site", awaited);
    registry
}
