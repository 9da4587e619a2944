//! The SHA-256 hashes by which people compare keys and roots.

use std::fmt;
use std::str::FromStr;

use fedferry_net::Certificate;
use serde::Deserialize;

use super::keys;

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Fingerprint(String);

impl Fingerprint {
    /// Of its holder's public key, as `fedferry kit request` shows it.
    pub fn of(certificate: &Certificate) -> Self {
        Self(keys::fingerprint(certificate.public_key()))
    }

    /// Of a whole certificate in DER form, as `fedferry kit sign` shows it.
    pub(super) fn of_root(der: &[u8]) -> Self {
        Self(keys::fingerprint(der))
    }
}

impl FromStr for Fingerprint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().replace([':', ' '], "").to_lowercase();
        if digits.len() == 64 && digits.chars().all(|digit| digit.is_ascii_hexdigit()) {
            return Ok(Self(digits));
        }
        Err(format!(
            "{text:?} is no fingerprint; give all 64 digits, as `fedferry kit request` shows them for a site and `fedferry kit sign` for the root"
        ))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
