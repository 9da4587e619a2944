//! The limits that `--limit` sets. A server or a site is given its own, and hands them down.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_net::Settings;
use fedferry_tensor::net::ReceiverSettings;

const MIB: u64 = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    idle: u64,
    frame: u64,
    header: u64,
    nesting: u64,
    tensors: u64,
    streams: u64,
    connections: u64,
    peer_connections: u64,
    unclaimed: u64,
    pub app: u64,
    pub metric_rate: u64,
    pub tags: u64,
    pub log: u64,
    pub audit: u64,
    pub jobs: u64,
    pub disk: u64,
    pub running: u64,
    pub workflow_memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            idle: 60,
            frame: 256 * MIB,
            header: 100_000_000,
            nesting: 128,
            tensors: 1_000_000,
            streams: 256,
            connections: 4096,
            peer_connections: 64,
            unclaimed: 4 << 40,
            app: 1024 * MIB,
            metric_rate: 1_000_000,
            tags: 10_000,
            log: 30 * MIB,
            audit: 64 * MIB,
            jobs: 1000,
            disk: 1 << 40,
            running: 64,
            workflow_memory: 8 << 30,
        }
    }
}

/// One of them, as the command line knows it.
#[derive(Debug)]
struct Limit {
    name: &'static str,
    /// The endings that its value may have. Each stands for 1,024 times the one before.
    units: &'static [&'static str],
    allowed: RangeInclusive<u64>,
    field: fn(&mut Limits) -> &mut u64,
}

const COUNT: &[&str] = &[""];
const SIZE: &[&str] = &["", "KiB", "MiB", "GiB", "TiB"];

#[rustfmt::skip]
static ALL: [Limit; 18] = [
    Limit { name: "idle", units: COUNT, allowed: 1..=24 * 3600, field: |it| &mut it.idle },
    Limit { name: "frame", units: SIZE, allowed: 2 * MIB..=u32::MAX as u64, field: |it| &mut it.frame },
    Limit { name: "header", units: SIZE, allowed: 8..=100_000_000, field: |it| &mut it.header },
    // Values are walked by recursion, so the stack bounds this.
    Limit { name: "nesting", units: COUNT, allowed: 16..=512, field: |it| &mut it.nesting },
    Limit { name: "tensors", units: COUNT, allowed: 1..=1_000_000, field: |it| &mut it.tensors },
    Limit { name: "streams", units: COUNT, allowed: 8..=65_536, field: |it| &mut it.streams },
    Limit { name: "connections", units: COUNT, allowed: 1..=1_000_000, field: |it| &mut it.connections },
    Limit { name: "peer-connections", units: COUNT, allowed: 1..=65_536, field: |it| &mut it.peer_connections },
    Limit { name: "unclaimed", units: SIZE, allowed: 1..=1 << 60, field: |it| &mut it.unclaimed },
    Limit { name: "app", units: SIZE, allowed: 1..=1 << 60, field: |it| &mut it.app },
    Limit { name: "metric-rate", units: COUNT, allowed: 1..=1 << 40, field: |it| &mut it.metric_rate },
    Limit { name: "tags", units: COUNT, allowed: 1..=10_000_000, field: |it| &mut it.tags },
    Limit { name: "log", units: SIZE, allowed: 3072..=1 << 60, field: |it| &mut it.log },
    Limit { name: "audit", units: SIZE, allowed: 1024..=1 << 60, field: |it| &mut it.audit },
    Limit { name: "jobs", units: COUNT, allowed: 1..=1_000_000, field: |it| &mut it.jobs },
    Limit { name: "disk", units: SIZE, allowed: 1..=1 << 60, field: |it| &mut it.disk },
    Limit { name: "running", units: COUNT, allowed: 1..=1_000_000, field: |it| &mut it.running },
    Limit { name: "workflow-memory", units: SIZE, allowed: 64 * MIB..=1 << 50, field: |it| &mut it.workflow_memory },
];

impl Limit {
    /// The number that `text` stands for, if this limit allows it.
    fn read(&self, text: &str) -> Option<u64> {
        read_number(text, self.units).filter(|number| self.allowed.contains(number))
    }
}

fn read_number(text: &str, units: &[&str]) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let mut units = units.iter();
    let power = units.position(|known| known.eq_ignore_ascii_case(unit.trim()))?;
    let number = digits.trim().parse::<u64>().ok()?;
    number.checked_mul(1 << (10 * power))
}

/// The bytes that a text such as `10MiB` stands for.
pub(crate) fn read_size(text: &str) -> Option<u64> {
    read_number(text, SIZE)
}

/// One `--limit`.
#[derive(Debug, Clone, Copy)]
pub struct Choice {
    limit: &'static Limit,
    value: u64,
}

/// Reads `NAME=VALUE`.
pub fn parse(text: &str) -> Result<Choice> {
    let (name, value) = text
        .split_once('=')
        .context("write NAME=VALUE, such as frame=512MiB")?;
    let names = || ALL.each_ref().map(|limit| limit.name).join(", ");
    let limit = ALL.iter().find(|limit| limit.name == name.trim());
    let limit = limit.with_context(|| format!("the limits are {}", names()))?;
    let value = limit.read(value).with_context(|| {
        let (least, most) = limit.allowed.clone().into_inner();
        format!("{} must be a whole number from {least} to {most}; sizes may end in KiB, MiB, GiB or TiB", limit.name)
    })?;
    Ok(Choice { limit, value })
}

impl Limits {
    pub fn with(chosen: &[Choice]) -> Self {
        let mut limits = Self::default();
        for choice in chosen {
            *(choice.limit.field)(&mut limits) = choice.value;
        }
        limits
    }

    /// The flags that give another process the same limits.
    pub fn flags(mut self) -> Vec<String> {
        let flag = |limit: &Limit| {
            let value = *(limit.field)(&mut self);
            let is_usual = value == *(limit.field)(&mut Self::default());
            (!is_usual).then(|| format!("--limit={}={value}", limit.name))
        };
        ALL.iter().filter_map(flag).collect()
    }

    /// How long a link, a transfer or a request may show no sign of life.
    pub fn idle(&self) -> Duration {
        Duration::from_secs(self.idle)
    }

    /// How long a site and its coordinator may have no link before each gives the other up.
    pub fn absence(&self) -> Duration {
        10 * self.idle()
    }

    pub fn of_cell(&self) -> Settings {
        let mut settings = Settings::default();
        settings.idle = self.idle();
        settings.max_frame = self.frame as usize;
        settings.body.max_depth = self.nesting as usize;
        settings.max_streams = self.streams as usize;
        settings.max_connections = self.connections as usize;
        settings.max_peer_connections = self.peer_connections as usize;
        settings
    }

    /// For models that wait in `folder`. Only a site takes NVFlare's tensor streams.
    pub fn of_receiver(&self, folder: &Path, nvflare: bool) -> ReceiverSettings {
        let mut settings = ReceiverSettings::on_disk(folder);
        settings.timeout = self.idle();
        settings.nvflare = nvflare;
        settings.max_bytes = self.unclaimed;
        settings.max_header = self.header;
        settings.max_tensors = self.tensors as usize;
        settings.keep_for = settings.keep_for.max(self.absence());
        settings
    }
}
