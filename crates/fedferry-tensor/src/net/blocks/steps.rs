//! A block of a quantised model, as the steps by which it differs from the block that the receiver holds.
//!
//! The coded block is the bits of a level, and then four zstd frames, each after its length: the groups' steps, the
//! values' levels, the gaps between those values, and the exact bytes. Each has a frame of its own since they have nothing in common.

use zstd::bulk;

use super::coding::LEVEL;
use crate::average::quantize::Quantizer;
use crate::average::quantize::codes::{Codes, Unused};
use crate::average::quantize::group::{self, Rounded};
use crate::blocks::pieces;
use crate::{Bits, Error, Layout, Rounding};

/// The bits of a level if only the largest changes have one: a sign, and one of two sizes.
const SPARSE: u8 = 2;

/// The block's bytes, and its codes.
pub(super) fn round(quantizer: &Quantizer, offset: u64, len: usize) -> Result<Rounded, Error> {
    let mut rounded = Rounded::new(false);
    for piece in pieces(quantizer.start.layout(), offset, len) {
        quantizer.round(piece, &mut rounded)?;
    }
    quantizer.check_unchanged().map(|()| rounded)
}

/// `None` unless that takes fewer than `len` bytes, and some value has a level.
pub(super) fn encode(codes: &Codes, rounding: Rounding, len: usize) -> Option<Vec<u8>> {
    if codes.levels.is_empty() {
        return None;
    }
    let steps: Vec<u8> = codes
        .steps
        .iter()
        .flat_map(|step| step.to_le_bytes())
        .collect();
    let bytewise = || codes.levels.iter().map(|level| *level as u8).collect();
    let (count, levels) = match rounding {
        Rounding::Steps(Bits::Four) => (4, pack(&codes.levels)),
        Rounding::Steps(Bits::Eight) => (8, bytewise()),
        Rounding::Largest(_) => (SPARSE, bytewise()),
    };
    let mut coded = vec![count];
    for part in [&steps, &levels, &codes.gaps, &codes.exact] {
        if part.len() > len {
            return None; // the receiver would refuse it
        }
        let frame = bulk::compress(part, LEVEL).ok()?;
        coded.extend((frame.len() as u32).to_le_bytes());
        coded.extend(frame);
    }
    (coded.len() < len).then_some(coded)
}

/// Turns `data`, the block that was at `offset` before, into the new one. No frame yields more bytes than that has.
pub(super) fn decode(
    coded: &[u8],
    layout: &Layout,
    offset: u64,
    data: &mut [u8],
) -> Result<(), Error> {
    let mut decode = || {
        let (count, mut rest) = coded.split_first()?;
        let mut next_part = || {
            let (len, frames) = rest.split_first_chunk()?;
            let frame;
            (frame, rest) = frames.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            bulk::decompress(frame, data.len()).ok()
        };
        let [steps, levels, gaps, exact] = [next_part()?, next_part()?, next_part()?, next_part()?];
        let steps: Vec<u16> = steps
            .as_chunks()
            .0
            .iter()
            .map(|step| u16::from_le_bytes(*step))
            .collect();
        let levels = match *count {
            4 => unpack(&levels),
            8 | SPARSE => levels.iter().map(|level| *level as i8).collect(),
            _ => return None,
        };
        let mut codes = Unused {
            steps: &steps,
            levels: &levels,
            gaps: &gaps,
            is_sparse: *count == SPARSE,
            exact: &exact,
        };
        pieces(layout, offset, data.len()).try_for_each(|piece| {
            let data = &mut data[(piece.offset - offset) as usize..][..piece.len];
            group::restore(piece, &mut codes, data)
        })
    };
    decode().ok_or_else(|| Error::Damaged("a quantised block cannot be decoded".into()))
}

/// Two levels to a byte, the first in the low half.
fn pack(levels: &[i8]) -> Vec<u8> {
    let (pairs, last) = levels.as_chunks();
    let bytes = pairs
        .iter()
        .map(|[low, high]| (*low as u8 & 15) | (*high as u8) << 4);
    bytes
        .chain(last.iter().map(|low| *low as u8 & 15))
        .collect()
}

fn unpack(bytes: &[u8]) -> Vec<i8> {
    let pairs: Vec<_> = bytes
        .iter()
        .map(|byte| [(*byte << 4) as i8 >> 4, *byte as i8 >> 4])
        .collect();
    pairs.into_flattened()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    #[test]
    fn a_block_is_restored_and_damage_never_panics() {
        let tensors = [
            ("w".into(), Dtype::F32, vec![1, 129]),
            ("x".into(), Dtype::U8, vec![2]),
        ];
        let layout = Layout::new(tensors, None).unwrap();
        let levels: Vec<i8> = (0..129).map(|at: i16| (at % 15 - 7) as i8).collect();
        let floats = levels
            .iter()
            .flat_map(|level| f32::from(*level).to_le_bytes());
        let expected: Vec<u8> = floats.chain([5, 6]).collect();
        let codes = Codes {
            steps: vec![0x3f80; 2],
            levels,
            gaps: Vec::new(),
            exact: vec![5, 6],
        };
        let mut sparse_values = vec![0; expected.len()];
        sparse_values[4 * 7..][..4].copy_from_slice(&(-2f32).to_le_bytes());
        sparse_values[4 * 128..].copy_from_slice(&[0, 0, 0x80, 0x3f, 5, 6]);
        let sparse = Codes {
            steps: vec![0x4000, 0x3f80, 2],
            levels: vec![-2, 1],
            gaps: vec![7, 120],
            exact: vec![5, 6],
        };
        for (rounding, codes, expected) in [
            (Bits::Four.into(), &codes, &expected),
            (Bits::Eight.into(), &codes, &expected),
            (Rounding::Largest(0.03), &sparse, &sparse_values),
        ] {
            let restored = |coded: &[u8]| {
                let mut data = vec![0; expected.len()];
                decode(coded, &layout, 0, &mut data).ok().map(|()| data)
            };
            let coded = encode(codes, rounding, expected.len()).unwrap();
            assert_eq!(restored(&coded).unwrap(), *expected);
            for at in 0..coded.len() {
                assert_eq!(restored(&coded[..at]), None);
                let mut damaged = coded.clone();
                damaged[at] ^= 0x55;
                _ = restored(&damaged);
            }
        }
    }
}
