//! The ways to watch a running job: a panel or the log, `fedferry status`, and `--monitor`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fedferry_job::kit::state_folder;
use fedferry_job::support::http::Monitor;
use fedferry_job::support::socket::{self, Listener};
use fedferry_job::support::{Summary, files};
use itertools::Itertools;
use serde_json::Value as Json;
use tokio::time::{sleep, timeout};

use super::job::Shown;
use super::monitor;
use crate::job::snapshot::{Phase, Snapshot};
use crate::wire::Overview;

const REDRAW_EVERY: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// How long a monitor that is in use stays after the job, so that its readers learn how that has ended.
const LINGER: Duration = Duration::from_secs(3);
const REMIND_EVERY_SECONDS: f64 = 60.0;

type Panel = Box<dyn FnMut(&Snapshot) + Send>;

pub struct Viewers {
    monitor: Option<Monitor>,
    status: Option<StatusSocket>,
    panel: Option<Panel>,
}

pub(crate) struct StatusSocket {
    listener: Listener,
    /// Removes the socket's file when it is dropped.
    _file: tempfile::TempPath,
}

impl StatusSocket {
    /// A kit that cannot be written costs only `status`, and no job.
    pub(crate) fn bind(kit: &Path, port: u16) -> Option<Self> {
        let path = status_folder(kit).join(format!("{port}.sock"));
        let bind = || {
            files::create_private_folder(&status_folder(kit))?;
            files::discard(&path); // it is that of a killed coordinator, since the port is ours
            anyhow::Ok(Self {
                listener: Listener::bind(&path)?,
                _file: tempfile::TempPath::try_from_path(&path)?,
            })
        };
        bind()
            .inspect_err(|error| {
                tracing::warn!("`fedferry status` cannot ask this coordinator: {error:#}")
            })
            .ok()
    }

    pub(crate) async fn serve<F: Future<Output = Json>>(
        socket: Option<Self>,
        describe: impl Fn() -> F,
    ) -> Infallible {
        let Some(Self { listener, _file }) = socket else {
            return std::future::pending().await;
        };
        listener.serve_status(describe).await
    }
}

/// In the server's kit. Several coordinators may share a kit, each with a port of its own.
fn status_folder(kit: &Path) -> PathBuf {
    state_folder(kit).join("coordinators")
}

impl Viewers {
    pub async fn listen(monitor: Option<SocketAddr>) -> Result<Self> {
        Ok(Self {
            monitor: Monitor::listen(monitor, "the job's page").await?,
            status: None,
            panel: None,
        })
    }

    /// `panel` is shown the job several times a second, in place of the reminders in the log.
    pub fn show_with(&mut self, panel: impl FnMut(&Snapshot) + Send + 'static) {
        self.panel = Some(Box::new(panel));
    }

    /// Until this is done, a monitor beyond loopback lets nobody in.
    pub fn keep_token_in(&mut self, folder: &Path) -> Result<()> {
        self.monitor
            .iter_mut()
            .try_for_each(|monitor| monitor.keep_token_in(folder, "/"))
    }

    pub fn answer_status(&mut self, kit: &Path, port: u16) {
        self.status = StatusSocket::bind(kit, port);
    }

    /// Shows `job` during `work`, at whose end it must tell how it has ended.
    pub(crate) async fn show_during<T>(self, job: &impl Shown, work: impl Future<Output = T>) -> T {
        let status = || async {
            job.snapshot()
                .await
                .map(|it| it.to_json())
                .unwrap_or_default()
        };
        let was_asked = AtomicBool::new(false);
        let mut serving = pin!(monitor::serve(self.monitor, job, &was_asked));
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome,
            never = show_in_panel_or_log(self.panel, job) => match never {},
            never = StatusSocket::serve(self.status, status) => match never {},
            never = &mut serving => match never {},
        };
        if was_asked.load(Ordering::Relaxed) {
            _ = timeout(LINGER, serving).await; // it never ends by itself
        }
        outcome
    }
}

