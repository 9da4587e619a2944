//! The standard commands.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fedferry_core::{Map, Shareable, Value};
use fedferry_resource::{Misfit, Requirement};

use crate::{AdminMessage, Check, Code, Engine, Refusal, header, report};

pub(crate) type Hook<E, R> = Box<dyn Fn(&E, &Check<'_>) -> Result<(), R> + Send + Sync>;

/// A panic's message may hold anything, so it stays in the site's log.
pub(crate) fn unless_panicking<T>(work: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        Err(Refusal::new(
            Code::Other,
            "the site's code has panicked; see its log",
        ))
    })
}

pub(crate) fn requirement(request: &AdminMessage) -> Result<Requirement, String> {
    let malformed = |cause| Misfit::Malformed(cause).to_string();
    let amount = |(key, value): (&Value, &Value)| {
        let key = key
            .as_str()
            .ok_or_else(|| malformed("its keys must be text".into()))?;
        Ok((
            key.to_owned(),
            value
                .as_f64()
                .ok_or_else(|| malformed(format!("{key} must be a number")))?,
        ))
    };
    match &request.body {
        Value::Nil => Ok(Requirement::default()),
        body => body
            .as_map()
            .ok_or_else(|| malformed("it must be a map".into()))?
            .iter()
            .map(amount)
            .collect(),
    }
}

/// The properties in the sender's `FLContext`.
fn peer(request: &AdminMessage) -> Map {
    let properties = request
        .headers
        .list("__peer_ctx__")
        .get(1)
        .and_then(Value::as_map);
    let plain = |(key, property): (&Value, &Value)| {
        Some((key.clone(), property.as_map()?.get("value")?.clone()))
    };
    properties
        .into_iter()
        .flat_map(Map::iter)
        .filter_map(plain)
        .collect()
}

pub(crate) fn check_resource<E: Engine<R>, R: Into<Refusal>>(
    engine: &E,
    hooks: &[Hook<E, R>],
    request: &AdminMessage,
) -> Result<AdminMessage, Refusal> {
    let (job_id, requirement, none) = (
        request.required(header::JOB_ID)?,
        &requirement(request)?,
        Map::new(),
    );
    let job_meta = request.headers.map(header::JOB_META).unwrap_or(&none);
    let check = Check {
        job_id,
        job_meta,
        requirement,
        peer: &peer(request),
    };
    for hook in hooks {
        hook(engine, &check).map_err(Into::into)?;
    }
    match engine.resources().check(job_id, requirement) {
        Ok(token) => Ok(request.check_reply(true, &token.to_string())),
        Err(refused) if refused.cause == Misfit::Busy => Err(Refusal::new(Code::Busy, refused)),
        Err(refused) => Err(Refusal::new(Code::NoResources, refused)),
    }
}

pub(crate) fn cancel_resource<R>(
    engine: &impl Engine<R>,
    request: &AdminMessage,
) -> Result<AdminMessage, Refusal> {
    engine
        .resources()
        .cancel(&request.required(header::TOKEN)?.into())
        .map_err(|error| error.to_string())?;
    Ok(request.reply(Shareable::new()))
}

pub(crate) fn report_resources<R>(engine: &impl Engine<R>, request: &AdminMessage) -> AdminMessage {
    request.reply(report::to_json(&engine.resources().report()).to_string())
}

pub(crate) fn abort<R>(
    engine: &impl Engine<R>,
    request: &AdminMessage,
) -> Result<AdminMessage, Refusal> {
    let was_running = engine.abort_job(request.required(header::JOB_ID)?);
    let text = if was_running {
        "the job is being aborted"
    } else {
        "the job is not running"
    };
    Ok(request
        .outcome(Ok(text.into()))
        .with_header(header::WAS_RUNNING, was_running))
}
