use fedferry_core::{Map, Shareable, Value};

use crate::{Person, Refusal};

const CLASS: &str = "nvflare.private.admin_defs.Message";
const RETURN_CODE: &str = "_rtnCode";
const FAILED: &str = "_error";
/// A failed start is known by this prefix alone: with an error code, NVFlare counts the job as started.
const START_FAILED: &str = "NVFLARE_ERROR: ";
/// Ours, in any reply that says no. NVFlare ignores it.
const REFUSAL: &str = "fedferry_refusal";

/// Topics of admin commands.
pub mod topic {
    /// Holds resources for a job.
    pub const CHECK_RESOURCE: &str = "scheduler.check_resource";
    /// Gives up a hold.
    pub const CANCEL_RESOURCE: &str = "scheduler.cancel_resource";
    /// Lists what is free and what is held.
    pub const REPORT_RESOURCES: &str = "resource_manager.report_resources";
    /// Hands over a job's app.
    pub const DEPLOY: &str = "train.deploy";
    /// Starts a deployed job.
    pub const START_JOB: &str = "train.start_job";
    /// Ends a job early.
    pub const ABORT: &str = "train.abort";
}

/// Headers of admin commands and their replies.
pub mod header {
    /// The job's id.
    pub const JOB_ID: &str = "job_id";
    /// The job's meta, a map.
    pub const JOB_META: &str = "job_meta";
    /// A hold's token. In the reply to a check that failed, the reason.
    pub const TOKEN: &str = "_resource_reserve_token";
    /// In the reply to a check: whether the resources are held.
    pub const ENOUGH: &str = "_is_resource_enough";
    /// In the reply to an abort: whether the job was running, so that a report of its end will follow.
    pub const WAS_RUNNING: &str = "fedferry_was_running";
    pub(crate) const REQUIRE_AUTHZ: &str = "require_authz";
    pub(crate) const RIGHT: &str = "admin_command";
}

/// An admin command, or its reply.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AdminMessage {
    /// Names the processor.
    pub topic: String,
    /// Its headers.
    pub headers: Map,
    /// Its body.
    pub body: Value,
}

impl AdminMessage {
    /// A message with no headers.
    pub fn new(topic: &str, body: impl Into<Value>) -> Self {
        Self {
            topic: topic.into(),
            headers: Map::new(),
            body: body.into(),
        }
    }

    /// This with a header set.
    pub fn with_header(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.headers.insert(key, value);
        self
    }

    /// This as a command that `user` gives under `right`, which the site's policy must allow.
    pub fn authorized_as(self, right: &str, user: &Person) -> Self {
        let named = |message: Self, who: &str| {
            (message.with_header(&format!("_{who}Name"), &user.name))
                .with_header(&format!("_{who}Org"), &user.org)
                .with_header(&format!("_{who}Role"), &user.role)
        };
        named(named(self, "user"), "submitter")
            .with_header(header::REQUIRE_AUTHZ, "true")
            .with_header(header::RIGHT, right)
    }

    /// Who has given the command, as its sender says. All its parts are empty if the sender names nobody.
    pub fn user(&self) -> Person {
        self.person("user")
    }

    /// The `user` or the `submitter`.
    pub(crate) fn person(&self, who: &str) -> Person {
        let part = |part| {
            self.headers
                .str(&format!("_{who}{part}"))
                .unwrap_or_default()
        };
        Person::new(part("Name"), part("Org"), part("Role"))
    }

    /// The text of a header that the command cannot do without.
    pub fn required(&self, key: &str) -> Result<&str, String> {
        let text = self.headers.str(key).filter(|text| !text.is_empty());
        text.ok_or_else(|| format!("the command {} lacks the header {key}", self.topic))
    }

    /// A reply with no return code.
    pub fn reply(&self, body: impl Into<Value>) -> Self {
        Self::new(&format!("reply_{}", self.topic), body)
    }

    /// A reply that says that the command worked, or why it did not.
    pub fn outcome(&self, outcome: Result<String, String>) -> Self {
        match outcome {
            Ok(text) => self.reply(text).with_header(RETURN_CODE, "_ok"),
            Err(reason) => self.failed(&reason).with_refusal(&reason.into()),
        }
    }

    fn failed(&self, reason: &str) -> Self {
        self.reply(reason).with_header(RETURN_CODE, FAILED)
    }

    /// A reply that says no. NVFlare reads that differently for each topic.
    pub fn refuse(&self, refusal: &Refusal) -> Self {
        let reason = &refusal.message;
        let reply = match self.topic.as_str() {
            topic::CHECK_RESOURCE => self.check_reply(false, reason),
            topic::START_JOB => self.reply(format!("{START_FAILED}{reason}")),
            topic::CANCEL_RESOURCE => self.reply(
                Shareable::new()
                    .with_header("__rc__", "EXECUTION_EXCEPTION")
                    .with("reason", reason),
            ),
            _ => self.failed(reason),
        };
        reply.with_refusal(refusal)
    }

    /// This reply as one that says no, whatever its body is.
    pub fn with_refusal(self, refusal: &Refusal) -> Self {
        self.with_header(REFUSAL, refusal.encode())
    }

    /// It has no return code: even `_ok` makes NVFlare's scheduler throw.
    pub(crate) fn check_reply(&self, is_enough: bool, token_or_reason: &str) -> Self {
        let body = Shareable::new()
            .with_header(header::ENOUGH, is_enough)
            .with_header(header::TOKEN, token_or_reason);
        self.reply(body)
    }

    /// Why a fedferry site has said no with this reply, if it has.
    pub fn refusal(&self) -> Option<Refusal> {
        self.headers.map(REFUSAL).map(Refusal::decode)
    }

    /// The reason, if this reply says that its command failed. A refused check is no failure.
    pub fn failure(&self) -> Option<&str> {
        let text = self.body.as_str().unwrap_or_default();
        text.strip_prefix(START_FAILED)
            .or((self.headers.str(RETURN_CODE) == Some(FAILED)).then_some(text))
    }
}

impl From<AdminMessage> for Value {
    fn from(message: AdminMessage) -> Self {
        let attributes = Map::new()
            .with("id", uuid::Uuid::new_v4().to_string())
            .with("topic", message.topic);
        Value::data_class(
            CLASS,
            attributes
                .with("body", message.body)
                .with("headers", message.headers),
        )
    }
}

impl TryFrom<&Value> for AdminMessage {
    type Error = fedferry_core::Error;

    fn try_from(value: &Value) -> Result<Self, Self::Error> {
        let read = || {
            let attributes = value.attributes(CLASS)?;
            let headers = attributes.map("headers").cloned().unwrap_or_default();
            Some(Self {
                topic: attributes.str("topic")?.into(),
                headers,
                body: attributes.get("body")?.clone(),
            })
        };
        read().ok_or(Self::Error::Malformed {
            what: "admin command",
            cause: "it is not an admin Message".into(),
        })
    }
}
