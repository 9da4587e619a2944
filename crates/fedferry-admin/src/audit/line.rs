//! One line of the record. Its last field, `chain`, is the BLAKE3 hash of all the text before that field's comma.

use std::io;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value as Json;

pub(super) const FORMAT_VERSION: u64 = 1;
pub(super) const MAX_LINE: usize = 4 << 20;
/// The event of the first line in each file but the first.
pub(super) const ROTATED: &str = "rotated";
const LAST_FIELD: &str = r#","chain":""#;

/// What the next line must refer to. The default comes before the first line.
#[derive(Default, Clone)]
pub(super) struct Link {
    pub(super) number: u64,
    pub(super) hash: String,
    pub(super) is_rotation: bool,
}

pub(super) struct Line {
    pub(super) link: Link,
    pub(super) fields: Json,
    /// Whether its text has the hash that it states.
    pub(super) is_intact: bool,
}

#[derive(Serialize)]
struct Unsealed<'a, T> {
    format_version: u64,
    line: u64,
    time: String,
    #[serde(flatten)]
    entry: &'a T,
    previous: &'a str,
}

/// The line that follows `latest`, with its line break.
pub(super) fn encode(latest: &Link, entry: &impl Serialize) -> io::Result<(String, Link)> {
    let mut text = serde_json::to_string(&Unsealed {
        format_version: FORMAT_VERSION,
        line: latest.number.saturating_add(1),
        time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        entry,
        previous: &latest.hash,
    })?;
    text.pop(); // the closing brace
    let hash = blake3::hash(text.as_bytes());
    text += &format!("{LAST_FIELD}{hash}\"}}\n");
    match decode(text.as_bytes()) {
        Some(line) if text.len() <= MAX_LINE => Ok((text, line.link)),
        _ => Err(io::Error::other(
            "an entry is past the limit of 4 MiB, or has a key of the record's own",
        )),
    }
}

pub(super) fn decode(bytes: &[u8]) -> Option<Line> {
    let text = str::from_utf8(bytes).ok()?.trim_end();
    let fields: Json = serde_json::from_str(text).ok()?;
    let (sealed, rest) = text.rsplit_once(LAST_FIELD)?;
    Some(Line {
        link: Link {
            number: fields["line"].as_u64()?,
            hash: fields["chain"].as_str()?.into(),
            is_rotation: fields["event"] == ROTATED,
        },
        is_intact: rest == format!("{}\"}}", blake3::hash(sealed.as_bytes())),
        fields,
    })
}
