//! Deciding whether coding pays: it does only while the link, and not a processor, sets the pace. Then
//! the sender waits for room and the receiver waits for data.

use std::time::Duration;

/// Blocks that are timed together, since credit comes back for several at a time.
const SAMPLE: u32 = 8;
/// Coding stays on for this many blocks before it is judged again.
const SPELL: u32 = 64;
/// A block that leaves sooner than this, as at 2 Gbit/s, would take about as long to code.
const FAST: Duration = Duration::from_millis(2);
/// Coding takes some six times as long as reading and hashing, on any processor and under any load.
const CODING_COST: u32 = 8;
/// Coding stops only once this many spells, or this many of the receiver's answers, have been against it in a row. Neither
/// end waits while a transfer's buffers fill or a trainer takes the processor, and the link is no faster for that.
const DOUBTS: u32 = 4;

#[derive(Debug, Default, Clone, Copy)]
pub(in crate::net) struct Pace {
    /// Whether the sender waits for long enough, which a slow receiver brings about too.
    pub(in crate::net) is_held_up: bool,
    /// The receiver's word.
    is_starved: bool,
    own_doubts: u32,
    receivers_doubts: u32,
    blocks: u32,
    worked: Duration,
    waited: Duration,
}

impl Pace {
    pub(in crate::net) fn is_coding(&self) -> bool {
        self.is_held_up && self.is_starved
    }

    /// Notes whether the receiver says that it waits for data.
    pub(in crate::net) fn hear(&mut self, is_starved: bool) {
        self.receivers_doubts = if is_starved {
            0
        } else {
            self.receivers_doubts.saturating_add(1)
        };
        self.is_starved = is_starved || (self.is_coding() && self.receivers_doubts < DOUBTS);
    }

    /// Notes how long a block took to make, and how long it then waited for room.
    pub(in crate::net) fn note(&mut self, worked: Duration, waited: Duration) {
        (self.blocks, self.worked, self.waited) =
            (self.blocks + 1, self.worked + worked, self.waited + waited);
        let is_held_up = match self.is_coding() {
            false if self.blocks >= SAMPLE => {
                self.waited > (SAMPLE * FAST).max(CODING_COST * self.worked)
            }
            true if self.blocks >= SPELL => {
                let has_waited = self.waited > self.worked / 4;
                self.own_doubts = if has_waited { 0 } else { self.own_doubts + 1 };
                self.own_doubts < DOUBTS
            }
            _ => return,
        };
        *self = Self {
            is_held_up,
            is_starved: self.is_starved,
            own_doubts: if is_held_up { self.own_doubts } else { 0 },
            receivers_doubts: self.receivers_doubts,
            ..Self::default()
        };
    }
}

/// Whether a receiver has time to spare for decoding.
#[derive(Default)]
pub(in crate::net) struct Appetite {
    waited: Duration,
    enough: Duration,
}

impl Appetite {
    /// Notes how long a block took to come, and how long to store. Decoding takes twice as long as storing.
    pub(in crate::net) fn note(&mut self, waited: Duration, worked: Duration, was_coded: bool) {
        self.waited += waited;
        self.enough += if was_coded { worked / 4 } else { 2 * worked };
    }

    /// Since it was last asked, unless no block has come.
    pub(in crate::net) fn is_starved(&mut self) -> Option<bool> {
        let Self { waited, enough } = std::mem::take(self);
        (!(waited + enough).is_zero()).then_some(waited > enough)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_codes_only_while_the_link_is_the_limit() {
        let mut pace = Pace {
            is_starved: true,
            ..Pace::default()
        };
        // Microseconds a block: loopback, a machine under load, 1 Gbit/s before and with coding, and loopback again.
        for (worked, waited, is_coding) in [
            (200, 400, false),
            (3000, 9000, false),
            (200, 4000, true),
            (1200, 2000, true),
            (1200, 50, false),
        ] {
            (0..(DOUBTS + 1) * SPELL).for_each(|_| {
                pace.note(Duration::from_micros(worked), Duration::from_micros(waited))
            });
            assert_eq!(pace.is_coding(), is_coding, "{worked} {waited}");
        }
    }

    #[test]
    fn a_moment_without_waiting_does_not_stop_coding() {
        let (mut pace, millis) = (Pace::default(), Duration::from_millis);
        pace.hear(true);
        (0..SAMPLE).for_each(|_| pace.note(millis(1), millis(20)));
        (0..2 * SPELL).for_each(|_| pace.note(millis(3), millis(0)));
        (1..DOUBTS).for_each(|_| pace.hear(false));
        assert!(pace.is_coding());
        pace.hear(false);
        assert!(!pace.is_coding());
    }

    #[test]
    fn a_receiver_that_is_the_limit_itself_gets_plain_blocks() {
        let (mut pace, mut appetite, millis) =
            (Pace::default(), Appetite::default(), Duration::from_millis);
        (0..SAMPLE).for_each(|_| pace.note(millis(1), millis(20)));
        for (waited, worked, is_coding) in [(1, 19, false), (19, 1, true)] {
            appetite.note(millis(waited), millis(worked), false);
            pace.hear(appetite.is_starved().unwrap());
            assert_eq!((pace.is_coding(), appetite.is_starved()), (is_coding, None));
        }
    }
}
