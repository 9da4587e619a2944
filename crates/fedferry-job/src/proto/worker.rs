//! The messages between a site and the NVFlare worker that it has started.

use fedferry_admin::{AdminMessage, header};
use fedferry_core::{Map, Value};
use fedferry_net::{Fault, Message, Request};

pub const COMMAND_CHANNEL: &str = "client_command";
/// On the admin channel.
pub const STATUS_TOPIC: &str = "train.notify_job_status";
const STOPPED: u64 = 3;

pub enum WorkerCommand {
    Abort,
    AbortTask,
    ShowStats,
    ShowErrors,
    ResetErrors,
    ConfigureLog(Value),
}

impl WorkerCommand {
    pub fn topic(&self) -> &'static str {
        match self {
            Self::Abort => "abort",
            Self::AbortTask => "abort_task",
            Self::ShowStats => "show_stats",
            Self::ShowErrors => "show_errors",
            Self::ResetErrors => "reset_errors",
            Self::ConfigureLog(_) => "configure_job_log",
        }
    }

    pub fn encode(&self) -> Message {
        match self {
            Self::Abort => Message::new(Map::new()),
            Self::ConfigureLog(settings) => Message::new(settings.clone()),
            _ => Message::new(
                Map::new()
                    .with("command", self.topic())
                    .with("data", Map::new()),
            ),
        }
    }
}

/// A worker says that it has started, or has stopped.
pub struct WorkerStatus(AdminMessage);

impl WorkerStatus {
    pub async fn decode(request: Request) -> Result<Self, Fault> {
        Ok(Self(AdminMessage::try_from(
            &request.message.body.value().await?,
        )?))
    }

    pub fn job(&self) -> Option<&str> {
        self.0.headers.str(header::JOB_ID)
    }

    pub fn has_stopped(&self) -> bool {
        self.0.headers.u64("job_status") == Some(STOPPED)
    }

    pub fn reply(&self) -> Message {
        Message::new(self.0.reply(""))
    }
}
