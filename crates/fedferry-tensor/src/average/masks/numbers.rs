//! A list of numbers under masks, whose sum is as exact as one of floats, whatever their sizes.

use super::fixed::two_to;
use super::roster::{MaskKey, Roster};
use super::sum::uncancelled;
use crate::Error;

const LIMBS: usize = 8;
const BYTES: usize = 8 * LIMBS;
const FRACTION_BITS: i32 = 256;
/// It leaves room for the sum of a million sites.
const LARGEST: f64 = 1e70;

/// In fixed point and two's complement, with its lowest 64 bits first.
#[derive(Clone, Copy, Default)]
struct Wide([u64; LIMBS]);

impl Wide {
    fn of(number: f64) -> Self {
        let mut rest = number.abs();
        let mut limbs = [0; LIMBS];
        for (place, limb) in limbs.iter_mut().enumerate().rev() {
            *limb = (rest / unit_of(place)) as u64;
            rest -= *limb as f64 * unit_of(place);
        }
        Self(limbs).negated_if(number < 0.0)
    }

    fn number(self) -> f64 {
        let is_negative = self.0[LIMBS - 1] >> 63 == 1;
        let limbs = self.negated_if(is_negative).0.into_iter().enumerate();
        let size: f64 = limbs.map(|(place, it)| it as f64 * unit_of(place)).sum();
        if is_negative { -size } else { size }
    }

    fn read(bytes: &[u8; BYTES]) -> Self {
        let limbs = bytes.as_chunks().0;
        Self(std::array::from_fn(|it| u64::from_le_bytes(limbs[it])))
    }

    /// It wraps around.
    fn add(&mut self, other: Self) {
        let mut carry = false;
        for (limb, other) in self.0.iter_mut().zip(other.0) {
            (*limb, carry) = limb.carrying_add(other, carry);
        }
    }

    fn negated_if(self, is_negated: bool) -> Self {
        if !is_negated {
            return self;
        }
        let mut negated = Self(self.0.map(|limb| !limb));
        negated.add(Self(std::array::from_fn(|place| u64::from(place == 0))));
        negated
    }
}

fn unit_of(limb: usize) -> f64 {
    two_to(64 * limb as i32 - FRACTION_BITS)
}

/// `numbers` under the masks of `key`, in 512 bits each, of which half come after the point. None may be larger than
/// 1e70. The roster's weights do not count.
pub fn mask_numbers(numbers: &[f64], key: MaskKey, roster: &Roster) -> Result<Vec<u8>, Error> {
    if !numbers.iter().all(|number| number.abs() <= LARGEST) {
        return Err(Error::Invalid(format!(
            "a number that is to be masked is not finite, or past {LARGEST:e}"
        )));
    }
    // The first adds up to the number of sites, if the masks cancel.
    let mut masked: Vec<_> = [1.0]
        .iter()
        .chain(numbers)
        .map(|it| Wide::of(*it))
        .collect();
    let mut mask = Vec::new();
    for stream in roster.part_of(&key)?.streams {
        stream.read(0, masked.len() * BYTES, &mut mask)?;
        for (number, mask) in masked.iter_mut().zip(mask.as_chunks().0) {
            number.add(Wide::read(mask).negated_if(stream.is_subtracted()));
        }
    }
    let limbs = masked.into_iter().flat_map(|number| number.0);
    Ok(limbs.flat_map(u64::to_le_bytes).collect())
}

/// The sums of what each member of one roster has made with [`mask_numbers`]. It fails if their masks do not cancel.
pub fn sum_of_masked(parts: &[&[u8]]) -> Result<Vec<f64>, Error> {
    let len = parts.first().map_or(0, |part| part.len());
    if !len.is_multiple_of(BYTES) || parts.iter().any(|part| part.len() != len) {
        return Err(uncancelled());
    }
    let mut sums = vec![Wide::default(); len / BYTES];
    for part in parts {
        for (sum, masked) in sums.iter_mut().zip(part.as_chunks().0) {
            sum.add(Wide::read(masked));
        }
    }
    match sums.split_first() {
        Some((count, sums)) if count.0 == Wide::of(parts.len() as f64).0 => {
            Ok(sums.iter().map(|sum| sum.number()).collect())
        }
        _ => Err(uncancelled()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::masks::Member;

    #[test]
    fn sums_of_any_size_keep_their_digits_and_only_all_parts_give_them() {
        let numbers = [
            [1e70, 1e-60, -0.1, 3.0, 1e18],
            [-1e70, 2e-60, -0.2, 4.0, 0.5],
            [1.25, 0.0, 0.0, 5.0, -1e18],
        ];
        let keys = [(); 3].map(|()| MaskKey::generate().unwrap());
        let members = keys.iter().zip(["a", "b", "c"]);
        let members = members.map(|(key, name)| Member::new(name, 1.0, key.public()));
        let roster = Roster::new(members.collect(), b"").unwrap();
        let masked = keys.into_iter().zip(numbers);
        let masked = masked.map(|(key, numbers)| mask_numbers(&numbers, key, &roster).unwrap());
        let masked: Vec<_> = masked.collect();
        let parts: Vec<_> = masked.iter().map(Vec::as_slice).collect();
        assert_eq!(
            sum_of_masked(&parts).unwrap(),
            [1.25, 1e-60 + 2e-60, -0.1 - 0.2, 12.0, 0.5]
        );
        assert!(sum_of_masked(&parts[..2]).is_err());
        let zeros = masked[2].iter().filter(|byte| **byte == 0).count();
        assert!(zeros < 30, "{zeros}");
    }
}
