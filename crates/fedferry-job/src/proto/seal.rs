//! The submitter's signature of a whole app, and of all that one site is told to run it with.
//!
//! NVFlare signs each file's content alone, which cannot show that a file was dropped or renamed, or a setting changed.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fedferry_core::{Map, Value, msgpack};
use fedferry_net::{Certificate, Identity, Roots};
use serde::{Deserialize, Serialize};

use crate::spec::{JobSpec, SecureAggregation};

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
    /// What `job`, whose app has the hash `app`, tells one site.
    pub(super) fn of(job: &JobSpec, app: &str, site: &str) -> Self {
        let secure = job.secure_aggregation;
        Self {
            app: app.into(),
            name: job.name.clone(),
            config: job.config_for(site),
            site_keys: job.keys_only_for(site),
            is_range_unset: secure.is_some_and(SecureAggregation::is_range_unset),
            metric: job.evaluate.as_ref().and_then(|it| it.metric.clone()),
        }
    }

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

/// A job's seal for each of its sites.
#[derive(Clone, Serialize, Deserialize)]
pub struct Seals {
    /// From [`hash_of_app`].
    pub app: String,
    /// The signer's, in PEM form.
    certificate: String,
    /// By site, in Base64.
    signatures: BTreeMap<String, String>,
}

impl Seals {
    /// It blocks.
    pub fn new(job: &JobSpec, app: String, signer: &Identity) -> Result<Self> {
        let mut signatures = BTreeMap::new();
        for site in &job.sites {
            let signature = signer.sign(&Sealed::of(job, &app, site).to_sign(site)?)?;
            signatures.insert(site.clone(), BASE64_STANDARD.encode(signature));
        }
        Ok(Self {
            app,
            certificate: str::from_utf8(signer.certificate_pem())?.into(),
            signatures,
        })
    }

    /// Whom they name as their signer. Each site checks its own seal.
    pub fn signer(&self, roots: &Roots) -> Result<Certificate> {
        Ok(roots.verify(self.certificate.as_bytes())?)
    }

    pub(super) fn of_site(&self, site: &str) -> Seal {
        Seal {
            certificate: self.certificate.clone(),
            signature: self.signatures.get(site).cloned().unwrap_or_default(),
        }
    }
}

pub struct Seal {
    /// In PEM form.
    certificate: String,
    /// In Base64.
    signature: String,
}

impl Seal {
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
