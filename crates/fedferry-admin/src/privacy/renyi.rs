//! Rényi differential privacy of the subsampled Gaussian mechanism, after Mironov, Talwar and Zhang (2019).

use std::f64::consts::TAU;

use super::Charge;

/// The integral is taken this many deviations past its two peaks. What lies beyond is below 1e-32 of it.
const TAILS: f64 = 12.0;
/// Below this noise, sampling is given no credit. That only overstates an ε that is in the hundreds anyway.
const LEAST_NOISE_TO_SAMPLE: f64 = 0.05;

/// 1.1 to 10.9 in tenths, and 12 to 63. Stored ledgers hang on them, and Opacus has the same.
pub(super) fn orders() -> impl Iterator<Item = f64> {
    let tenths = (11..110).map(|tenths| f64::from(tenths) / 10.0);
    tenths.chain((12..64).map(f64::from))
}

/// What `charge` costs at one order. Costs at the same order add up.
pub(super) fn cost(charge: Charge, order: f64) -> f64 {
    let (noise, rate) = (charge.noise_multiplier, charge.sample_rate);
    let of_step = if rate == 1.0 || noise < LEAST_NOISE_TO_SAMPLE {
        order / (2.0 * noise * noise)
    } else {
        log_moment(noise, rate, order).max(0.0) / (order - 1.0)
    };
    of_step * charge.steps as f64
}

/// The logarithm of the mean of the likelihood ratio to the power `order`, over a standard normal value.
///
/// The integrand is smooth and falls like a Gaussian, so equal steps give all the digits of an `f64`.
fn log_moment(noise: f64, rate: f64, order: f64) -> f64 {
    let step = noise.min(1.0) / 4.0;
    let (log_left_out, log_taken) = ((-rate).ln_1p(), rate.ln());
    let log_integrand = |place: i64| {
        let value = place as f64 * step;
        let shift = value / noise - 0.5 / (noise * noise);
        order * log_sum(log_left_out, log_taken + shift) - value * value / 2.0
    };
    let [first, last] = [-TAILS, order / noise + TAILS].map(|end| (end / step) as i64);
    let logs: Vec<_> = (first..=last).map(log_integrand).collect();
    let peak = logs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = logs.iter().map(|log| (log - peak).exp()).sum();
    peak + (sum * step / TAU.sqrt()).ln()
}

/// That of two numbers, from their logarithms.
fn log_sum(a: f64, b: f64) -> f64 {
    a.max(b) + (-(a - b).abs()).exp().ln_1p()
}

/// The least ε that the `costs` at all orders give, by theorem 21 of Balle et al. (2020).
///
/// It is rounded up to six decimals, so that no rounding error makes it too small.
pub(super) fn epsilon(costs: &[f64], delta: f64) -> f64 {
    let at_order = |(order, cost): (f64, &f64)| {
        cost - (delta.ln() + order.ln()) / (order - 1.0) + ((order - 1.0) / order).ln()
    };
    let least = orders().zip(costs).map(at_order).fold(f64::MAX, f64::min);
    (least.max(0.0) * 1e6).ceil() / 1e6
}
