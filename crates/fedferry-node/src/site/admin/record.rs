//! Each admin command's line in the audit record.

use fedferry_admin::{AdminMessage, topic};

use crate::proto::admin::{self, CheckReply, SHELL, SHELL_FAILED};
use crate::site::audit::{Audit, Entry, Verdict, short};
use crate::support::names::SERVER;

/// Their replies say nothing of the site, and the server must hear them to end a job in order.
const ALWAYS_ANSWERED: [&str; 4] = [
    topic::CHECK_RESOURCE,
    topic::CANCEL_RESOURCE,
    topic::START_JOB,
    topic::ABORT,
];

/// Records the command, and returns the reply that may leave.
pub(super) fn with_verdict(
    audit: &Audit,
    command: &AdminMessage,
    reply: AdminMessage,
) -> AdminMessage {
    let is_shell = command.topic == SHELL;
    let refusal = refusal_in(&command.topic, &reply);
    let entry = Entry::Command {
        topic: short(&command.topic),
        sender: short(admin::user(command).unwrap_or(SERVER)),
        job: admin::job_id(command).ok().map(short),
        command_line: command.body.as_str().filter(|_| is_shell).map(short),
        verdict: if refusal.is_some() {
            Verdict::Refused
        } else {
            Verdict::Done
        },
        reason: refusal.as_deref().map(short),
    };
    let is_always_answered = ALWAYS_ANSWERED.contains(&command.topic.as_str());
    let written = if is_always_answered {
        audit.note(&entry)
    } else {
        audit.record(&entry)
    };
    let Err(error) = written else {
        return reply;
    };
    tracing::error!("{error:#}");
    if is_always_answered {
        reply
    } else {
        command.outcome(Err(error.to_string()))
    }
}

fn refusal_in(topic: &str, reply: &AdminMessage) -> Option<String> {
    let text = reply.body.as_str().unwrap_or_default();
    match topic {
        topic::CHECK_RESOURCE => match CheckReply::decode(reply.clone()) {
            CheckReply::Held { .. } => None,
            CheckReply::Refused { reason, .. } => Some(reason),
        },
        // Only that it has failed, since a file that was shown could begin with the same word.
        SHELL if text.starts_with(SHELL_FAILED) => Some("the command is not allowed".into()),
        _ => reply.failure().map(String::from),
    }
}
