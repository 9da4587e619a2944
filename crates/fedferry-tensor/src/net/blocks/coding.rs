//! Lossless coding of one block, for slow links.
//!
//! Its values are split into byte planes, since the high bytes of weights are alike and the low ones are noise, and
//! zstd compresses those. Given the block that was there before, each value is first replaced by its difference from
//! that one, as integers, with the sign in the lowest bit. The coded block is the values' width and a zstd frame.

use zstd::bulk;

use crate::{Error, Layout};

/// Higher levels find nothing more in weights.
pub(super) const LEVEL: i32 = 1;

/// The width of the values in the middle of a block, if they fill it.
pub(in crate::net) fn width(layout: &Layout, offset: u64, len: usize) -> u8 {
    let index = layout
        .tensors()
        .partition_point(|tensor| tensor.offset + tensor.bytes <= offset + len as u64 / 2);
    let width = layout
        .tensors()
        .get(index)
        .map_or(1, |tensor| (tensor.dtype.bits() / 8).max(1));
    if (len as u64).is_multiple_of(width) {
        width as u8
    } else {
        1
    }
}

/// Whether a block is worth coding on any link, as the frozen layers of a difference are. It looks at a sample.
pub(in crate::net) fn is_mostly_zero(data: &[u8]) -> bool {
    let sample = data.chunks_exact(8).step_by(61);
    let zeros = sample.clone().filter(|bytes| *bytes == [0; 8]).count();
    2 * zeros > sample.len()
}

/// `None` if that would save nothing.
pub(in crate::net) fn encode(data: &[u8], before: Option<&[u8]>, width: u8) -> Option<Vec<u8>> {
    let (split, _) = kernels(width)?;
    let (mut planes, mut coded) = (
        vec![0; data.len()],
        vec![width; data.len().saturating_sub(4).max(1)],
    );
    split(data, before, &mut planes);
    let len = bulk::compress_to_buffer(&planes, &mut coded[1..], LEVEL).ok()?;
    coded.truncate(1 + len);
    Some(coded)
}

/// Never makes more than `len` bytes, whatever the frame claims.
pub(in crate::net) fn decode(
    coded: &[u8],
    before: Option<&[u8]>,
    len: usize,
) -> Result<Vec<u8>, Error> {
    let decode = || {
        let (width, frame) = coded
            .split_first()
            .filter(|(width, _)| len.is_multiple_of(usize::from(**width)))?;
        let ((_, join), mut planes, mut data) = (kernels(*width)?, vec![0; len], vec![0; len]);
        bulk::decompress_to_buffer(frame, &mut planes)
            .ok()
            .filter(|made| *made == len)?;
        join(&planes, before, &mut data);
        Some(data)
    };
    decode().ok_or_else(|| Error::Damaged("a coded block cannot be decoded".into()))
}

type Kernel = fn(&[u8], Option<&[u8]>, &mut [u8]);

macro_rules! kernels {
    ($unsigned:ty, $signed:ty) => {{
        const N: usize = size_of::<$unsigned>();
        fn values(bytes: &[u8]) -> impl Iterator<Item = $unsigned> {
            bytes
                .as_chunks::<N>()
                .0
                .iter()
                .map(|bytes| <$unsigned>::from_le_bytes(*bytes))
        }
        fn split(data: &[u8], before: Option<&[u8]>, planes: &mut [u8]) {
            for (index, plane) in planes.chunks_mut((data.len() / N).max(1)).enumerate() {
                let Some(before) = before else {
                    plane
                        .iter_mut()
                        .zip(values(data))
                        .for_each(|(byte, value)| *byte = (value >> (8 * index)) as u8);
                    continue;
                };
                for (byte, (new, old)) in plane.iter_mut().zip(values(data).zip(values(before))) {
                    let change = new.wrapping_sub(old) as $signed;
                    *byte = (((change << 1) ^ (change >> (8 * N - 1))) >> (8 * index)) as u8;
                }
            }
        }
        fn join(planes: &[u8], before: Option<&[u8]>, data: &mut [u8]) {
            let data = data.as_chunks_mut::<N>().0;
            for (index, plane) in planes.chunks(data.len().max(1)).enumerate() {
                for (value, byte) in data.iter_mut().zip(plane) {
                    *value = (<$unsigned>::from_le_bytes(*value)
                        | <$unsigned>::from(*byte) << (8 * index))
                        .to_le_bytes();
                }
            }
            for (value, old) in data.iter_mut().zip(values(before.unwrap_or_default())) {
                let folded = <$unsigned>::from_le_bytes(*value);
                *value = old
                    .wrapping_add((folded >> 1) ^ (folded & 1).wrapping_neg())
                    .to_le_bytes();
            }
        }
        (split as Kernel, join as Kernel)
    }};
}

fn kernels(width: u8) -> Option<(Kernel, Kernel)> {
    match width {
        1 => Some(kernels!(u8, i8)),
        2 => Some(kernels!(u16, i16)),
        4 => Some(kernels!(u32, i32)),
        8 => Some(kernels!(u64, i64)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_block_comes_back_and_noise_is_not_coded() {
        let mut dice = fastrand::Rng::with_seed(1);
        for (width, has_before) in [1, 2, 4, 8]
            .into_iter()
            .flat_map(|width| [(width, false), (width, true)])
        {
            let mut block = || {
                (0..4000)
                    .map(|_| [0, 0, 1, 0x7f, 0x80, 0xff][dice.usize(..6)])
                    .collect::<Vec<u8>>()
            };
            let (data, before) = (block(), Some(block()).filter(|_| has_before));
            let coded = encode(&data, before.as_deref(), width).unwrap();
            assert_eq!(decode(&coded, before.as_deref(), 4000).unwrap(), data);
            assert!(
                [8, 4008]
                    .iter()
                    .all(|len| decode(&coded, None, *len).is_err())
            );
        }
        let noise: Vec<_> = (0..4000).map(|_| dice.u8(..)).collect();
        assert_eq!(
            [encode(&noise, None, 4), encode(&[1], None, 1)],
            [None, None]
        );
    }
}
