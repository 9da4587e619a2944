//! Keeps many sites' transfers from starting all at once, since each takes a block or two of memory while it lasts.

use std::sync::Arc;
use std::time::Duration;

use fedferry_job::support::spawn;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

const AT_ONCE: usize = 64;
/// A transfer that takes longer goes on without its turn, so slow links hold nobody up for long.
const LONGEST_TURN: Duration = Duration::from_secs(2);

/// Those of one direction.
#[derive(Clone)]
pub(super) struct Turns {
    free: Arc<Semaphore>,
    longest_wait: Duration,
}

/// It ends when it is dropped, at the latest.
pub(super) struct Turn {
    _ends: DropGuard,
}

impl Turns {
    /// No site waits for so long that it could reach its `idle` limit.
    pub(super) fn new(idle: Duration) -> Self {
        Self {
            free: Arc::new(Semaphore::new(AT_ONCE)),
            longest_wait: idle / 3,
        }
    }

    pub(super) async fn take(&self) -> Turn {
        let ended = CancellationToken::new();
        if let Ok(permit) = timeout(self.longest_wait, self.free.clone().acquire_owned()).await {
            let ending = timeout(LONGEST_TURN, ended.clone().cancelled_owned());
            spawn(async move {
                _ = ending.await;
                drop(permit);
            });
        }
        Turn {
            _ends: ended.drop_guard(),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_too_many_waits_until_a_turn_ends_or_runs_out_and_never_for_too_long() {
        let second = Duration::from_secs(1);
        for (idle, ended, wait) in [(60, 1, 0), (60, 0, 2), (3, 0, 1)] {
            let turns = Turns::new(idle * second);
            let began = Instant::now();
            let mut taken = Vec::new();
            for _ in 0..AT_ONCE {
                taken.push(turns.take().await);
            }
            taken.truncate(AT_ONCE - ended);
            turns.take().await;
            assert_eq!(began.elapsed(), wait * second);
        }
    }
}
