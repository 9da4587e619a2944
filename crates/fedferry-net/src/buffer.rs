use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use parking_lot::Mutex;

/// Smaller buffers are cheap to allocate, and larger ones are rare.
const POOLED: std::ops::RangeInclusive<usize> = 256 << 10..=(1 << 20) + (64 << 10);
const MOST_SPARE: usize = 16;
/// Room for any headers, so that blocks and the frames around them can use the same buffers.
const SLACK: usize = 4 << 10;

static SPARE: Mutex<VecDeque<Vec<u8>>> = Mutex::new(VecDeque::new());

/// Room for one block of a stream. Its memory is used again once it is dropped, because the system takes longer to
/// hand out fresh pages than it takes to fill them.
pub struct Buffer {
    memory: Vec<u8>,
    len: usize,
}

impl Buffer {
    /// `len` bytes. They hold whatever this process had in them before, so write all of them.
    pub fn take(len: usize) -> Self {
        if !POOLED.contains(&len) {
            return Self {
                memory: vec![0; len],
                len,
            };
        }
        // One that is much larger would escape the limits, which count lengths.
        let mut spare = SPARE.lock();
        let fitting = spare
            .iter()
            .rposition(|memory| (len..=len + len / 4).contains(&memory.len()));
        Self {
            memory: fitting
                .and_then(|index| spare.remove(index))
                .unwrap_or_else(|| vec![0; len + SLACK]),
            len,
        }
    }

    /// Turns it into shared, immutable bytes, without a copy.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Frees the memory that is kept for later buffers, for a process that has nothing to do.
    pub fn release_spare_memory() {
        SPARE.lock().clear();
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if POOLED.contains(&self.len) {
            let mut spare = SPARE.lock();
            spare.push_back(std::mem::take(&mut self.memory));
            if spare.len() > MOST_SPARE {
                spare.pop_front();
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
