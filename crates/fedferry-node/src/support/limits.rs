//! The limits that `--limit` sets. They hold for the whole process.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_net::Settings;
use fedferry_tensor::net::ReceiverSettings;

const MIB: u64 = 1 << 20;

static CHOSEN: OnceLock<Vec<Choice>> = OnceLock::new();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Limit {
    name: &'static str,
    default: u64,
    least: u64,
    most: u64,
}

const IDLE: Limit = Limit::new("idle", 60, 1..=24 * 3600);
const FRAME: Limit = Limit::new("frame", 256 * MIB, 2 * MIB..=u32::MAX as u64);
const HEADER: Limit = Limit::new("header", 100_000_000, 8..=100_000_000);
/// Values are walked by recursion, so the stack bounds this.
const NESTING: Limit = Limit::new("nesting", 128, 16..=512);
const TENSORS: Limit = Limit::new("tensors", 1_000_000, 1..=1_000_000);
const STREAMS: Limit = Limit::new("streams", 256, 8..=65_536);
const CONNECTIONS: Limit = Limit::new("connections", 4096, 1..=1_000_000);
const PEER_CONNECTIONS: Limit = Limit::new("peer-connections", 64, 1..=65_536);
const UNCLAIMED: Limit = Limit::new("unclaimed", 4 << 40, 1..=1 << 60);
pub(crate) const APP: Limit = Limit::new("app", 1024 * MIB, 1..=1 << 60);
pub(crate) const METRIC_RATE: Limit = Limit::new("metric-rate", 1_000_000, 1..=1 << 40);
pub(crate) const TAGS: Limit = Limit::new("tags", 10_000, 1..=10_000_000);
pub(crate) const LOG: Limit = Limit::new("log", 30 * MIB, 3072..=1 << 60);
pub(crate) const AUDIT: Limit = Limit::new("audit", 64 * MIB, 1024..=1 << 60);
const ALL: [Limit; 14] = [
    IDLE,
    FRAME,
    HEADER,
    NESTING,
    TENSORS,
    STREAMS,
    CONNECTIONS,
    PEER_CONNECTIONS,
    UNCLAIMED,
    APP,
    METRIC_RATE,
    TAGS,
    LOG,
    AUDIT,
];

/// One `--limit`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Choice {
    limit: Limit,
    value: u64,
}

impl Limit {
    const fn new(name: &'static str, default: u64, allowed: RangeInclusive<u64>) -> Self {
        Self {
            name,
            default,
            least: *allowed.start(),
            most: *allowed.end(),
        }
    }

    pub(crate) fn get(self) -> u64 {
        let chosen = choices().rfind(|choice| choice.limit == self);
        chosen.map_or(self.default, |choice| choice.value)
    }

    /// The number that `text` stands for, if this limit allows it.
    fn read(self, text: &str) -> Option<u64> {
        let is_size = [FRAME, HEADER, UNCLAIMED, APP, LOG, AUDIT].contains(&self);
        let units: &[&str] = if is_size {
            &["", "KiB", "MiB", "GiB", "TiB"]
        } else {
            &[""]
        };
        let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let power = units
            .iter()
            .position(|known| known.eq_ignore_ascii_case(unit))?;
        let number = digits
            .trim()
            .parse::<u64>()
            .ok()?
            .checked_mul(1 << (10 * power))?;
        (self.least..=self.most).contains(&number).then_some(number)
    }
}

fn choices() -> impl DoubleEndedIterator<Item = &'static Choice> {
    CHOSEN.get().into_iter().flatten()
}

/// Reads `NAME=VALUE`.
pub(crate) fn parse(text: &str) -> Result<Choice> {
    let (name, value) = text
        .split_once('=')
        .context("write NAME=VALUE, such as frame=512MiB")?;
    let limit = ALL.into_iter().find(|limit| limit.name == name.trim());
    let limit = limit
        .with_context(|| format!("the limits are {}", ALL.map(|limit| limit.name).join(", ")))?;
    let Limit {
        name, least, most, ..
    } = limit;
    let value = limit.read(value).with_context(|| {
        format!("{name} must be a whole number from {least} to {most}; sizes may end in KiB, MiB, GiB or TiB")
    })?;
    Ok(Choice { limit, value })
}

pub(crate) fn set(chosen: Vec<Choice>) {
    CHOSEN.get_or_init(|| chosen);
}

/// The flags that give another process the same limits.
pub(crate) fn flags() -> impl Iterator<Item = String> {
    choices().map(|choice| format!("--limit={}={}", choice.limit.name, choice.value))
}

/// How long a link, a transfer or a request may show no sign of life.
pub(crate) fn idle() -> Duration {
    Duration::from_secs(IDLE.get())
}

/// How long a site and its coordinator may have no link before each gives the other up.
pub(crate) fn absence() -> Duration {
    10 * idle()
}

pub(crate) fn of_cell() -> Settings {
    let mut settings = Settings::default();
    settings.idle = idle();
    settings.max_frame = FRAME.get() as usize;
    settings.body.max_depth = NESTING.get() as usize;
    settings.max_streams = STREAMS.get() as usize;
    settings.max_connections = CONNECTIONS.get() as usize;
    settings.max_peer_connections = PEER_CONNECTIONS.get() as usize;
    settings
}

/// For models that wait in `folder`. Only a site takes NVFlare's tensor streams.
pub(crate) fn of_receiver(folder: &Path, nvflare: bool) -> ReceiverSettings {
    let mut settings = ReceiverSettings::on_disk(folder);
    settings.timeout = idle();
    settings.nvflare = nvflare;
    settings.max_bytes = UNCLAIMED.get();
    settings.max_header = HEADER.get();
    settings.max_tensors = TENSORS.get() as usize;
    settings.keep_for = settings.keep_for.max(absence());
    settings
}
