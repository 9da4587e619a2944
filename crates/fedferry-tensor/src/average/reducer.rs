//! How the inputs' values at one place become one value.

use crate::Error;

/// Values that are held for sorting at a time, over all inputs.
const SORTED_VALUES: u64 = 512 << 10;

/// How an [`Average`](crate::Average) combines its inputs, value by value.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
#[non_exhaustive]
pub enum Reducer {
    /// The weighted mean.
    #[default]
    Mean,
    /// The middle value, or the mean of the middle two. Weights are ignored.
    Median,
    /// The mean of what is left once this share of the values is dropped at each end. The share is from 0 to below 0.5.
    /// Its count is rounded down, but of three or more inputs any share above 0 drops at least one. Weights are ignored.
    TrimmedMean(f64),
}

impl Reducer {
    /// How many of `inputs` sorted values are dropped at each end, or `None` if they are not sorted at all.
    pub(super) fn dropped(self, inputs: usize) -> Result<Option<usize>, Error> {
        let most = inputs.saturating_sub(1) / 2;
        match self {
            Self::Mean => Ok(None),
            Self::Median => Ok(Some(most)),
            Self::TrimmedMean(trim) if (0.0..0.5).contains(&trim) => {
                let least = usize::from(trim > 0.0);
                let share = (trim * inputs as f64) as usize;
                Ok(Some(share.max(least).min(most)))
            }
            Self::TrimmedMean(trim) => Err(Error::Invalid(format!(
                "trim must be from 0 to below 0.5, not {trim}"
            ))),
        }
    }
}

/// The bytes of a block whose values are to be sorted. It shrinks as the inputs grow in number, so memory does not.
pub(super) fn sorted_block(inputs: usize) -> u64 {
    (SORTED_VALUES / inputs as u64).max(1).next_multiple_of(8)
}

/// Sums the middle of the inputs' values at each place. `rows` has one row of values for each input.
///
/// The sum is NaN where any value is not finite, so that trimming hides no broken input.
pub(super) fn sum_middle(rows: &[f64], dropped: usize, sums: &mut [f64]) {
    let width = sums.len();
    let mut column = Vec::new();
    for (place, sum) in sums.iter_mut().enumerate() {
        column.clear();
        column.extend(rows[place..].iter().step_by(width));
        column.sort_unstable_by(f64::total_cmp);
        *sum = if column.iter().all(|value| value.is_finite()) {
            column[dropped..column.len() - dropped].iter().sum()
        } else {
            f64::NAN
        };
    }
}
