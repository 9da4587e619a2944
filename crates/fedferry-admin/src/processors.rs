//! The standard commands. NVFlare reads failure differently for each, so each has its own way to refuse.

use fedferry_core::{Shareable, Value};
use fedferry_resource::{LeaseError, Misfit, Requirement, Token};

use crate::message::START_FAILED;
use crate::{AdminMessage, Engine, header, report, topic};

/// Says no to `request` in the way that its sender understands.
pub(crate) fn refusal(request: &AdminMessage, reason: String) -> AdminMessage {
    match request.topic.as_str() {
        topic::CHECK_RESOURCE => check_reply(request, false, &reason, false),
        topic::START_JOB => request.reply(format!("{START_FAILED}{reason}")),
        _ => request.outcome(Err(reason)),
    }
}

/// It has no return code: even `_ok` makes NVFlare's scheduler throw.
fn check_reply(request: &AdminMessage, enough: bool, token_or_reason: &str, busy: bool) -> AdminMessage {
    let body = Shareable::new().with_header(header::ENOUGH, enough).with_header(header::TOKEN, token_or_reason);
    request.reply(body.with_header(header::BUSY, busy))
}

fn requirement(request: &AdminMessage) -> Result<Requirement, String> {
    let malformed = |cause| Misfit::Malformed(cause).to_string();
    let amount = |(key, value): (&Value, &Value)| {
        let key = key.as_str().ok_or_else(|| malformed("its keys must be text".into()))?;
        Ok((key.to_owned(), value.as_f64().ok_or_else(|| malformed(format!("{key} must be a number")))?))
    };
    match &request.body {
        Value::Nil => Ok(Requirement::default()),
        body => body.as_map().ok_or_else(|| malformed("it must be a map".into()))?.iter().map(amount).collect(),
    }
}

pub(crate) fn check_resource(engine: &impl Engine, request: &AdminMessage) -> AdminMessage {
    let check = || Ok(engine.resources().check(request.required(header::JOB_ID)?, &requirement(request)?));
    match check() {
        Ok(Ok(token)) => check_reply(request, true, token.as_str(), false),
        Ok(Err(refused)) => check_reply(request, false, &refused.to_string(), refused.cause == Misfit::Busy),
        Err(reason) => refusal(request, reason),
    }
}

pub(crate) fn cancel_resource(engine: &impl Engine, request: &AdminMessage) -> AdminMessage {
    let token = request.required(header::TOKEN);
    match token.and_then(|token| engine.resources().cancel(&token.into()).map_err(|error| error.to_string())) {
        Ok(()) => request.reply(Shareable::new()),
        Err(reason) => {
            request.reply(Shareable::new().with_header("__rc__", "EXECUTION_EXCEPTION").with("reason", reason))
        }
    }
}

pub(crate) fn report_resources(engine: &impl Engine, request: &AdminMessage) -> AdminMessage {
    request.reply(report::to_json(&engine.resources().report()).to_string())
}

pub(crate) fn start_job(engine: &impl Engine, request: &AdminMessage) -> AdminMessage {
    let start = || {
        let (job, token) = (request.required(header::JOB_ID)?, Token::from(request.required(header::TOKEN)?));
        let meta = request.headers.map(header::JOB_META).cloned().unwrap_or_default();
        match engine.resources().allocate(&token, job, &requirement(request)?) {
            Ok(allocation) => engine.start_job(job, &meta, allocation),
            Err(LeaseError::Allocated) => Ok(()), // a repeat, after a lost reply
            Err(error) => Err(error.to_string()),
        }
    };
    start().map_or_else(|reason| refusal(request, reason), |()| request.reply("the job has started"))
}

pub(crate) fn abort(engine: &impl Engine, request: &AdminMessage) -> AdminMessage {
    let was_running = request.required(header::JOB_ID).map(|job| engine.abort_job(job));
    let text = |running| if running { "the job is being aborted" } else { "the job is not running" }.into();
    request.outcome(was_running.clone().map(text)).with_header(header::WAS_RUNNING, was_running == Ok(true))
}
