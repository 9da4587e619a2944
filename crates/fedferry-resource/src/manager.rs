use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{ConfigError, Lease, LeaseError, Misfit, Pool, Refusal, Report, Requirement, Share, Token};

/// A check for nothing always fits, so the count of leases needs a bound of its own.
const MAX_LEASES: usize = 1_000_000;
const MAX_HOLD: Duration = Duration::from_secs(365 * 24 * 3600);

/// How a [`Manager`] keeps time.
pub struct Settings {
    hold: Duration,
    clock: Box<dyn Fn() -> Instant + Send>,
}

/// Holds last 30 s, on the system's monotonic clock.
impl Default for Settings {
    fn default() -> Self {
        Self { hold: Duration::from_secs(30), clock: Box::new(Instant::now) }
    }
}

impl Settings {
    /// How long a hold lasts unless it is allocated.
    pub fn hold_for(self, hold: Duration) -> Result<Self, ConfigError> {
        if hold.is_zero() || hold > MAX_HOLD {
            return Err(ConfigError(format!("a hold must last more than 0 s and at most a year, not {hold:?}")));
        }
        Ok(Self { hold, ..self })
    }

    /// Reads the time from `clock`.
    pub fn clock(self, clock: impl Fn() -> Instant + Send + 'static) -> Self {
        Self { clock: Box::new(clock), ..self }
    }
}

/// Leases out one pool. Clones share it.
///
/// Expiry is a deadline that every call checks, so it needs no thread.
#[derive(Clone)]
pub struct Manager(Arc<Mutex<State>>);

struct State {
    pool: Box<dyn Pool>,
    settings: Settings,
    now: Instant,
    entries: HashMap<Token, Entry>,
    holds_by_job: HashMap<String, Token>,
    deadlines: BTreeSet<(Instant, Token)>,
}

struct Entry {
    job: String,
    wanted: Requirement,
    shares: Vec<Share>,
    /// `None` once allocated.
    deadline: Option<Instant>,
}

impl Manager {
    /// A manager with the default settings.
    pub fn new(pool: impl Pool + 'static) -> Self {
        Self::with_settings(pool, Settings::default())
    }

    /// A manager with other settings.
    pub fn with_settings(pool: impl Pool + 'static, settings: Settings) -> Self {
        Self(Arc::new(Mutex::new(State {
            pool: Box::new(pool),
            now: (settings.clock)(),
            settings,
            entries: HashMap::new(),
            holds_by_job: HashMap::new(),
            deadlines: BTreeSet::new(),
        })))
    }

    /// Holds `wanted` for `job`. A job has one hold at a time: a repeat gets the same token, and a check for other
    /// amounts gives up the earlier hold.
    pub fn check(&self, job: &str, wanted: &Requirement) -> Result<Token, Refusal> {
        let mut state = self.state();
        if let Some(token) = state.holds_by_job.get(job).cloned() {
            if state.entries.get(&token).is_some_and(|entry| entry.wanted == *wanted) {
                return Ok(token);
            }
            state.end(&token);
        }
        let fit = if state.entries.len() < MAX_LEASES { state.pool.fits(wanted) } else { Err(Misfit::Busy) };
        let shares = fit.map_err(|cause| Refusal { cause, asked: wanted.clone(), report: state.report() })?;
        state.pool.reserve(&shares);
        let (token, deadline) = (Token::random(), state.now + state.settings.hold);
        state.holds_by_job.insert(job.into(), token.clone());
        state.deadlines.insert((deadline, token.clone()));
        let entry = Entry { job: job.into(), wanted: wanted.clone(), shares, deadline: Some(deadline) };
        state.entries.insert(token.clone(), entry);
        Ok(token)
    }

    /// Gives up a hold.
    pub fn cancel(&self, token: &Token) -> Result<(), LeaseError> {
        let mut state = self.state();
        state.entry(token)?.deadline.ok_or(LeaseError::Allocated)?;
        state.end(token);
        Ok(())
    }

    /// Turns a hold into an allocation, which does not expire. The job and amounts must be those of the check.
    pub fn allocate(&self, token: &Token, job: &str, wanted: &Requirement) -> Result<Allocation, LeaseError> {
        let mut state = self.state();
        let entry = state.entry(token)?;
        if entry.job != job {
            return Err(LeaseError::OtherJob(entry.job.clone()));
        }
        if entry.wanted != *wanted {
            return Err(LeaseError::OtherAmounts(entry.wanted.clone()));
        }
        let (deadline, shares) = (entry.deadline.take().ok_or(LeaseError::Allocated)?, entry.shares.clone());
        state.deadlines.remove(&(deadline, token.clone()));
        state.holds_by_job.remove(job);
        Ok(Allocation { manager: self.clone(), token: token.clone(), shares })
    }

    /// Ends an allocation ahead of its guard.
    pub fn free(&self, token: &Token) -> Result<(), LeaseError> {
        let mut state = self.state();
        if state.entry(token)?.deadline.is_some() {
            return Err(LeaseError::NotAllocated);
        }
        state.end(token);
        Ok(())
    }

    /// What is free, and who has the rest.
    pub fn report(&self) -> Report {
        self.state().report()
    }

    /// Locks the state and brings it up to the present.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.now = (state.settings.clock)();
        while let Some((_, token)) = state.deadlines.first().filter(|(deadline, _)| *deadline <= state.now).cloned() {
            state.end(&token);
        }
        state
    }
}

impl State {
    fn entry(&mut self, token: &Token) -> Result<&mut Entry, LeaseError> {
        self.entries.get_mut(token).ok_or(LeaseError::Unknown)
    }

    fn end(&mut self, token: &Token) {
        let Some(entry) = self.entries.remove(token) else { return };
        if let Some(deadline) = entry.deadline {
            self.deadlines.remove(&(deadline, token.clone()));
            self.holds_by_job.remove(&entry.job);
        }
        self.pool.release(&entry.shares);
    }

    fn report(&self) -> Report {
        let lease = |(token, entry): (&Token, &Entry)| Lease {
            token: token.clone(),
            job: entry.job.clone(),
            shares: entry.shares.clone(),
            expires_in: entry.deadline.map(|deadline| deadline - self.now),
        };
        let mut leases: Vec<_> = self.entries.iter().map(lease).collect();
        leases.sort_by(|a, b| (&a.job, &a.token).cmp(&(&b.job, &b.token)));
        Report { free: self.pool.describe(), leases }
    }
}

/// Resources in use. Dropping this frees them, so no failed start can keep a GPU.
#[must_use = "dropping an allocation frees it"]
pub struct Allocation {
    manager: Manager,
    token: Token,
    shares: Vec<Share>,
}

impl Allocation {
    /// What was allocated.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Allocation").field(&self.shares).finish()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        _ = self.manager.free(&self.token); // unknown if it was freed by token already
    }
}
