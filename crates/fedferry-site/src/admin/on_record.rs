//! Putting the server's commands into the audit record.

use std::collections::HashMap;

use anyhow::Result;
use fedferry_admin::{AdminMessage, topic};
use fedferry_job::proto::admin::{self, SHELL};
use fedferry_job::support::names::SERVER;
use parking_lot::Mutex;

use crate::store::audit::{Audit, Entry, Order, Verdict, short};

/// Their replies say nothing of the site, and the server must hear them to end a job in order. A start that cannot be
/// recorded fails by itself.
const ALWAYS_ANSWERED: [&str; 4] = [
    topic::CHECK_RESOURCE,
    topic::CANCEL_RESOURCE,
    topic::START_JOB,
    topic::ABORT,
];

const REFUSALS_REMEMBERED: usize = 1024;

pub(super) struct CommandRecord {
    audit: Audit,
    /// By job: why its latest check of resources was refused.
    refused_checks: Mutex<HashMap<Option<String>, String>>,
}

impl CommandRecord {
    pub(super) fn new(audit: Audit) -> Self {
        Self {
            audit,
            refused_checks: Mutex::default(),
        }
    }

    /// Whether a check has had this very refusal the last time. A job may ask each second for days.
    fn is_repeat(&self, order: &Order, refusal: Option<&str>) -> bool {
        let mut refused = self.refused_checks.lock();
        let Some(refusal) = refusal.map(short) else {
            refused.remove(&order.job);
            return false;
        };
        if refused.len() >= REFUSALS_REMEMBERED {
            refused.clear();
        }
        refused.insert(order.job.clone(), refusal.clone()) == Some(refusal)
    }

    /// Records the command, has it obeyed, records the verdict, and returns the reply that may leave.
    pub(super) fn around(
        &self,
        command: &AdminMessage,
        obey: impl FnOnce() -> AdminMessage,
    ) -> AdminMessage {
        let is_shell = command.topic == SHELL;
        let order = Order {
            topic: short(&command.topic),
            sender: short(admin::user(command).unwrap_or(SERVER)),
            job: admin::job_id(command).ok().map(short),
            command_line: command.body.as_str().filter(|_| is_shell).map(short),
        };
        let is_check = command.topic == topic::CHECK_RESOURCE;
        let is_always_answered = ALWAYS_ANSWERED.contains(&command.topic.as_str());
        let may_go_on = |written: Result<()>| {
            let written = written.inspect_err(|error| tracing::error!("{error:#}"));
            if is_always_answered { Ok(()) } else { written }
        };
        let obey_on_record = || {
            // A server that waits asks every few seconds, and at most gets a hold that lapses.
            if !is_check {
                may_go_on(self.audit.record(&Entry::Asked(order.clone())))?;
            }
            let reply = obey();
            let refusal = reply.refusal().map(|refusal| refusal.message);
            if !is_check && let Some(reason) = &refusal {
                tracing::warn!("refused {}: {reason}", command.topic);
            }
            if is_check && self.is_repeat(&order, refusal.as_deref()) {
                return Ok(reply);
            }
            may_go_on(self.audit.note(&Entry::Command {
                order,
                verdict: refusal.as_ref().map_or(Verdict::Done, |_| Verdict::Refused),
                reason: refusal.as_deref().map(short),
            }))?;
            anyhow::Ok(reply)
        };
        obey_on_record().unwrap_or_else(|error| command.outcome(Err(error.to_string())))
    }
}
