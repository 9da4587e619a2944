//! Each admin command's lines in the audit record: one before it is obeyed, and one with its verdict.

use anyhow::Result;
use fedferry_admin::{AdminMessage, topic};
use fedferry_job::proto::admin::{self, SHELL};
use fedferry_job::support::names::SERVER;

use crate::store::audit::{Audit, Entry, Order, Verdict, short};

/// Their replies say nothing of the site, and the server must hear them to end a job in order. A start that cannot be
/// recorded fails by itself.
const ALWAYS_ANSWERED: [&str; 4] = [
    topic::CHECK_RESOURCE,
    topic::CANCEL_RESOURCE,
    topic::START_JOB,
    topic::ABORT,
];

/// Records the command, has it obeyed, records the verdict, and returns the reply that may leave.
pub(super) fn around(
    audit: &Audit,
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
    let is_always_answered = ALWAYS_ANSWERED.contains(&command.topic.as_str());
    let may_go_on = |written: Result<()>| {
        let written = written.inspect_err(|error| tracing::error!("{error:#}"));
        if is_always_answered { Ok(()) } else { written }
    };
    let obey_on_record = || {
        // A server that waits asks every few seconds, and at most gets a hold that lapses.
        if command.topic != topic::CHECK_RESOURCE {
            may_go_on(audit.record(&Entry::Asked(order.clone())))?;
        }
        let reply = obey();
        let refusal = reply.refusal().map(|refusal| refusal.message);
        if let Some(reason) = refusal
            .as_ref()
            .filter(|_| command.topic != topic::CHECK_RESOURCE)
        {
            tracing::warn!("refused {}: {reason}", command.topic);
        }
        may_go_on(audit.note(&Entry::Command {
            order,
            verdict: refusal.as_ref().map_or(Verdict::Done, |_| Verdict::Refused),
            reason: refusal.as_deref().map(short),
        }))?;
        anyhow::Ok(reply)
    };
    obey_on_record().unwrap_or_else(|error| command.outcome(Err(error.to_string())))
}
