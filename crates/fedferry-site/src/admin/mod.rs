//! The server's admin commands. `fedferry-admin` serves those about resources, starts and aborts; the rest are here.

mod control;
mod deploy;
mod engine;
pub(crate) mod gate;
mod mode;
mod shell;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use fedferry_admin::{AdminMessage, Dispatcher, Refusal, topic};
use fedferry_job::proto::admin::{self, SHELL};
use fedferry_job::support::blocking;
use fedferry_job::support::names::SERVER;
use fedferry_net::{Fault, Message, Request};
use serde_json::Value as Json;
use tracing::Span;

use crate::jobs::Supervisor;
use crate::store::audit::{Audit, Entry, Order, Verdict, short};
use crate::store::workspace::{EndRequest, EndRequests};
use engine::Engine;
use gate::{Gate, refusal_of};

type Processor<T> = fn(&Engine, &AdminMessage) -> Result<T>;

/// Each topic whose reply is a text, and what makes that.
const COMMANDS: [(&str, Processor<String>); 7] = [
    (topic::DEPLOY, |it, command| it.deployer.deploy(command)),
    ("train.delete_run", |it, command| {
        it.deployer.delete(command)
    }),
    ("train.abort_task", Engine::abort_task),
    ("train.configure_job_log", Engine::configure_job_log),
    ("sys.configure_site_log", Engine::configure_site_log),
    ("train.shutdown", |it, _| it.end(EndRequest::Shutdown)),
    ("train.restart", |it, _| it.end(EndRequest::Restart)),
];

/// Those whose reply is JSON.
const QUERIES: [(&str, Processor<Json>); 8] = [
    ("train.check_status", |it, _| Ok(it.status())),
    ("train.get_scopes", |it, _| Ok(it.scopes())),
    ("sys.info", |_, _| control::system()),
    ("sys.report_env", |it, _| Ok(it.environment())),
    ("sys.report_version", |_, _| Ok(control::version())),
    ("info.show_stats", Engine::show_stats),
    ("info.show_errors", Engine::show_errors),
    ("info.reset_errors", Engine::reset_errors),
];

impl Engine {
    fn shell(&self, command: &AdminMessage) -> Result<String> {
        ensure!(
            !self.site.kit.federation.is_fedferry(),
            "shell commands are off in a fedferry federation"
        );
        if let Some(key) = self.site.local.policy(&self.site.kit)?.confining_key() {
            bail!("shell commands are off at this site, since its policy has {key}");
        }
        // The dispatcher checks only the right that a command itself names.
        let user = command.user();
        let check_right =
            |program: &str| Ok(self.site.local.rights.check(program, &user, &user)?);
        let line = command.body.as_str().unwrap_or_default();
        shell::run(&self.site.workspace, line, check_right)
    }

    fn end(&self, request: EndRequest) -> Result<String> {
        self.end_requests.make(request)?;
        let doing = match request {
            EndRequest::Shutdown => "shutting down",
            EndRequest::Restart => "restarting",
        };
        Ok(format!("{} is {doing}", self.site.kit.name))
    }
}

/// Obeys the server's commands from now on.
pub(crate) fn serve(supervisor: Supervisor, gate: Arc<Gate>, end_requests: EndRequests) {
    let site = supervisor.site.clone();
    let engine = Arc::new(Engine::new(supervisor, gate.clone(), end_requests));
    let mut dispatcher = Dispatcher::standard()
        .with_policy(site.local.rights.clone())
        .before_check(|engine: &Engine, _| engine.supervisor.jobs.check_open())
        .before_check(move |_, check| gate.check_before_hold(check))
        .with(SHELL, |engine, command| {
            admin::shell_reply(command, engine.shell(command).map_err(refusal_of))
        });
    for (topic, processor) in COMMANDS {
        dispatcher = dispatcher.with(topic, replying(processor));
    }
    for (topic, processor) in QUERIES {
        dispatcher = dispatcher.with(topic, replying(processor));
    }
    let dispatcher = Arc::new(dispatcher);
    site.cell
        .handle(admin::CHANNEL, admin::CHANNEL, move |request| {
            obey(dispatcher.clone(), engine.clone(), request)
        });
}

fn replying(
    processor: Processor<impl ToString>,
) -> impl Fn(&Engine, &AdminMessage) -> AdminMessage {
    move |engine, command| match processor(engine, command) {
        Ok(answer) => command.outcome(Ok(answer.to_string())),
        Err(error) => command.refuse(&refusal_of(error)),
    }
}

async fn obey(
    dispatcher: Arc<Dispatcher<Engine, Refusal>>,
    engine: Arc<Engine>,
    request: Request,
) -> Result<Message, Fault> {
    if request.origin != SERVER {
        return Err(Fault::unauthenticated(
            "only the server gives admin commands",
        ));
    }
    let command = AdminMessage::try_from(&request.message.body.value().await?)?;
    let reply = blocking(move || {
        // All that a job's start sets going stays within this span.
        let _job = admin::span_of(&command).unwrap_or(Span::none()).entered();
        match admin::user(&command) {
            Some(user) => tracing::info!("{user} gives the command {}", command.topic),
            None => tracing::debug!("the server gives the command {}", command.topic),
        }
        let obey = || dispatcher.dispatch(&engine, &command);
        Ok(around(&engine.site.audit, &command, obey))
    })
    .await
    .map_err(Fault::new)?;
    Ok(Message::new(reply))
}

/// Their replies say nothing of the site, and the server must hear them to end a job in order. A start that cannot be
/// recorded fails by itself.
const ALWAYS_ANSWERED: [&str; 4] = [
    topic::CHECK_RESOURCE,
    topic::CANCEL_RESOURCE,
    topic::START_JOB,
    topic::ABORT,
];

/// Records the command, has it obeyed, records the verdict, and returns the reply that may leave.
fn around(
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
    let is_check = command.topic == topic::CHECK_RESOURCE;
    let is_always_answered = ALWAYS_ANSWERED.contains(&command.topic.as_str());
    let may_go_on = |written: Result<()>| {
        let written = written.inspect_err(|error| tracing::error!("{error:#}"));
        if is_always_answered { Ok(()) } else { written }
    };
    let obey_on_record = || {
        // A server that waits asks every few seconds, and at most gets a hold that lapses.
        if !is_check {
            may_go_on(audit.record(&Entry::Asked(order.clone())))?;
        }
        let reply = obey();
        let refusal = reply.refusal().map(|refusal| refusal.message);
        if !is_check && let Some(reason) = &refusal {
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
