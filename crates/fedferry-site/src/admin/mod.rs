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
use fedferry_job::kit::{Kit, Local};
use fedferry_job::proto::admin::{self, SHELL};
use fedferry_job::support::blocking;
use fedferry_job::support::names::SERVER;
use fedferry_net::{Cell, Fault, Message, Request};
use serde_json::Value as Json;
use tracing::Span;

use crate::jobs::JobTable;
use crate::options::Options;
use crate::stock::Workers;
use crate::store::audit::{Audit, Entry, Order, Verdict, short};
use crate::store::workspace::{EndRequest, EndRequests, Workspace};
use control::JobControl;
use gate::refusal_of;

pub(crate) use deploy::Deployer;
pub(crate) use engine::Engine;
pub(crate) use mode::Chooser;

/// What the program's own commands use.
pub(crate) struct Commands {
    pub(crate) kit: Arc<Kit>,
    pub(crate) local: Arc<Local>,
    pub(crate) options: Options,
    pub(crate) jobs: Arc<JobTable>,
    pub(crate) workers: Workers,
    pub(crate) deployer: Arc<Deployer>,
    pub(crate) workspace: Workspace,
    pub(crate) end_requests: EndRequests,
}

type Processor = fn(&Commands, &AdminMessage) -> Result<String>;

/// Each topic, and what makes the text of its reply.
const PROCESSORS: [(&str, Processor); 15] = [
    (topic::DEPLOY, |site, command| site.deployer.deploy(command)),
    ("train.delete_run", |site, command| {
        site.deployer.delete(command)
    }),
    ("train.check_status", |site, _| {
        as_text(control::status(&site.kit.name, &site.jobs))
    }),
    ("train.get_scopes", |site, _| {
        as_text(control::scopes(&site.local))
    }),
    ("sys.info", |_, _| as_text(control::system()?)),
    ("sys.report_env", |site, _| {
        as_text(control::environment(&site.kit))
    }),
    ("sys.report_version", |_, _| as_text(control::version())),
    ("info.show_stats", |site, command| {
        as_text(site.control().show_stats(command)?)
    }),
    ("info.show_errors", |site, command| {
        as_text(site.control().show_errors(command)?)
    }),
    ("info.reset_errors", |site, command| {
        as_text(site.control().reset_errors(command)?)
    }),
    ("train.abort_task", |site, command| {
        site.control().abort_task(command)
    }),
    ("train.configure_job_log", |site, command| {
        site.control().configure_log(&site.kit.name, command)
    }),
    ("sys.configure_site_log", |site, command| {
        control::configure_site_log(&site.kit.name, &site.options, command)
    }),
    ("train.shutdown", |site, _| {
        site.end(EndRequest::Shutdown, "shutting down")
    }),
    ("train.restart", |site, _| {
        site.end(EndRequest::Restart, "restarting")
    }),
];

fn as_text(json: Json) -> Result<String> {
    Ok(json.to_string())
}

impl Commands {
    fn control(&self) -> JobControl<'_> {
        JobControl {
            jobs: &self.jobs,
            workers: &self.workers,
        }
    }

    fn shell(&self, command: &AdminMessage) -> Result<String> {
        ensure!(
            !self.kit.federation.is_fedferry(),
            "shell commands are off in a fedferry federation"
        );
        if let Some(key) = self.local.policy(&self.kit)?.confining_key() {
            bail!("shell commands are off at this site, since its policy has {key}");
        }
        // The dispatcher checks only the right that a command itself names.
        let user = command.user();
        let check_right = |program: &str| Ok(self.local.rights.check(program, &user, &user)?);
        let line = command.body.as_str().unwrap_or_default();
        shell::run(&self.workspace, line, check_right)
    }

    fn end(&self, request: EndRequest, doing: &str) -> Result<String> {
        self.end_requests.make(request)?;
        Ok(format!("{} is {doing}", self.kit.name))
    }
}

pub(crate) fn serve(cell: &Cell, engine: Engine, commands: Commands) {
    let commands = Arc::new(commands);
    let jobs = commands.jobs.clone();
    let gate = commands.deployer.gate.clone();
    let audit = commands.deployer.audit.clone();
    let mut dispatcher = Dispatcher::standard()
        .with_policy(commands.local.rights.clone())
        .before_check(move |_, _| jobs.check_open())
        .before_check(move |_, check| gate.check_before_hold(check));
    for (topic, processor) in PROCESSORS {
        let commands = commands.clone();
        dispatcher = dispatcher.with(topic, move |_, command| {
            match processor(&commands, command) {
                Ok(text) => command.outcome(Ok(text)),
                Err(error) => command.refuse(&refusal_of(error)),
            }
        });
    }
    let dispatcher = dispatcher.with(SHELL, move |_, command| {
        admin::shell_reply(command, commands.shell(command).map_err(refusal_of))
    });
    let dispatcher = Arc::new(dispatcher);
    let engine = Arc::new(engine);
    cell.handle(admin::CHANNEL, admin::CHANNEL, move |request| {
        obey(dispatcher.clone(), engine.clone(), audit.clone(), request)
    });
}

async fn obey(
    dispatcher: Arc<Dispatcher<Engine, Refusal>>,
    engine: Arc<Engine>,
    audit: Audit,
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
        Ok(around(&audit, &command, obey))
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
