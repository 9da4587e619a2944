//! An axis with round ticks.

const TICKS: f64 = 4.0;

pub(in crate::report) struct Axis {
    least: f64,
    greatest: f64,
    /// Between two ticks.
    step: f64,
}

impl Axis {
    pub(in crate::report) fn over(
        values: impl Iterator<Item = f64> + Clone,
        least_step: f64,
    ) -> Self {
        let mut least = values.clone().fold(f64::MAX, f64::min);
        let mut greatest = values.fold(least, f64::max);
        // Halves cannot overflow.
        if greatest / 2.0 - least / 2.0 <= least.abs() * 1e-9 + 1e-300 {
            let is_whole = least_step > 0.0;
            let mut margin = least.abs() / 100.0;
            if is_whole || least.abs() < 1e-290 {
                margin = margin.max(1.0);
            }
            greatest = (greatest + margin).min(f64::MAX);
            if !is_whole {
                least = (least - margin).max(f64::MIN);
            }
        }
        let rough = greatest / TICKS - least / TICKS;
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .find(|factor| factor * power * 1.3 >= rough)
            .unwrap_or(10.0)
            * power;
        Self {
            least,
            greatest,
            step: step.max(least_step),
        }
    }

    /// From 0 to 1.
    pub(in crate::report) fn place(&self, value: f64) -> f64 {
        (value / 2.0 - self.least / 2.0) / (self.greatest / 2.0 - self.least / 2.0)
    }

    /// Each as its place in percent, and its label.
    pub(in crate::report) fn ticks(&self) -> Vec<(f64, String)> {
        let first = (self.least / self.step).ceil();
        let values =
            (0..3 * TICKS as u32).map(|index| (first + f64::from(index)) * self.step + 0.0);
        let within = values.take_while(|value| self.place(*value) <= 1.0 + 1e-9);
        within
            .map(|value| (100.0 * self.place(value), self.label(value)))
            .collect()
    }

    fn label(&self, value: f64) -> String {
        let largest = self.least.abs().max(self.greatest.abs());
        let last_digit = self.step.log10().floor();
        match value {
            0.0 => "0".into(),
            _ if (1e-3..1e6).contains(&largest) => {
                format!("{value:.*}", (-last_digit).max(0.0) as usize)
            }
            _ => format!(
                "{value:.*e}",
                (value.abs().log10().floor() - last_digit).clamp(0.0, 12.0) as usize
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(values: [f64; 2]) -> Vec<String> {
        let axis = Axis::over(values.into_iter(), 0.0);
        assert!(
            values
                .iter()
                .all(|value| (0.0..=1.0).contains(&axis.place(*value))),
            "{values:?}"
        );
        axis.ticks().into_iter().map(|(_, label)| label).collect()
    }

    #[test]
    fn an_axis_has_round_ticks_for_any_numbers() {
        assert_eq!(labels([0.59, 0.95]), ["0.6", "0.7", "0.8", "0.9"]);
        assert_eq!(labels([-0.4, 2e7]), ["0", "5e6", "1.0e7", "1.5e7", "2.0e7"]);
        for values in [
            [0.0, 0.0],
            [3.0, 3.0],
            [f64::MIN, f64::MAX],
            [f64::MAX; 2],
            [1e-320, 2e-320],
        ] {
            assert!(labels(values).len() >= 2, "{values:?}");
        }
    }
}
