//! A model's data in blocks, each of which is made, hashed and sent as one.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;

use crate::{Error, Layout, Progress, TensorInfo};

/// Half a stream chunk, so that a block travels without being joined or split.
pub(crate) const BLOCK: u64 = 512 << 10;
/// More would only wait for the one file that they write, and each has buffers of its own.
const MOST_THREADS: usize = 4;

/// The part of one tensor that lies in a block.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub(crate) tensor: &'a TensorInfo,
    /// In the model's data.
    pub(crate) offset: u64,
    pub(crate) len: usize,
}

/// The pieces of `len` bytes from `offset` in the model's data, in order.
pub(crate) fn pieces(layout: &Layout, offset: u64, len: usize) -> impl Iterator<Item = Piece<'_>> {
    let end = offset + len as u64;
    let tensors = layout.tensors();
    let first = tensors.partition_point(|tensor| tensor.offset + tensor.bytes <= offset);
    let within = tensors[first..]
        .iter()
        .take_while(move |tensor| tensor.offset < end);
    within.filter(|tensor| tensor.bytes > 0).map(move |tensor| {
        let start = tensor.offset.max(offset);
        let len = (end.min(tensor.offset + tensor.bytes) - start) as usize;
        Piece {
            tensor,
            offset: start,
            len,
        }
    })
}

/// Fills the `buffer` that is at `offset` in the model's data. `make` is given a tensor, an offset within it, and room
/// for whole values from there, even if the buffer begins or ends within one.
pub(crate) fn fill_by_values(
    layout: &Layout,
    offset: u64,
    buffer: &mut [u8],
    mut make: impl FnMut(&TensorInfo, u64, &mut [u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    for piece in pieces(layout, offset, buffer.len()) {
        let out = &mut buffer[(piece.offset - offset) as usize..][..piece.len];
        let width = piece.tensor.dtype.bits().div_ceil(8) as usize;
        let within = piece.offset - piece.tensor.offset;
        let skipped = (within % width as u64) as usize;
        if skipped == 0 && piece.len.is_multiple_of(width) {
            make(piece.tensor, within, out)?;
        } else {
            let mut whole = vec![0; (skipped + piece.len).next_multiple_of(width)];
            make(piece.tensor, within - skipped as u64, &mut whole)?;
            out.copy_from_slice(&whole[skipped..][..piece.len]);
        }
    }
    Ok(())
}

/// Deals with each block of `layout` once, on several threads.
///
/// Each thread gets a function from `worker`, and calls that with a block's offset and length. `on_progress` runs on the
/// caller's thread. If several blocks fail, the error is the first one's, as it would be with one thread.
pub(crate) fn for_each_block<W: FnMut(u64, usize) -> Result<(), Error>>(
    layout: &Layout,
    worker: impl Fn() -> W + Sync,
    mut on_progress: impl FnMut(Progress) -> Result<(), Error>,
) -> Result<(), Error> {
    let queue = Queue {
        total: layout.data_len(),
        ..Queue::default()
    };
    let threads = queue.threads();
    if threads <= 1 {
        let outcome = queue.work(worker(), || on_progress(queue.progress()));
        return outcome.map_err(|failure| failure.error);
    }
    thread::scope(|scope| {
        let (notify, notices) = mpsc::sync_channel(1);
        let spawn = |_| {
            let (queue, worker, notify) = (&queue, &worker, notify.clone());
            // If the channel is full, the caller is about to look at the progress anyway.
            let after_block = move || {
                _ = notify.try_send(());
                Ok(())
            };
            thread::Builder::new().spawn_scoped(scope, move || queue.work(worker(), after_block))
        };
        let spawned: Result<Vec<_>, _> = (0..threads).map(spawn).collect();
        drop(notify);
        let running = spawned.map_err(|error| {
            queue.stop();
            Error::Invalid(format!("cannot start a thread: {error}"))
        })?;
        let watched = notices
            .iter()
            .try_for_each(|()| on_progress(queue.progress()));
        queue.stop();
        let outcomes = running.into_iter().map(|thread| {
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        let first = outcomes
            .filter_map(Result::err)
            .min_by_key(|failure| failure.offset);
        first.map_or(watched, |failure| Err(failure.error))
    })
}

/// It hands out the blocks in order.
#[derive(Default)]
struct Queue {
    total: u64,
    next: AtomicU64,
    done: AtomicU64,
    is_stopped: AtomicBool,
}

struct Failure {
    offset: u64,
    error: Error,
}

impl Queue {
    fn threads(&self) -> usize {
        // A few blocks are done before a thread has started.
        let worthwhile = (self.total / (4 * BLOCK)).min(MOST_THREADS as u64) as usize;
        if worthwhile <= 1 {
            return 1;
        }
        thread::available_parallelism()
            .map_or(1, NonZero::get)
            .min(worthwhile)
    }

    fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    fn progress(&self) -> Progress {
        Progress {
            done: self.done.load(Ordering::SeqCst),
            total: self.total,
        }
    }

    fn work(
        &self,
        mut deal_with: impl FnMut(u64, usize) -> Result<(), Error>,
        mut after_block: impl FnMut() -> Result<(), Error>,
    ) -> Result<(), Failure> {
        while !self.is_stopped.load(Ordering::Relaxed) {
            let offset = self.next.fetch_add(BLOCK, Ordering::Relaxed);
            if offset >= self.total {
                break;
            }
            let len = BLOCK.min(self.total - offset);
            let fail = |error| {
                self.stop();
                Failure { offset, error }
            };
            deal_with(offset, len as usize).map_err(fail)?;
            self.done.fetch_add(len, Ordering::SeqCst);
            after_block().map_err(fail)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    fn layout() -> Layout {
        Layout::new([("w".into(), Dtype::U8, vec![200 * BLOCK + 1])], None).unwrap()
    }

    #[test]
    fn every_block_is_done_once_and_the_last_progress_says_so() {
        let (sum, mut last) = (AtomicU64::new(0), Progress::default());
        let worker = || {
            |offset: u64, len: usize| {
                sum.fetch_add(offset / BLOCK + len as u64, Ordering::Relaxed);
                Ok(())
            }
        };
        let note = |progress| {
            last = progress;
            Ok(())
        };
        for_each_block(&layout(), worker, note).unwrap();
        assert_eq!(sum.into_inner(), 100 * 201 + 200 * BLOCK + 1);
        assert_eq!(last.done, 200 * BLOCK + 1);
    }

    #[test]
    fn of_several_failures_the_first_blocks_is_reported() {
        for _ in 0..100 {
            let worker = || {
                |offset: u64, _| match offset / BLOCK {
                    0..50 => Ok(()),
                    index => {
                        thread::yield_now();
                        Err(Error::Invalid(index.to_string()))
                    }
                }
            };
            let error = for_each_block(&layout(), worker, |_| Ok(())).unwrap_err();
            assert_eq!(error.to_string(), "50");
        }
    }
}
