//! A job: it brings its sites in, and runs the steps that its workflow asks for. This file wires its parts together.
//!
//! Its rules are in `machine`. One task, the driver, feeds that events and carries out its actions, and all else reaches
//! the driver through its inbox.

mod activity;
mod ahead;
mod arrivals;
mod commander;
mod driver;
pub(crate) mod inbox;
pub(crate) mod line;
pub(crate) mod machine;
pub(crate) mod metrics;
mod request;
pub(crate) mod scores;
pub(crate) mod site_score;
pub(crate) mod snapshot;
pub(crate) mod step;
pub(crate) mod steps;
mod tasks;
pub(crate) mod transfers;
mod turns;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fedferry_job::kit::SignedList;
use fedferry_job::proto::admin::JobCommands;
use fedferry_job::support::{Limits, Meters};
use fedferry_net::Cell;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;

use activity::Activity;
use commander::Commander;
use driver::Driver;
use inbox::{Inbox, Input};
use line::Place;
use machine::{Event, Machine, MachineConfig};
use metrics::MetricsLog;
use steps::{Steps, Workflow};
use tasks::{Rehearsal, TaskHandler};
use transfers::{ResultReceiver, Transfers};
use turns::Turns;

pub(crate) use commander::AppZip;

/// What a job has of its server.
#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) cell: Cell,
    pub(crate) limits: Limits,
    pub(crate) transfer_meters: Meters,
    /// The list in force as the root has signed it, for sites to check their peers against.
    pub(crate) revoked: watch::Receiver<Option<SignedList>>,
    /// Whether its sites are those of `run`, which withhold nothing.
    pub(crate) is_rehearsal: bool,
}

/// What a job has from when the server takes it on. It can be told things at once, and acts on them when it runs.
pub(crate) struct Ticket {
    /// The server takes the job for ended once the other end of this is gone.
    pub(crate) inbox: Inbox,
    inputs: mpsc::UnboundedReceiver<Input>,
    pub(crate) place: Place,
}

impl Ticket {
    pub(crate) fn new(place: Place) -> Self {
        let (inbox, inputs) = inbox::channel();
        Self {
            inbox,
            inputs,
            place,
        }
    }
}

pub(crate) struct Job {
    pub(crate) host: Host,
    pub(crate) ticket: Ticket,
    pub(crate) commands: JobCommands,
    pub(crate) app: AppZip,
}

/// What a job has of its output folder.
pub(crate) struct Storage {
    pub(crate) metrics: Arc<MetricsLog>,
    /// On the disk that results go to.
    pub(crate) results: PathBuf,
    /// Whether an earlier attempt may have left the job running at the sites.
    pub(crate) may_have_leftovers: bool,
}

impl Job {
    /// Runs `workflow`, within the job's span. However that ends, the sites are told and their leases given up.
    pub(crate) async fn run(
        self,
        workflow: impl Workflow,
        storage: Storage,
        stop: &CancellationToken,
    ) -> Result<()> {
        let Self {
            host,
            ticket,
            commands,
            app,
        } = self;
        let Ticket {
            inbox,
            inputs,
            place,
        } = ticket;
        let spec = commands.job.clone();
        let id = commands.id.clone();
        let cell = host.cell.child(&id)?;
        let activity = Activity::new(host.transfer_meters, Span::current());
        let rehearsal = host.is_rehearsal.then(Arc::<Rehearsal>::default);
        let receiver = ResultReceiver {
            job: id.clone(),
            inbox: inbox.clone(),
            activity: activity.clone(),
        }
        .register(&cell, host.limits.of_receiver(&storage.results, false));
        TaskHandler {
            sites: spec.sites.iter().cloned().collect(),
            inbox: inbox.clone(),
            metrics: storage.metrics.clone(),
            observer: workflow.observer(),
            activity: activity.clone(),
            rehearsal: rehearsal.clone(),
            turns: Turns::new(host.limits.idle()),
            uploading: Default::default(),
            receiver: receiver.clone(),
        }
        .serve(&cell);

        let config = MachineConfig {
            sites: spec.sites.clone(),
            needs: workflow.needs(),
            restarts: spec.restarts,
            absence: host.limits.absence(),
            may_have_leftovers: storage.may_have_leftovers,
            is_debugged: spec.is_debugged,
            waits_for_busy_sites: spec.submitted.is_some(),
        };
        let (to_workflow, reports) = mpsc::unbounded_channel();
        let steps = Steps {
            inbox: inbox.clone(),
            reports,
            receiver: receiver.clone(),
            metrics: storage.metrics.clone(),
            revoked: host.revoked.clone(),
            ended: CancellationToken::new(),
            previous: BTreeMap::new(),
            is_first: true,
            checked_plans: Default::default(),
        };
        let driver = Driver {
            machine: Machine::new(Instant::now(), config),
            reports: to_workflow,
            observer: workflow.observer(),
            transfers: Transfers::new(&cell, &id, &spec.sites, inbox.clone(), activity),
            commander: Arc::new(Commander {
                cell: host.cell,
                commands,
                app,
                revoked: host.revoked,
                shown: Default::default(),
            }),
            metrics: storage.metrics,
            asking: HashMap::new(),
            ended: steps.ended.clone(),
            spec,
            inbox,
            place,
            behind: None,
            has_asked_ahead: false,
            is_stopped: false,
        };
        // Both to their ends, since the workflow's work on the output folder must be over before that is cleaned up.
        let (outcome, ()) = tokio::join!(driver.run(inputs, stop), run_workflow(workflow, steps));
        cell.shutdown(Duration::ZERO).await;
        receiver.clear().await;
        if let Some(rehearsal) = rehearsal {
            rehearsal.tell();
        }
        Ok(outcome?)
    }
}

/// Tells the machine how the workflow has ended. If the machine has ended first, it has the cause already.
async fn run_workflow(workflow: impl Workflow, steps: Steps) {
    let inbox = steps.inbox.clone();
    match workflow.run(steps).await {
        Ok(()) => inbox.tell(Event::Finish),
        Err(error) => inbox.stop(error),
    }
}
