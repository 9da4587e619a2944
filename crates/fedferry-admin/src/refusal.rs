//! Why a site says no. The code is for programs, and the message is for people.

use fedferry_core::Map;

/// A site's no to a command.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    /// What kind of obstacle it is.
    pub code: Code,
    /// Its cause and remedy. NVFlare reads only this.
    pub message: String,
}

/// What stands in a command's way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Code {
    /// Other jobs hold the resources that the job needs.
    Busy,
    /// The site will never have those resources.
    NoResources,
    /// The site must see the job's app first.
    NeedsApp,
    /// The site's operator has yet to decide on the app.
    AwaitsApproval,
    /// The site is stopping, and may be back.
    ShuttingDown,
    /// The command did not reach the site, or its reply was lost.
    Unreachable,
    /// The site's operator does not allow it.
    Policy,
    /// Anything else.
    Other,
}

/// Each code's name on the wire.
const NAMES: [(Code, &str); 8] = [
    (Code::Busy, "busy"),
    (Code::NoResources, "no_resources"),
    (Code::NeedsApp, "needs_app"),
    (Code::AwaitsApproval, "awaits_approval"),
    (Code::ShuttingDown, "shutting_down"),
    (Code::Unreachable, "unreachable"),
    (Code::Policy, "policy"),
    (Code::Other, "other"),
];

impl Code {
    /// Whether asking again later may help.
    pub fn is_retryable(self) -> bool {
        !matches!(self, Self::NoResources | Self::Policy | Self::Other)
    }
}

impl Refusal {
    /// One with this code.
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }

    pub(crate) fn encode(&self) -> Map {
        let name = NAMES.iter().find(|(code, _)| *code == self.code);
        Map::new()
            .with("code", name.map(|(_, name)| *name))
            .with("message", &self.message)
    }

    pub(crate) fn decode(fields: &Map) -> Self {
        let code = NAMES
            .iter()
            .find(|(_, name)| Some(*name) == fields.str("code"));
        Self::new(
            code.map_or(Code::Other, |(code, _)| *code),
            fields.str("message").unwrap_or_default(),
        )
    }
}

/// With the code [`Code::Other`].
impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self::new(Code::Other, message)
    }
}
