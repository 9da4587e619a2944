//! Round after round: hand out the model, wait for results, average them, and keep the outcome.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fedferry_tensor::net::TensorReceiver;
use fedferry_tensor::{Average, Model};
use indicatif::DecimalBytes;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::board::{Round, Standing, State, Update};
use super::metrics::MetricsLog;
use super::store::RoundRecord;
use super::{Coordinator, Remark};
use crate::ui::Meter;
use crate::{blocking, unless_stopped};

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
    let mut model = coordinator.start.clone();
    for number in store.rounds().len() as u64..job.rounds {
        let (began, task_id) = (Instant::now(), uuid::Uuid::new_v4().to_string());
        board.change(|state| {
            state.joining.clear();
            state.round = Some(Round { number, task_id, model: model.clone(), results: Results::new() });
        });
        let results = unless_stopped(stop, async { Ok(collect(coordinator, began).await) }).await?;
        receiver.clear().await;

        let (store, metrics, remark, stop, needed) =
            (store.clone(), metrics.clone(), remark.clone(), stop.clone(), job.min_sites());
        let (total, start, mut traffic) = (job.rounds, model, [0; 2]);
        board.change(|state| traffic = std::mem::take(&mut state.traffic));
        let [out, back] = traffic.map(DecimalBytes);
        let conclude = move || {
            let (mean, sites) = average(start, results, needed, &store.checkpoint(number + 1), &stop)?;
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
            tracing::info!("{line}");
            Ok(mean)
        };
        model = blocking(conclude).await.with_context(|| format!("round {number} failed"))?;
    }
    Ok(())
}

/// Waits for the round's results, and closes it. Each site that was lost meanwhile has the cause in place of one.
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

    let mut results = Results::new();
    board.change(|state| {
        let has_enough = good(state) >= job.min_sites();
        results = state.round.take().map(|round| round.results).unwrap_or_default();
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
    });
    results
}

/// Averages what can be used, leaving out refused updates for as long as `needed` are left.
fn average(
    start: Model,
    mut results: Results,
    needed: usize,
    path: &Path,
    stop: &CancellationToken,
) -> Result<(Model, Vec<String>)> {
    loop {
        let failures: Vec<_> =
            results.iter().filter_map(|(site, result)| Some(format!("{site}: {}", result.as_ref().err()?))).collect();
        let updates: Vec<_> = results.iter().filter_map(|(site, result)| Some((site, result.as_ref().ok()?))).collect();
        if updates.len() < needed {
            bail!("{}", failures.join("\n"));
        }
        let (mut average, mut meter) = (Average::starting_from(start.clone()), Meter::new("averaging"));
        for (site, Update { model, weight, difference }) in &updates {
            let add = if *difference { Average::add_difference } else { Average::add };
            add(&mut average, site, model.clone(), *weight);
        }
        let go_on = |progress| {
            meter.show(progress);
            !stop.is_cancelled()
        };
        match average.write(path, go_on) {
            Err(fedferry_tensor::Error::Refused { input, cause }) => {
                _ = results.insert(input, Err(format!("its update is refused: {cause}")))
            }
            mean => {
                failures.iter().for_each(|failure| tracing::warn!("left out {failure}"));
                return Ok((mean?, updates.into_iter().map(|(site, _)| site.clone()).collect()));
            }
        }
    }
}
