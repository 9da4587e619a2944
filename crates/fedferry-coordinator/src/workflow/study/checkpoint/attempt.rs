//! Whether a job can begin an attempt in an output folder, and which models the attempt starts from.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_job::app::{FileHashes, Omitted};
use fedferry_job::proto::outcome::before_quoted_log;
use fedferry_job::spec::{JobSpec, LEAST_TO_TRIM, Role};
use fedferry_job::support::files::is_there;
use fedferry_job::support::{counted, first_line};
use fedferry_tensor::{Dtype, Model};

use super::history::{History, Period};
use super::home::Home;
use super::names::{
    CHECKPOINT, EVALUATIONS, HISTORY, MODEL, OutputFiles, ROUNDS, STATE, is_output,
};
use super::records::{self, EvaluationLine, EvaluationRecord, RoundRecord};
use super::state::{AFRESH, RunOutcome, State};
use super::{publish, sent_ahead};
use crate::job::metrics;
use crate::job::snapshot::Resumed;
use crate::workflow::study::setup::Study;

pub(super) struct Attempt {
    pub(super) state: State,
    pub(super) start: Checkpoint,
    pub(super) has_app_lost_files: bool,
    pub(super) changes: Vec<String>,
    pub(super) resumed: Option<Resumed>,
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
    let mut resumed = None;
    if is_there(&files.private(STATE))? {
        let earlier = State::read(&files.private(STATE))?;
        earlier.check_same_job(&state, &study.job)?;
        let earlier_home = match &earlier.home {
            Some(recorded) => recorded.clone(),
            None => home.first_under(kit, &earlier.job_id)?,
        };
        // A standing server has each job once, wherever its folders have been moved to.
        let is_copy = study.job.submitted.is_none() && home.is_copy_of(&earlier_home);
        resumed = resumed_from(&earlier);
        state = going_on(earlier, state, is_copy);
    }
    state.home = Some(home);
    sent_ahead::check(files, state.rounds_done, &study.job)?;
    let mut history = History::read(&files.private(HISTORY))?;
    let changes = history.go_on(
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
        changes,
        resumed,
    })
}

fn resumed_from(earlier: &State) -> Option<Resumed> {
    let cause = match &earlier.outcome {
        Some(RunOutcome::Failed(cause)) => first_line(before_quoted_log(cause).unwrap_or(cause)),
        Some(_) => "it had finished".into(),
        None => "its coordinator was stopped or killed".into(),
    };
    (earlier.steps_done() > 0).then_some(Resumed {
        rounds_done: earlier.rounds_done,
        cause,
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
        out_of_budget: None, // an operator may have raised it
        ..earlier
    };
    for name in fresh.submitters {
        if !state.submitters.contains(&name) {
            state.submitters.push(name);
        }
    }
    if !has_begun {
        state.local_from = fresh.local_from;
        state.journal = fresh.journal;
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
        rounds == state.round_records(),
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
pub(crate) fn check_nothing_is_replaced(folder: &Path) -> Result<()> {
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

/// A fetched folder has no checkpoints.
pub(super) fn check_is_not_fetched(folder: &Path) -> Result<()> {
    ensure!(
        !is_there(&OutputFiles::at(folder)?.fetch_record())?,
        "{} was fetched from a server, so no job can run in it; go on with `fedferry resume`, or use another --out",
        folder.display()
    );
    Ok(())
}

/// What the next round starts from.
#[derive(Clone)]
pub(crate) struct Checkpoint {
    /// The shared tensors.
    pub(crate) model: Model,
    pub(crate) optimizer: Option<Model>,
    /// What quantising has left out of `model`.
    pub(crate) rounding_error: Option<Model>,
}

impl Checkpoint {
    /// Opens the one that `state` names, and checks that it is whole and has the tensors of `initial`.
    pub(super) fn open(files: &OutputFiles, state: &State, initial: &Model) -> Result<Self> {
        let done = state.rounds_done;
        let best = state.evaluations.best.as_ref();
        if let Some(best) = best.filter(|it| it.number() != done || state.journal.is_some()) {
            open_checked(&files.model_after(best.number()), best.checkpoint.as_ref())?;
        }
        if done == 0 || state.journal.is_some() {
            return Ok(Self {
                model: initial.clone(),
                optimizer: None,
                rounding_error: None,
            });
        }
        let model = open_checked(&files.model_after(done), state.checkpoint.as_ref())?;
        ensure!(
            tensors_of(&model) == tensors_of(initial),
            "its {} started from another model, with other names, dtypes or shapes; {AFRESH}",
            counted(done, "round")
        );
        let optimizer = state
            .optimizer
            .as_ref()
            .map(|hash| open_checked(&files.optimizer_after(done), Some(hash)));
        let rounding_error = state
            .rounding_error
            .as_ref()
            .map(|hash| open_checked(&files.rounding_error_after(done), Some(hash)));
        Ok(Self {
            model,
            optimizer: optimizer.transpose()?,
            rounding_error: rounding_error.transpose()?,
        })
    }
}

pub(crate) fn open_checked(path: &Path, recorded: Option<&String>) -> Result<Model> {
    let model = Model::open(path)?;
    if let Some(recorded) = recorded {
        ensure!(
            model.fingerprint()? == *recorded,
            "{} is damaged or has been edited: its hash is not the one recorded; restore it from a backup, or {AFRESH}",
            path.display()
        );
    }
    Ok(model)
}

fn tensors_of(model: &Model) -> BTreeMap<&str, (Dtype, &[u64])> {
    let tensors = model.layout().tensors().iter();
    tensors
        .map(|tensor| (&*tensor.name, (tensor.dtype, &*tensor.shape)))
        .collect()
}
