//! The submitter's signature of a whole app, and of all that one site is told to run it with.
//!
//! NVFlare signs each file's content alone, which cannot show that a file was dropped or renamed, or a setting changed.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fedferry_core::{Map, Value, msgpack};
use fedferry_net::{Certificate, Identity, Roots};

/// It stands before what is signed, so that no other signature by the same key can pass for a seal.
const LABEL: &[u8] = b"\0fedferry job 1\n";

/// What a seal covers beside the site's name.
#[derive(Clone)]
pub struct Sealed {
    /// From [`hash_of_app`].
    pub app: String,
    pub name: String,
    pub config: Map,
    /// Those in `config` that the job sets for this site alone.
    pub site_keys: Vec<String>,
    /// Whether it has secure aggregation with no `range`.
    pub is_range_unset: bool,
    /// The score that decides the best model.
    pub metric: Option<String>,
}

pub fn hash_of_app(zip: &[u8]) -> String {
    blake3::hash(zip).to_string()
}

impl Sealed {
    fn to_sign(&self, site: &str) -> Result<Vec<u8>> {
        let content = Map::new()
            .with("site", site)
            .with("app", &self.app)
            .with("name", &self.name)
            .with("config", self.config.clone())
            .with("site_keys", Value::from_iter(&self.site_keys))
            .with("is_range_unset", self.is_range_unset)
            .with("metric", self.metric.as_deref());
        Ok([LABEL, &msgpack::encode(&content.into())?].concat())
    }
}

pub struct Seal {
    /// In PEM form.
    certificate: String,
    /// In Base64.
    signature: String,
}

impl Seal {
    pub(super) fn new(sealed: &Sealed, site: &str, signer: &Identity) -> Result<Self> {
        Ok(Self {
            certificate: str::from_utf8(signer.certificate_pem())?.into(),
            signature: BASE64_STANDARD.encode(signer.sign(&sealed.to_sign(site)?)?),
        })
    }

    /// Returns who has signed `sealed` for this site.
    pub fn verify(&self, sealed: &Sealed, site: &str, roots: &Roots) -> Result<Certificate> {
        let signer = roots.verify(self.certificate.as_bytes());
        let signer = signer.context("the job does not pass signature verification")?;
        let signature = BASE64_STANDARD.decode(&self.signature).unwrap_or_default();
        ensure!(
            signer.has_signed(&sealed.to_sign(site)?, &signature),
            "the job's app and settings are not what {} has signed for this site",
            signer.name
        );
        Ok(signer)
    }

    pub(super) fn encode(self) -> Map {
        Map::new()
            .with("certificate", self.certificate)
            .with("signature", self.signature)
    }

    pub(super) fn decode(seal: &Map) -> Self {
        let text = |key| seal.str(key).unwrap_or_default().to_owned();
        Self {
            certificate: text("certificate"),
            signature: text("signature"),
        }
    }
}
