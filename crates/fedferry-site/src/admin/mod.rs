//! The server's admin commands. `fedferry-admin` serves those about resources, starts and aborts; the rest are here.

mod control;
mod datasets;
mod deploy;
mod engine;
pub(crate) mod gate;
mod mode;
mod on_record;
mod readiness;
mod shell;
mod software;

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use fedferry_admin::{AdminMessage, Dispatcher, Refusal, topic};
use fedferry_job::proto::admin::{self, CHECK_JOB, FREE_RESOURCES, SHELL};
use fedferry_job::proto::analysis::LIST_DATASETS;
use fedferry_job::support::blocking;
use fedferry_job::support::names::SERVER;
use fedferry_net::{Fault, Message, Request};
use serde_json::Value as Json;
use tracing::Span;

use crate::jobs::Supervisor;
use crate::site::describe_shares;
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
const QUERIES: [(&str, Processor<Json>); 11] = [
    (CHECK_JOB, |it, command| {
        Ok(serde_json::to_value(readiness::examine(
            &it.deployer,
            command,
        )?)?)
    }),
    (LIST_DATASETS, |it, _| {
        let kit = &it.site.kit;
        ensure!(
            kit.federation.is_fedferry(),
            "only fedferry's server may ask that"
        );
        Ok(serde_json::to_value(datasets::list(&kit.folder)?)?)
    }),
    (FREE_RESOURCES, |it, _| {
        Ok(describe_shares(&it.site.resources.report().free))
    }),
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

    /// The dispatcher checks this too, but cannot say how to grant the right.
    fn check_may_submit(&self, command: &AdminMessage) -> Result<(), Refusal> {
        if [topic::DEPLOY, CHECK_JOB].contains(&command.topic.as_str())
            && self.site.kit.federation.is_fedferry()
            && admin::user(command).is_some()
        {
            self.site.local.check_right("submit_job", &command.user())?;
        }
        Ok(())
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
        .before_check(|engine: &Engine, check| gate::check_turn(&engine.site.resources, check))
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
        let obey = || match engine.check_may_submit(&command) {
            Ok(()) => dispatcher.dispatch(&engine, &command),
            Err(refusal) => command.refuse(&refusal),
        };
        Ok(engine.record.around(&command, obey))
    })
    .await
    .map_err(Fault::new)?;
    Ok(Message::new(reply))
}
