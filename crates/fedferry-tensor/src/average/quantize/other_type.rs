//! A result in another float type than the model's.

use crate::average::change::{Run, is_stale};
use crate::average::number::{Number, least_positive};

/// Returns the trained values in the model's type `T`, with what is `carried` added. That becomes what `T` leaves out.
/// Unless the tensor `is_quantised`, nothing else was ever carried for it.
pub(super) fn convert<const N: usize, T: Number<N>>(
    run: Run,
    carried: &mut [u8],
    is_positive: bool,
    is_quantised: bool,
) -> Vec<u8> {
    let mut bytes = run.start_bytes;
    let values = bytes.as_chunks_mut::<N>().0.iter_mut();
    let errors = carried.as_chunks_mut::<4>().0.iter_mut();
    let changes = run.start.iter().zip(&run.changes);
    for ((value, error), (start, change)) in values.zip(errors).zip(changes) {
        if *change == 0.0 && f32::read(*error) == 0.0 {
            continue;
        }
        let trained = start + change;
        let left_out = f32::read(*error);
        let is_dropped = !is_quantised && is_stale(left_out, *start, trained);
        let wanted = if is_dropped {
            trained
        } else {
            trained + left_out
        };
        *value = T::write(wanted);
        if is_positive && trained > 0.0 && T::read(*value) <= 0.0 {
            *value = T::write(trained.max(T::read(least_positive())));
        } else if wanted.abs() > T::LARGEST {
            *value = T::write(trained);
        }
        let left_out = wanted - T::read(*value);
        *error = f32::write(if left_out.is_finite() { left_out } else { 0.0 });
    }
    bytes
}
