use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, thread};

use crate::ledger::{Entry, Ledger};
use crate::{LeaseError, Pool, Refusal, Report, Requirement, Settings, Share, Token};

/// Leases out one pool. Clones share it.
///
/// Expiry is a deadline that every call checks, so it needs no thread.
#[derive(Clone)]
pub struct Manager(Arc<Shared>);

struct Shared {
    ledger: Mutex<Ledger>,
    /// The sweeper stops when this is dropped.
    sweeper: Mutex<Option<mpsc::Sender<()>>>,
}

impl Manager {
    /// A manager with the default settings.
    pub fn new(pool: impl Pool + 'static) -> Self {
        Self::with_settings(pool, Settings::default())
    }

    /// A manager with other settings.
    pub fn with_settings(pool: impl Pool + 'static, settings: Settings) -> Self {
        Self(Arc::new(Shared {
            ledger: Mutex::new(Ledger::new(Box::new(pool), settings)),
            sweeper: Mutex::default(),
        }))
    }

    /// Holds `wanted` for `job`. A job has one hold at a time: a repeat gets the same token, and a check for other
    /// amounts gives up the earlier hold.
    pub fn check(&self, job: &str, wanted: &Requirement) -> Result<Token, Refusal> {
        let mut ledger = self.ledger();
        if let Some(token) = ledger.hold_of(job) {
            if ledger
                .entry(&token)
                .is_ok_and(|entry| entry.wanted == *wanted)
            {
                return Ok(token);
            }
            ledger.end(&token);
        }
        ledger.hold(job, wanted).map_err(|cause| Refusal {
            cause,
            asked: wanted.clone(),
            report: ledger.report(),
        })
    }

    /// Says whether a [`check`](Self::check) would succeed now, and holds nothing.
    pub fn fits(&self, wanted: &Requirement) -> Result<(), Refusal> {
        let ledger = self.ledger();
        ledger.fits(wanted).map_err(|cause| Refusal {
            cause,
            asked: wanted.clone(),
            report: ledger.report(),
        })
    }

    /// Gives up a hold.
    pub fn cancel(&self, token: &Token) -> Result<(), LeaseError> {
        let mut ledger = self.ledger();
        ledger.entry(token)?.deadline.ok_or(LeaseError::Allocated)?;
        ledger.end(token);
        Ok(())
    }

    /// The token of the hold that `job` has.
    pub fn hold_of(&self, job: &str) -> Option<Token> {
        self.ledger().hold_of(job)
    }

    /// Turns a hold into an allocation, which does not expire. The job and amounts must be those of the check.
    pub fn allocate(
        &self,
        token: &Token,
        job: &str,
        wanted: &Requirement,
    ) -> Result<Allocation, LeaseError> {
        let entry = self.ledger().allocate(token, job, wanted)?;
        Ok(self.guard(token.clone(), entry))
    }

    pub(crate) fn guard(&self, token: Token, Entry { job, shares, .. }: Entry) -> Allocation {
        Allocation {
            manager: Some(self.clone()),
            token,
            job,
            shares,
        }
    }

    /// Ends an allocation. Its guard, if it still has one, then frees nothing.
    pub fn free(&self, token: &Token) -> Result<(), LeaseError> {
        let mut ledger = self.ledger();
        if ledger.entry(token)?.deadline.is_some() {
            return Err(LeaseError::NotAllocated);
        }
        ledger.end(token);
        Ok(())
    }

    /// What is free, and who has the rest.
    pub fn report(&self) -> Report {
        self.ledger().report()
    }

    /// Starts a thread, unless one runs, that ends expired holds while nobody calls. That matters only to a journal,
    /// and to a pool that acts when it gets something back. The thread ends with the manager.
    pub fn start_sweeper(&self) {
        let (shared, every) = (Arc::downgrade(&self.0), self.ledger().settings.sweep);
        lock(&self.0.sweeper).get_or_insert_with(|| {
            let (stop, stopped) = mpsc::channel();
            thread::spawn(move || {
                while stopped.recv_timeout(every) == Err(RecvTimeoutError::Timeout)
                    && let Some(shared) = shared.upgrade()
                {
                    _ = catch_unwind(AssertUnwindSafe(|| drop(Self(shared).ledger()))); // a pool may panic
                }
            });
            stop
        });
    }

    /// Stops the sweeper, if one runs.
    pub fn stop_sweeper(&self) {
        lock(&self.0.sweeper).take();
    }

    /// Locks the ledger and brings it up to the present.
    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = lock(&self.0.ledger);
        ledger.catch_up();
        ledger
    }
}

/// Only a pool can panic under the lock, and it is called when the ledger's own tables agree.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager").finish_non_exhaustive()
    }
}

/// Resources in use. Dropping this frees them, so no failed start can keep a GPU.
#[must_use = "dropping an allocation frees it"]
pub struct Allocation {
    manager: Option<Manager>,
    token: Token,
    job: Arc<str>,
    shares: Arc<[Share]>,
}

impl Allocation {
    /// The lease's token.
    pub fn token(&self) -> &Token {
        &self.token
    }

    /// The job that it is for.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// What was allocated.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// Gives up the guard but not the resources, which then last until [`Manager::free`].
    pub fn keep(mut self) -> Token {
        self.manager = None;
        self.token.clone()
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Allocation")
            .field(&self.job)
            .field(&self.shares)
            .finish()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(manager) = &self.manager {
            _ = manager.free(&self.token); // it may have been freed by its token
        }
    }
}
