//! A site's part in secure aggregation: it announces its update, checks the roster, and masks the update with it.

mod bonds;
mod statement;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use fedferry_tensor::Model;
use fedferry_tensor::masks::{MaskKey, Update};
use parking_lot::Mutex;

pub(crate) use bonds::{Bond, Bonds};
pub(super) use statement::{JobTerms, RoundTerms};

use crate::kit::{Fingerprint, Kit, KnownRevocations};
use crate::proto::secure::Announcement;
use statement::{Statement, Terms};

/// That of one job. All of its methods block.
pub(super) struct Masker {
    kit: Arc<Kit>,
    peers: Option<Vec<Fingerprint>>,
    pub(super) job: JobTerms,
    /// The hashes that the job's app goes by: its own, and then any that it had before it lost files.
    pub(super) apps: Vec<String>,
    bonds: Bonds,
    announced: Mutex<Option<Announced>>,
}

/// A task whose result is to be masked.
#[derive(Clone)]
pub(super) struct Round {
    pub(super) terms: RoundTerms,
    pub(super) start: Model,
    /// One for each of [`Masker::apps`]. They are the same when the round is repeated, and otherwise not.
    pub(super) update_ids: Vec<String>,
}

/// An update that waits for its roster. Its key is nowhere but here.
struct Announced {
    terms: Terms,
    announcement: Announcement,
    update: Update,
    key: MaskKey,
}

impl Masker {
    pub(super) fn new(kit: Arc<Kit>, peers: Option<Vec<Fingerprint>>, job: JobTerms) -> Self {
        Self {
            bonds: Bonds::of_kit(&kit.folder),
            kit,
            peers,
            apps: vec![job.app.clone()],
            job,
            announced: Mutex::default(),
        }
    }

    /// Holds the site to the sums that it has added to with the study's earlier apps. The server's word is enough for
    /// that, since it only binds the site further.
    pub(super) fn take_over_earlier_apps(&mut self) -> Result<()> {
        self.apps.extend(self.bonds.apps_of(&self.job.study)?);
        Ok(())
    }

    /// Gives up an update whose round has gone on without it.
    pub(super) fn forget_announced(&self) {
        self.announced.lock().take();
    }

    /// Fails if the site has masked an update in this very round, and so must not make another for it.
    pub(super) fn check_is_first_update(&self, round: &Round) -> Result<()> {
        let bonds = self.bonds.find(&round.terms.model, &self.apps)?;
        match bonds
            .iter()
            .find(|bond| bond.has_masked_in(&self.job.study, round.terms.round))
        {
            Some(bond) => bail!(
                "the site has masked an update for this round before, and that is lost or had other settings. A second would show how the two differ; restore the settings, use another --out, or have the site's operator allow it with `fedferry forget KIT {}`",
                bond.id()
            ),
            None => Ok(()),
        }
    }

    /// Checks the update against the range. Also returns the sites that this one is bound to, if any.
    pub(super) fn announce(
        &self,
        round: Round,
        result: Model,
        is_difference: bool,
        weight: f64,
    ) -> Result<(Announcement, Vec<String>)> {
        ensure!(
            weight.is_finite() && weight >= 0.0,
            "its weight must be a number, 0 or more"
        );
        let check = if is_difference {
            Update::of_difference
        } else {
            Update::new
        };
        let seed = round.terms.round.to_le_bytes();
        let update = check(round.start, result, self.job.range)?.with_seed(&seed);
        let bonds = self.bonds.find(&round.terms.model, &self.apps)?;
        let key = MaskKey::generate()?;
        let terms = Terms {
            job: self.job.clone(),
            round: round.terms,
        };
        let statement = Statement {
            terms: terms.clone(),
            site: self.kit.name.clone(),
            weight,
            key: key.public(),
            is_wide: update.is_wide(),
        };
        let announcement = statement.sign(&self.kit.identity)?;
        *self.announced.lock() = Some(Announced {
            terms,
            announcement: announcement.clone(),
            update,
            key,
        });
        Ok((
            announcement,
            bonds.first().map(Bond::sites).unwrap_or_default(),
        ))
    }

    /// Returns the masked update and the roster's sites, once the bond to those is on disk. The key is used up even by a
    /// roster that is refused. `revoked` is the revocation list that has come with it.
    pub(super) fn mask(
        &self,
        roster: &[Announcement],
        revoked: Option<&str>,
    ) -> Result<(Model, Vec<String>)> {
        let announced = self
            .announced
            .lock()
            .take()
            .context("the site has announced no update")?;
        ensure!(
            roster.contains(&announced.announcement),
            "it lacks this site's own announcement"
        );
        let revoked = KnownRevocations::of_kit(&self.kit).learn(revoked)?;
        let verified = statement::verify_all(
            roster,
            &announced.terms,
            &self.kit,
            self.peers.as_deref(),
            revoked.as_ref(),
        )?;
        let masked = announced.update.mask(
            announced.key,
            &statement::roster_of(&verified, &announced.terms)?,
        )?;
        let bond = Bond::new(&announced.terms, &verified);
        let sites = bond.sites();
        self.bonds.enter(bond, &self.apps)?;
        Ok((masked, sites))
    }
}
