//! The limits that `--limit` sets. They hold for the whole process.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use fedferry_net::Settings;
use fedferry_tensor::net::ReceiverSettings;

const MIB: u64 = 1 << 20;

static CHOSEN: OnceLock<Vec<Choice>> = OnceLock::new();

/// A name, and its default, least and greatest value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Limit(&'static str, u64, u64, u64);

const IDLE: Limit = Limit("idle", 60, 1, 24 * 3600);
const FRAME: Limit = Limit("frame", 256 * MIB, 2 * MIB, u32::MAX as u64);
const HEADER: Limit = Limit("header", 100_000_000, 8, 100_000_000);
/// Values are walked by recursion, so the stack bounds this.
const NESTING: Limit = Limit("nesting", 128, 16, 512);
const TENSORS: Limit = Limit("tensors", 1_000_000, 1, 1_000_000);
const STREAMS: Limit = Limit("streams", 256, 8, 65_536);
const CONNECTIONS: Limit = Limit("connections", 4096, 1, 1_000_000);
const PEER_CONNECTIONS: Limit = Limit("peer-connections", 64, 1, 65_536);
const UNCLAIMED: Limit = Limit("unclaimed", 4 << 40, 1, 1 << 60);
pub(crate) const APP: Limit = Limit("app", 1024 * MIB, 1, 1 << 60);
pub(crate) const METRIC_RATE: Limit = Limit("metric-rate", 1_000_000, 1, 1 << 40);
pub(crate) const TAGS: Limit = Limit("tags", 10_000, 1, 10_000_000);
const ALL: [Limit; 12] =
    [IDLE, FRAME, HEADER, NESTING, TENSORS, STREAMS, CONNECTIONS, PEER_CONNECTIONS, UNCLAIMED, APP, METRIC_RATE, TAGS];

pub(crate) type Choice = (Limit, u64);

impl Limit {
    pub(crate) fn get(self) -> u64 {
        let chosen = CHOSEN.get().into_iter().flatten().rfind(|(limit, _)| *limit == self);
        chosen.map_or(self.1, |(_, value)| *value)
    }
}

/// Reads `NAME=VALUE`.
pub(crate) fn parse(text: &str) -> Result<Choice, String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as frame=512MiB")?;
    let limit = ALL.into_iter().find(|limit| limit.0 == name.trim());
    let limit @ Limit(name, _, least, most) =
        limit.ok_or(format!("the limits are {}", ALL.map(|it| it.0).join(", ")))?;
    let (digits, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    let is_size = [FRAME, HEADER, UNCLAIMED, APP].contains(&limit);
    let power = ["", "KiB", "MiB", "GiB", "TiB"][..if is_size { 5 } else { 1 }]
        .iter()
        .position(|known| known.eq_ignore_ascii_case(unit));
    let number = digits.trim().parse::<u64>().ok().zip(power).and_then(|(n, power)| n.checked_mul(1 << (10 * power)));
    let number = number.filter(|number| (least..=most).contains(number));
    Ok((
        limit,
        number.ok_or(format!(
            "{name} must be a whole number from {least} to {most}; sizes may end in KiB, MiB, GiB or TiB"
        ))?,
    ))
}

pub(crate) fn set(chosen: Vec<Choice>) {
    CHOSEN.get_or_init(|| chosen);
}

/// The flags that give another process the same limits.
pub(crate) fn flags() -> impl Iterator<Item = String> {
    CHOSEN.get().into_iter().flatten().map(|(limit, value)| format!("--limit={}={value}", limit.0))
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
    (settings.idle, settings.max_frame, settings.body.max_depth) =
        (idle(), FRAME.get() as usize, NESTING.get() as usize);
    (settings.max_streams, settings.max_connections) = (STREAMS.get() as usize, CONNECTIONS.get() as usize);
    settings.max_peer_connections = PEER_CONNECTIONS.get() as usize;
    settings
}

/// For models that wait in `folder`. Only a site takes NVFlare's tensor streams.
pub(crate) fn of_receiver(folder: &Path, nvflare: bool) -> ReceiverSettings {
    let mut settings = ReceiverSettings::on_disk(folder);
    (settings.timeout, settings.nvflare, settings.max_bytes) = (idle(), nvflare, UNCLAIMED.get());
    (settings.max_header, settings.max_tensors) = (HEADER.get(), TENSORS.get() as usize);
    settings.keep_for = settings.keep_for.max(absence());
    settings
}
