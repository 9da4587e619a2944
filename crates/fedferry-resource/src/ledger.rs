//! Who has what, and until when. The manager keeps this behind one lock.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use crate::lease::Mint;
use crate::{Lease, LeaseError, Misfit, Pool, Report, Requirement, Settings, Share, Token};

/// A check for nothing always fits, so the count of leases needs a bound of its own.
const MAX_LEASES: usize = 1_000_000;

pub(crate) type Entries = HashMap<Token, Entry>;

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) job: Arc<str>,
    pub(crate) wanted: Requirement,
    pub(crate) shares: Arc<[Share]>,
    /// `None` once allocated.
    pub(crate) deadline: Option<Instant>,
}

/// Keeps changes safe from a crash.
pub(crate) trait Recorder: Send {
    /// Records that the lease `token` is now as `entries` has it, or has ended if it is not there.
    fn record(&mut self, token: &Token, entries: &Entries) -> Result<(), String>;
}

pub(crate) struct Ledger {
    pool: Box<dyn Pool>,
    pub(crate) settings: Settings,
    pub(crate) recorder: Option<Box<dyn Recorder>>,
    pub(crate) entries: Entries,
    holds_by_job: HashMap<Arc<str>, Token>,
    deadlines: BTreeSet<(Instant, Token)>,
    now: Instant,
    mint: Mint,
}

impl Ledger {
    pub(crate) fn new(pool: Box<dyn Pool>, settings: Settings) -> Self {
        let (recorder, entries, holds_by_job, deadlines, mint) = Default::default();
        Self {
            pool,
            now: (settings.clock)(),
            settings,
            recorder,
            entries,
            holds_by_job,
            deadlines,
            mint,
        }
    }

    /// Reads the clock, and ends the holds whose time is up.
    pub(crate) fn catch_up(&mut self) {
        self.now = (self.settings.clock)();
        while let Some((_, token)) = self
            .deadlines
            .first()
            .filter(|(deadline, _)| *deadline <= self.now)
            .cloned()
        {
            self.end(&token);
        }
    }

    pub(crate) fn new_deadline(&self) -> Instant {
        self.now + self.settings.hold
    }

    pub(crate) fn hold_of(&self, job: &str) -> Option<Token> {
        self.holds_by_job.get(job).cloned()
    }

    pub(crate) fn entry(&self, token: &Token) -> Result<&Entry, LeaseError> {
        self.entries.get(token).ok_or(LeaseError::Unknown)
    }

    pub(crate) fn fits(&self, wanted: &Requirement) -> Result<(), Misfit> {
        self.pool.fits(wanted).map(drop)
    }

    pub(crate) fn hold(&mut self, job: &str, wanted: &Requirement) -> Result<Token, Misfit> {
        if self.entries.len() >= MAX_LEASES {
            return Err(Misfit::Busy);
        }
        let (shares, token) = (
            self.pool.fits(wanted)?.into(),
            self.mint.token().map_err(Misfit::Unrecorded)?,
        );
        let entry = Entry {
            job: job.into(),
            wanted: wanted.clone(),
            shares,
            deadline: Some(self.new_deadline()),
        };
        self.enter(token.clone(), entry);
        self.record(&token)
            .inspect_err(|_| self.end(&token))
            .map_err(Misfit::Unrecorded)?;
        Ok(token)
    }

    pub(crate) fn enter(&mut self, token: Token, entry: Entry) {
        self.pool.reserve(&entry.shares);
        if let Some(deadline) = entry.deadline {
            self.holds_by_job.insert(entry.job.clone(), token.clone());
            self.deadlines.insert((deadline, token.clone()));
        }
        self.entries.insert(token, entry);
    }

    pub(crate) fn allocate(
        &mut self,
        token: &Token,
        job: &str,
        wanted: &Requirement,
    ) -> Result<Entry, LeaseError> {
        let entry = self.entries.get_mut(token).ok_or(LeaseError::Unknown)?;
        if *entry.job != *job {
            return Err(LeaseError::OtherJob(entry.job.to_string()));
        }
        if entry.wanted != *wanted {
            return Err(LeaseError::OtherAmounts(entry.wanted.clone()));
        }
        let (held, deadline) = (
            entry.clone(),
            entry.deadline.take().ok_or(LeaseError::Allocated)?,
        );
        if let Err(cause) = self.record(token) {
            self.entries.insert(token.clone(), held);
            return Err(LeaseError::Unrecorded(cause));
        }
        self.deadlines.remove(&(deadline, token.clone()));
        self.holds_by_job.remove(job);
        Ok(held)
    }

    pub(crate) fn end(&mut self, token: &Token) {
        let Some(entry) = self.entries.remove(token) else {
            return;
        };
        if let Some(deadline) = entry.deadline {
            self.deadlines.remove(&(deadline, token.clone()));
            self.holds_by_job.remove(&entry.job);
        }
        // A journal that has missed this is written afresh before it takes anything new.
        _ = self.record(token);
        self.pool.release(&entry.shares);
    }

    fn record(&mut self, token: &Token) -> Result<(), String> {
        self.recorder
            .as_mut()
            .map_or(Ok(()), |recorder| recorder.record(token, &self.entries))
    }

    pub(crate) fn report(&self) -> Report {
        let lease = |(token, entry): (&Token, &Entry)| Lease {
            token: token.clone(),
            job: entry.job.to_string(),
            shares: entry.shares.to_vec(),
            expires_in: entry.deadline.map(|deadline| deadline - self.now),
        };
        let mut leases: Vec<_> = self.entries.iter().map(lease).collect();
        leases.sort_by(|a, b| (&a.job, &a.token).cmp(&(&b.job, &b.token)));
        Report {
            free: self.pool.describe(),
            leases,
        }
    }
}
