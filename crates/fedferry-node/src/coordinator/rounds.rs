//! Round after round: hand out the model, wait for results, average them, and keep the outcome.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_tensor::net::TensorReceiver;
use fedferry_tensor::{Average, Error, Model};
use indicatif::DecimalBytes;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::board::{Round, Standing, State, Update};
use super::metrics::MetricsLog;
use super::store::RoundRecord;
use super::{Coordinator, Remark};
use crate::ui::Meter;
use crate::{blocking, linux, unless_stopped};

/// Once `min_sites` results are in, the others get as long again as the round has taken, and at least this.
const STRAGGLERS: Duration = Duration::from_secs(15);

type Results = BTreeMap<String, Result<Update, String>>;

pub(super) async fn run(
    coordinator: &Coordinator,
    receiver: &TensorReceiver,
    metrics: &Arc<MetricsLog>,
    remark: Option<Arc<Remark>>,
    stop: &CancellationToken,
) -> Result<()> {
    let Coordinator { job, board, store, .. } = coordinator;
    let (mut model, mut previous) = (coordinator.start.clone(), None);
    for number in store.rounds().len() as u64..job.rounds {
        let (began, task_id) = (Instant::now(), uuid::Uuid::new_v4().to_string());
        board.change(|state| {
            state.joining.clear();
            state.round = Some(Round {
                number,
                task_id,
                model: model.clone(),
                previous: previous.replace(model.clone()),
                results: Results::new(),
            });
        });
        let (averaged, mut traffic) = (settle(coordinator, number, &model, began, stop).await, [0; 2]);
        board.change(|state| (state.round, traffic) = (None, std::mem::take(&mut state.traffic)));
        receiver.clear().await;

        let (store, metrics, remark, total) = (store.clone(), metrics.clone(), remark.clone(), job.rounds);
        let [out, back] = traffic.map(DecimalBytes);
        let conclude = move || {
            let (mean, sites) = averaged?;
            let record = RoundRecord { round: number, seconds: began.elapsed().as_secs_f64(), sites };
            let remark =
                remark.map(|remark| remark(&mean)).transpose()?.map_or(String::new(), |text| format!(", {text}"));
            let line = format!(
                "round {number} ({} of {total}): {} sites, {:.2} s, {out} out, {back} in{}{remark}",
                number + 1,
                record.sites.len(),
                record.seconds,
                metrics.take_latest()
            );
            store.commit(record, metrics.sync()?)?;
            store.recycle_results();
            linux::release_free_memory();
            tracing::info!("{line}");
            Ok(mean)
        };
        model = blocking(conclude).await.with_context(|| format!("round {number} failed"))?;
    }
    Ok(())
}

/// Averages the round's results. The round stays open meanwhile, since a refused update may leave too few.
async fn settle(
    coordinator: &Coordinator,
    number: u64,
    start: &Model,
    began: Instant,
    stop: &CancellationToken,
) -> Result<(Model, Vec<String>)> {
    let Coordinator { job, board, store, .. } = coordinator;
    loop {
        let (mut updates, mut failures) = (BTreeMap::new(), Vec::new());
        for (site, result) in unless_stopped(stop, async { Ok(collect(coordinator, began).await) }).await? {
            match result {
                Ok(update) => _ = updates.insert(site, update),
                Err(cause) => failures.push(format!("{site}: {cause}")),
            }
        }
        ensure!(updates.len() >= job.min_sites(), "{}", failures.join("\n"));
        let (sites, start, path, stop) =
            (updates.keys().cloned().collect(), start.clone(), store.checkpoint(number + 1), stop.clone());
        match blocking(move || Ok(average(start, updates, &path, &stop))).await? {
            Err(Error::Refused { input, cause, .. }) => board.change(|state| {
                if state.running().any(|site| state.round_for(site).is_some()) {
                    tracing::warn!("the update of {input} is refused; waiting for other sites");
                }
                let refusal = Err(format!("its update is refused: {cause}"));
                state.round.as_mut().map(|round| round.results.insert(input, refusal));
            }),
            mean => {
                failures.iter().for_each(|failure| tracing::warn!("left out {failure}"));
                return Ok((mean?, sites));
            }
        }
    }
}

/// Waits for the round's results. Each site that was lost meanwhile has the cause in place of one.
async fn collect(Coordinator { job, board, .. }: &Coordinator, began: Instant) -> Results {
    let good = |state: &State| state.round.iter().flat_map(|round| round.results.values().flatten()).count();
    let awaited = |state: &State| state.running().filter(|site| state.round_for(site).is_some()).count();
    let is_decided = |state: &State| awaited(state) == 0 || good(state) + awaited(state) < job.min_sites();
    board.wait(|state| (is_decided(state) || good(state) >= job.min_sites()).then_some(())).await;
    // With enough results in, a site that is out of reach is not waited for.
    let is_coming =
        |state: &State| state.running().any(|site| state.round_for(site).is_some() && !state.unlinked.contains(site));
    let stragglers = board.wait(|state| (is_decided(state) || !is_coming(state)).then_some(()));
    _ = timeout(began.elapsed().max(STRAGGLERS), stragglers).await;

    board.read(|state| {
        let has_enough = good(state) >= job.min_sites();
        let mut results = state.round.as_ref().map(|round| round.results.clone()).unwrap_or_default();
        for (site, standing) in &state.sites {
            let cause = match standing {
                Standing::Running if let Some(cause) = state.joining.get(site) => cause,
                Standing::Running if !has_enough => continue,
                Standing::Running if state.unlinked.contains(site) => "its link is down",
                Standing::Running => "its result is late",
                ended => ended.cause().unwrap_or("it has left the job"),
            };
            results.entry(site.clone()).or_insert_with(|| Err(cause.into()));
        }
        results
    })
}

fn average(
    start: Model,
    updates: BTreeMap<String, Update>,
    path: &Path,
    stop: &CancellationToken,
) -> Result<Model, Error> {
    let (mut average, mut meter) = (Average::starting_from(start), Meter::new("averaging"));
    for (site, Update { model, weight, difference }) in updates {
        let add = if difference { Average::add_difference } else { Average::add };
        add(&mut average, &site, model, weight);
    }
    average.write(path, |progress| {
        meter.show(progress);
        !stop.is_cancelled()
    })
}