/// Asks the coordinator that runs on the server's kit in `kit`.
pub fn ask_status(kit: &Path) -> Result<Summary> {
    let sockets = files::entries(&status_folder(kit)).map(|entry| entry.path());
    let mut snapshots: Vec<Snapshot> = Vec::new();
    for path in sockets.sorted() {
        let status = socket::ask_status(&path)
            .with_context(|| format!("cannot ask the coordinator on {}", kit.display()))?;
        let status = status.unwrap_or_default();
        if status["jobs"].is_array() {
            return Ok(serde_json::from_value::<Overview>(status)?.summary());
        }
        // One that is just ending answers null.
        snapshots.extend(serde_json::from_value::<Option<Snapshot>>(status)?);
    }
    let Some((first, others)) = snapshots.split_first() else {
        bail!(
            "no coordinator is running on the kit {}; `fedferry serve` starts one, and a job that has ended has its report.html",
            kit.display()
        );
    };
    let mut json = first.to_json();
    if !others.is_empty() {
        json["others"] = others.iter().map(Snapshot::to_json).collect();
    }
    let mut lines = snapshots.iter().flat_map(|it| it.lines(usize::MAX));
    Ok(Summary::ok(lines.join("\n"), json))
}

async fn show_in_panel_or_log(mut panel: Option<Panel>, job: &impl Shown) -> Infallible {
    let mut reminder = Reminder::default();
    let pause = panel.as_ref().map_or(LOOK_EVERY, |_| REDRAW_EVERY);
    loop {
        sleep(pause).await;
        let Some(snapshot) = job.snapshot().await else {
            continue;
        };
        if let Some(panel) = &mut panel {
            panel(&snapshot);
        } else if let Some(line) = reminder.due(&snapshot) {
            tracing::info!("{line}");
        }
    }
}

/// Says once a minute whom a step waits for, if that step is slower than usual or nothing is usual yet.
#[derive(Default)]
struct Reminder {
    /// The step of the latest reminder, and how many whole minutes it had taken by then.
    latest: Option<(Option<u64>, Phase, u64)>,
}

impl Reminder {
    fn due(&mut self, snapshot: &Snapshot) -> Option<String> {
        let minutes = (snapshot.step_seconds? / REMIND_EVERY_SECONDS) as u64;
        let is_slow = snapshot.usual_seconds.is_none() || snapshot.is_slower_than_usual();
        let awaited = snapshot.awaited().filter(|_| is_slow && minutes > 0)?;
        let now = (snapshot.round, snapshot.phase, minutes);
        (self.latest.replace(now) != Some(now))
            .then(|| format!("{}; waiting for {awaited}", snapshot.headline()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The seconds at which a step of five minutes is reminded of, and the last reminder.
    fn reminders(usual_seconds: Option<f64>) -> (Vec<u64>, String) {
        let sites = json!([
            {"name": "a", "state": "done", "awaited": false},
            {"name": "b", "state": "away", "cause": "its link is down", "awaited": true},
        ]);
        let mut snapshot = Snapshot {
            phase: Phase::Training,
            round: Some(1),
            rounds: 3,
            usual_seconds,
            sites: serde_json::from_value(sites).unwrap(),
            ..Snapshot::default()
        };
        let mut reminder = Reminder::default();
        let (times, mut lines): (_, Vec<_>) = (0..300)
            .step_by(2)
            .filter_map(|second| {
                snapshot.step_seconds = Some(second as f64);
                Some((second, reminder.due(&snapshot)?))
            })
            .unzip();
        (times, lines.pop().unwrap_or_default())
    }

    #[test]
    fn a_slow_step_says_each_minute_whom_it_waits_for() {
        assert_eq!(reminders(None).0, [60, 120, 180, 240]);
        assert_eq!(reminders(Some(100.0)).0, [156, 180, 240]);
        assert_eq!(reminders(Some(290.0)).0, [0; 0]);
        assert_eq!(
            reminders(Some(1.0)).1,
            "round 1 (2 of 3): training for 4 min, which is longer than usual; waiting for b (away: its link is down)"
        );
    }
}
