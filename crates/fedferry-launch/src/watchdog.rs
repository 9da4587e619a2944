//! Ends a job's processes if their site is killed, which the site itself cannot do.

use std::io::{self, PipeWriter, Write};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Pid;
use tokio::process::{Child, Command};

/// Its input names the group, and closes when the site's process ends, however that happens.
const SCRIPT: &str = r#"read -r group || exit; read -r _; kill -TERM "-$group" && sleep "$1" && kill -KILL "-$group""#;

pub(super) struct Watchdog(Option<(Child, PipeWriter)>);

impl Watchdog {
    /// Call it before the job's processes are started, so that they never run for long unwatched.
    pub(super) fn start(grace: Duration) -> Self {
        let started = io::pipe().and_then(|(reader, input)| {
            let shell = Command::new("/bin/sh")
                .args([
                    "-c",
                    SCRIPT,
                    "fedferry-watchdog",
                    &grace.as_secs().to_string(),
                ])
                .stdin(reader)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .process_group(0)
                .spawn()?;
            Ok((shell, input))
        });
        if let Err(error) = &started {
            tracing::warn!(
                "if the site is killed, this job will run on until its next start: cannot start /bin/sh: {error}"
            );
        }
        Self(started.ok())
    }

    pub(super) fn watch(&mut self, group: Pid) {
        if let Some((_, input)) = &mut self.0
            && let Err(error) = input.write_all(format!("{group}\n").as_bytes())
        {
            tracing::warn!(
                "if the site is killed, this job will run on until its next start: its watchdog has ended: {error}"
            );
        }
    }

    /// Once the group is gone, since its id may be given to another.
    pub(super) async fn dismiss(self) {
        if let Some((mut shell, _input)) = self.0 {
            _ = shell.kill().await; // fails if it has ended already
        }
    }
}
