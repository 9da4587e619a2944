//! The file with which an authority answers a request. It is in PEM form, so that it survives an e-mail.

use anyhow::{Context, Result, bail, ensure};
use fedferry_net::{Identity, Roots, Url};
use serde::{Deserialize, Serialize};

use super::keys::{CERTIFICATE, block, blocks};
use crate::support::files;

const FORMAT_VERSION: u32 = 1;
const SETTINGS: &str = "FEDFERRY SETTINGS";
const SIGNATURE: &str = "FEDFERRY SIGNATURE";

/// Its certificates are in DER form.
pub(super) struct SignedCertificates {
    /// One for each key of the request.
    pub(super) certificates: Vec<Vec<u8>>,
    pub(super) root: Vec<u8>,
    pub(super) server: Url,
}

/// The root signs these too. Otherwise whoever carries the file could make another site the server.
#[derive(Serialize, Deserialize)]
struct ServerAddress {
    format_version: u32,
    server: String,
}

impl SignedCertificates {
    pub(super) fn encode(&self, root: &Identity) -> Result<String> {
        let settings = serde_json::to_vec(&ServerAddress {
            format_version: FORMAT_VERSION,
            server: self.server.to_string(),
        })?;
        let certificates = self.certificates.iter().chain([&self.root]);
        let mut text: String = certificates.map(|der| block(CERTIFICATE, der)).collect();
        text += &block(SETTINGS, &settings);
        text += &block(SIGNATURE, &root.sign(&settings)?);
        Ok(text)
    }

    /// Checks that its parts belong together. Only the root's fingerprint can show that it is the right root.
    pub(super) fn decode(text: &str) -> Result<Self> {
        let mut certificates = blocks(text, CERTIFICATE)?;
        let (Some(root), [settings], [signature]) = (
            certificates.pop(),
            &blocks(text, SETTINGS)?[..],
            &blocks(text, SIGNATURE)?[..],
        ) else {
            bail!("it is not one whole file from `fedferry kit sign`");
        };
        let roots = Roots::from_pem(block(CERTIFICATE, &root).as_bytes())?;
        ensure!(
            roots.have_signed(settings, signature),
            "it has been changed since it was signed; copy it again"
        );
        let settings: ServerAddress = serde_json::from_slice(settings).context("it is damaged")?;
        files::check_version(settings.format_version.into(), FORMAT_VERSION)?;
        Ok(Self {
            certificates,
            root,
            server: settings.server.parse()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_of_format_1_is_read_within_a_mail_and_only_as_it_was_signed() {
        let text = include_str!("../../../fedferry-node/tests/golden/answer-v1.pem");
        let mail = format!("Here it is:\n\n{text}\nRegards").replace('\n', "\r\n");
        assert_eq!(
            SignedCertificates::decode(&mail).unwrap().server.host,
            "fl.example.org"
        );
        let settings = &blocks(text, SETTINGS).unwrap()[0];
        let other = br#"{"format_version":1,"server":"tcp://site-2:8002"}"#;
        let changed = text.replace(&block(SETTINGS, settings), &block(SETTINGS, other));
        assert!(
            SignedCertificates::decode(&changed)
                .err()
                .unwrap()
                .to_string()
                .contains("changed")
        );
    }
}
