//! Whether a job can begin an attempt in an output folder, and what that starts from.

use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_job::app::{FileHashes, Omitted};
use fedferry_job::spec::{JobSpec, LEAST_TO_TRIM, Role};
use fedferry_job::support::files::is_there;

use super::history::{History, Period};
use super::home::Home;
use super::names::{
    CHECKPOINT, EVALUATIONS, HISTORY, MODEL, OutputFiles, ROUNDS, STATE, is_output,
};
use super::publish;
use super::records::{self, EvaluationLine, EvaluationRecord, RoundRecord};
use super::resume::Checkpoint;
use super::state::{AFRESH, State};
use crate::job::metrics;
use crate::workflow::study::setup::Study;

pub(super) struct Attempt {
    pub(super) state: State,
    pub(super) start: Checkpoint,
    pub(super) has_app_lost_files: bool,
}

/// Checks that the job can go on from what the folder holds, and records its settings.
pub(super) fn begin(
    files: &OutputFiles,
    study: &Study,
    app: FileHashes,
    left_out: &[Omitted],
    kit: &Path,
) -> Result<Attempt> {
    let mut state = State::fresh(&study.job, &study.initial)?;
    let home = Home::of(files.folder())?;
    if is_there(&files.private(STATE))? {
        let earlier = State::read(&files.private(STATE))?;
        earlier.check_same_job(&state, &study.job)?;
        let earlier_home = match &earlier.home {
            Some(recorded) => recorded.clone(),
            None => home.first_under(kit, &earlier.job_id)?,
        };
        state = going_on(earlier, state, home.is_copy_of(&earlier_home));
    }
    state.home = Some(home);
    let mut history = History::read(&files.private(HISTORY))?;
    history.go_on(
        Period::new(&state, study.job.settings(), app),
        left_out,
        &state,
        study,
    )?;
    publish::claim_names(files, study, &mut state.claimed)?;
    check_records(files, &state)?;
    let start = Checkpoint::open(files, &state, study.part(Role::Shared))?;
    history.write(&files.private(HISTORY))?;
    Ok(Attempt {
        state,
        start,
        has_app_lost_files: history.has_app_lost_files(),
    })
}

/// The state with which an attempt goes on from `earlier`. `fresh` is that of a job which starts afresh.
fn going_on(earlier: State, fresh: State, is_copy: bool) -> State {
    let has_begun = earlier.steps_done() > 0;
    let mut state = State {
        format_version: fresh.format_version,
        attempt: earlier.attempt + 1,
        name: fresh.name,
        initial_model: fresh.initial_model,
        outcome: None,
        ..earlier
    };
    if !has_begun {
        state.local_from = fresh.local_from;
    }
    if state.delivery_was_missed {
        state.forget_deliveries();
    }
    // Or the sites would take each folder's models and stored updates for the other's.
    if is_copy {
        tracing::info!(
            "the folder is a copy, so to the sites it is a study of its own from here on"
        );
        state.job_id = fresh.job_id;
    }
    state
}

/// Refuses a trimmed mean that could have nothing to trim, unless the folder holds rounds that were made with it.
pub(super) fn check_can_trim(folder: &Path, job: &JobSpec) -> Result<()> {
    let count = job.min_sites();
    if !job.strategy.trims() || count >= LEAST_TO_TRIM {
        return Ok(());
    }
    let cause = format!(
        "trimmed_mean drops a result at each end, and so needs at least {LEAST_TO_TRIM} sites in each round, but sites, sites_per_round or min_sites allows {count}"
    );
    let history = History::read(&folder.join(CHECKPOINT).join(HISTORY))?;
    let has_rounds =
        is_output(folder) && State::read(&folder.join(CHECKPOINT).join(STATE))?.rounds_done > 0;
    ensure!(
        has_rounds
            && history
                .least_sites()
                .is_some_and(|least| least < LEAST_TO_TRIM),
        "{cause}; raise that, or use fedavg"
    );
    tracing::warn!(
        "{cause}. The study goes on as it has begun, and a round with fewer sites is their plain mean"
    );
    Ok(())
}

fn check_records(files: &OutputFiles, state: &State) -> Result<()> {
    let path = files.private(ROUNDS);
    let mut rounds = 0;
    records::scan(&path, 0..state.rounds_bytes, |_: RoundRecord| rounds += 1)?;
    ensure!(
        rounds == state.rounds_done,
        "{} is damaged; {AFRESH}",
        path.display()
    );
    records::scan(
        &files.private(EVALUATIONS),
        0..state.evaluations.records_bytes,
        drop::<EvaluationRecord>,
    )?;
    records::scan(
        &files.evaluation(),
        0..state.evaluations.lines_bytes,
        drop::<EvaluationLine>,
    )
}

/// A folder that no job has used must hold nothing under the names that every job writes.
pub(super) fn check_nothing_is_replaced(folder: &Path) -> Result<()> {
    if is_output(folder) || folder.join(CHECKPOINT).join("lock").exists() {
        return Ok(());
    }
    for name in [MODEL, metrics::LINES, CHECKPOINT] {
        ensure!(
            !is_there(&folder.join(name))?,
            "{} holds a {name} that no fedferry job wrote; use another --out",
            folder.display()
        );
    }
    Ok(())
}
