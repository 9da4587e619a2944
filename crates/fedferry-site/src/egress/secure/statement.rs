//! What each site signs, and the checks of a roster.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::kit::{Fingerprint, Kind, Kit};
use fedferry_job::proto::membership::check_not_revoked;
use fedferry_job::proto::secure::Announcement;
use fedferry_job::support::names::SERVER;
use fedferry_net::{Certificate, Identity, Revocations};
use fedferry_tensor::masks::{Member, Roster};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// It stands before a statement in what is signed. Nothing else that a site signs starts with a zero byte, so no server
/// can have a statement signed as a challenge.
const LABEL: &[u8] = b"\0fedferry announcement 1\n";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobTerms {
    /// The job's id, which ends with its attempt.
    pub(crate) job: String,
    pub(crate) study: String,
    pub(crate) range: f64,
    /// The hash of `[tensors]` as JSON.
    pub(crate) tensors: String,
    /// That of its analysis, if it is one.
    pub(crate) analysis: Option<String>,
    /// The hash of the app's files.
    pub(crate) app: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RoundTerms {
    /// For a workflow, the number of its step.
    pub(crate) round: u64,
    /// The task's id, which is new when a round is repeated.
    pub(crate) task: String,
    /// A hash of what else the trainer is told: the task's name and meta, and the number of rounds.
    pub(crate) told: String,
    /// The hash of the task's model, together with any further ones.
    pub(crate) model: String,
    /// The hash of the starting model's frozen and local tensors, if the job has any.
    pub(crate) fixed: Option<String>,
    /// For each output in the sum: whether it is weighted.
    #[serde(rename = "set of outputs")]
    pub(crate) weighting: BTreeMap<String, bool>,
    /// For a workflow: a hash of the names, types and shapes of their tensors.
    #[serde(rename = "set of tensors in its outputs")]
    pub(crate) layout: Option<String>,
}

impl RoundTerms {
    /// A sum of no outputs tells nothing, and so binds nobody.
    pub(super) fn binds(&self) -> bool {
        !self.weighting.is_empty()
    }
}

/// What all sites of a roster must agree on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    #[serde(flatten)]
    pub(super) job: JobTerms,
    #[serde(flatten)]
    pub(super) round: RoundTerms,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Statement {
    pub(super) terms: Terms,
    pub(super) site: String,
    pub(super) weight: f64,
    pub(super) key: [u8; 32],
    /// Whether its update needs 64 bits for every float.
    pub(super) is_wide: bool,
}

/// A statement that has passed every check.
pub(super) struct Verified {
    pub(super) statement: Statement,
    pub(super) signer: Fingerprint,
}

impl Terms {
    fn first_difference(&self, other: &Self) -> Option<String> {
        let (ours, theirs) = (json!(self), json!(other));
        let mut keys = ours.as_object()?.keys();
        keys.find(|key| ours[key] != theirs[key]).cloned()
    }
}

impl Statement {
    pub(super) fn sign(&self, identity: &Identity) -> Result<Announcement> {
        let statement = serde_json::to_vec(self)?;
        // A file of certificates could hold anything beside them.
        let blocks = pem::parse_many(identity.certificate_pem())?;
        let chain: Vec<_> = blocks
            .into_iter()
            .filter(|block| block.tag() == "CERTIFICATE")
            .collect();
        Ok(Announcement {
            signature: identity.sign(&[LABEL, &statement].concat())?.into(),
            statement: statement.into(),
            certificate: pem::encode_many(&chain).into(),
        })
    }

    fn verify(
        announcement: &Announcement,
        terms: &Terms,
        kit: &Kit,
    ) -> Result<(Self, Certificate)> {
        let certificate = kit.roots.verify(&announcement.certificate)?;
        let name = &certificate.name;
        let is_of_site = Kind::of(&certificate) == Some(Kind::Site)
            && name != SERVER
            && !kit.is_of_server(&certificate);
        ensure!(is_of_site, "the certificate of {name:?} is not a site's");
        ensure!(
            certificate.has_signed(
                &[LABEL, &announcement.statement].concat(),
                &announcement.signature
            ),
            "the announcement of {name:?} does not have its signature"
        );
        let statement: Self = serde_json::from_slice(&announcement.statement)
            .with_context(|| format!("the announcement of {name:?} cannot be read"))?;
        ensure!(
            statement.site == *name,
            "{name:?} has announced as {:?}",
            statement.site
        );
        if statement.terms != *terms {
            bail!(
                "{name:?} has announced for another {}",
                terms.first_difference(&statement.terms).unwrap_or_default()
            );
        }
        Ok((statement, certificate))
    }
}

/// Checks that each announcement is from a different site in good standing, under the same terms.
pub(super) fn verify_all(
    roster: &[Announcement],
    terms: &Terms,
    kit: &Kit,
    peers: Option<&[Fingerprint]>,
    revoked: Option<&Revocations>,
) -> Result<Vec<Verified>> {
    let own = Fingerprint::of(kit.identity.certificate());
    let mut verified: Vec<Verified> = Vec::new();
    for announcement in roster {
        let (statement, certificate) = Statement::verify(announcement, terms, kit)?;
        check_not_revoked(revoked, &certificate).map_err(anyhow::Error::msg)?;
        let key = Fingerprint::of(&certificate);
        ensure!(
            verified.iter().all(|earlier| earlier.signer != key),
            "it has the key of {:?} twice",
            statement.site
        );
        ensure!(
            key == own || peers.is_none_or(|peers| peers.contains(&key)),
            "the key of {:?} is not among the peers in the site's policy; its fingerprint is {key}",
            statement.site
        );
        verified.push(Verified {
            statement,
            signer: key,
        });
    }
    Ok(verified)
}

pub(super) fn roster_of(verified: &[Verified], terms: &Terms) -> Result<Roster> {
    let members = verified
        .iter()
        .map(|it| &it.statement)
        .map(|it| Member::new(&it.site, it.weight, it.key).wide_if(it.is_wide));
    Ok(Roster::new(members.collect(), &serde_json::to_vec(terms)?)?)
}
