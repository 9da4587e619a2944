//! What people ask of a standing server, and what it answers. Each is JSON, with any bytes of a file beside it.

mod check;
mod listing;
mod submission;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use bytes::Bytes;
use fedferry_core::{Map, Protocol};
use fedferry_job::kit::SUBMITTER_NAME;
use fedferry_job::support::names::site_of;
use fedferry_net::{Message, Roots};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::snapshot::Snapshot;

pub(crate) use check::Checked;
pub use listing::JobRow;
pub(crate) use listing::{JobState, Overview, SiteDatasets, SiteRow};
pub(crate) use submission::{
    APP, Blob, BlobId, Evaluation, ModelFiles, Signed, Source, Submission,
};

/// Both the channel and the topic of every request.
pub(crate) const CHANNEL: &str = "fedferry_jobs";
/// Files that are no models move in pieces of this many bytes.
pub(crate) const PIECE: u64 = 1 << 20;
/// The server's own kit dials in below this name, which no member can have.
pub(crate) const SUBMITTER_CELL: &str = "submitter~";

/// The name in the certificate of a cell that has dialed in.
pub(crate) fn member_of(cell: &str) -> &str {
    match site_of(cell) {
        SUBMITTER_CELL => SUBMITTER_NAME,
        name => name,
    }
}

/// Eight hexadecimal digits.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JobId(String);

impl JobId {
    const DIGITS: usize = 8;

    /// The submitter draws it, so that a submission can be repeated after a cut.
    pub(crate) fn random() -> Self {
        Self(uuid::Uuid::new_v4().to_string()[..Self::DIGITS].into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().to_ascii_lowercase();
        if digits.len() == Self::DIGITS && digits.chars().all(|it| it.is_ascii_hexdigit()) {
            return Ok(Self(digits));
        }
        Err(format!(
            "{text:.80?} is not a job's id; give the 8 digits that `fedferry jobs` lists"
        ))
    }
}

impl TryFrom<String> for JobId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Each says what answers it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Ask {
    /// A list of [`JobRow`].
    Jobs,
    /// A list of [`SiteRow`].
    Sites,
    /// A list of [`SiteDatasets`].
    Datasets,
    /// A list of their names, for which no site is asked.
    SiteNames,
    /// A [`Receipt`].
    Submit(Signed),
    /// A [`Receipt`]. The submission names no model, and nothing is stored.
    Check(Signed),
    /// Nothing. The request's bytes are a piece of a file that a receipt has asked for.
    Put {
        blob: BlobId,
        offset: u64,
        is_last: bool,
    },
    /// Only the job's owner and the server's own kit may ask these.
    About(JobId, AskOfJob),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum AskOfJob {
    /// A [`Receipt`]. Without a submission, the job goes on as it was.
    Resume(Option<Signed>),
    /// A [`JobRow`].
    Stop,
    /// Nothing.
    Remove,
    /// [`News`], with the log from this place, or else from the job's latest start.
    Watch { log_from: Option<u64> },
    /// The HTML of its curves.
    History,
    /// Its latest [`Signed`].
    Submission,
    /// Nothing. The answer's bytes are a piece of its app.
    ReadApp { offset: u64 },
    /// A [`Manifest`].
    Results,
    /// Nothing, once that model of the latest manifest has arrived under its name.
    SendModel { name: PathBuf },
    /// Nothing. The answer's bytes are a piece of a file in the manifest with this `start`.
    Read {
        start: u64,
        name: PathBuf,
        offset: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Receipt {
    /// Nothing is stored yet. It is to be sent again after these files.
    Lacks(Vec<BlobId>),
    Accepted,
    Checked(Checked),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct News {
    pub(crate) job: JobRow,
    pub(crate) snapshot: Option<Snapshot>,
    pub(crate) lines: Vec<LogLine>,
    /// Where the log goes on.
    pub(crate) log_end: u64,
    pub(crate) has_more_lines: bool,
    /// Whether the job has ended and its sites have been told.
    pub(crate) is_over: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LogLine {
    pub(crate) time: String,
    pub(crate) is_warning: bool,
    pub(crate) message: String,
}

/// A job's results at one moment, each by its path within the output folder.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) job: JobRow,
    /// It changes when the job is resumed.
    pub(crate) start: u64,
    pub(crate) study: String,
    /// The model that the job only scores, as its submitter has named it.
    pub(crate) scored: Option<PathBuf>,
    pub(crate) models: Vec<PathBuf>,
    /// With their lengths.
    pub(crate) files: BTreeMap<PathBuf, u64>,
    pub(crate) texts: BTreeMap<PathBuf, String>,
}

/// For the fuzzer, which cannot sign: reads `json` as a request, and as the submission within one.
pub fn read_as_request(json: &str, roots: &Roots) -> Result<()> {
    if let Ok(Ask::Submit(signed) | Ask::Check(signed)) = serde_json::from_str(json) {
        signed.verify(roots)?;
    }
    let submission: Submission = serde_json::from_str(json)?;
    _ = submission.seals.signer(roots);
    submission.files()?;
    submission.spec(PathBuf::new())?.settings();
    Ok(())
}

/// Whether the same request may succeed once the link or the server is back.
pub(crate) fn is_transient(error: &anyhow::Error) -> bool {
    let of_link = error
        .downcast_ref()
        .is_some_and(fedferry_net::Error::is_transient);
    of_link
        || error
            .downcast_ref()
            .is_some_and(fedferry_tensor::Error::is_transient)
}

pub(crate) fn encode(content: &impl Serialize, bytes: Bytes) -> Result<Message> {
    let fields = Map::new()
        .with("json", serde_json::to_string(content)?)
        .with("bytes", bytes);
    Ok(Message::new(fields).with_header(Protocol::KEY, Protocol::OURS.number()))
}

/// `peer` and `us` name the two ends, for the error if they are of different releases.
pub(crate) async fn decode<T: DeserializeOwned>(
    message: Message,
    peer: &str,
    us: &str,
) -> Result<(T, Bytes)> {
    Protocol::of(&message.headers).check(peer, us)?;
    let fields = message.body.value().await?.into_map().unwrap_or_default();
    let content = serde_json::from_str(fields.str("json").unwrap_or_default());
    let content = content.with_context(|| format!("{peer} has sent what {us} cannot read"))?;
    Ok((content, fields.bin("bytes").cloned().unwrap_or_default()))
}
