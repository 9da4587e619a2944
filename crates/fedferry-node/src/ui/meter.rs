use std::time::{Duration, Instant};

use fedferry_job::support::{Meters, printable};
use fedferry_tensor::Progress;
use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};

use super::terminal::{self, BARS};

/// For the long work of a site or a coordinator.
pub(crate) fn meters() -> Meters {
    Meters::new(|label| {
        let mut meter = Meter::new(label);
        Box::new(move |done, total| meter.show_bytes(done, total))
    })
}

/// For work that a [`Panel`](super::Panel) shows on a terminal.
pub(crate) fn meters_for_log_files() -> Meters {
    if terminal::shows_bars() {
        Meters::default()
    } else {
        meters()
    }
}

/// Shows long work as a bar on a terminal, and as a line now and then elsewhere. Quick work shows nothing.
pub(crate) struct Meter {
    label: String,
    on_terminal: bool,
    due: Instant,
    bar: Option<ProgressBar>,
}

impl Meter {
    const BETWEEN_LINES: Duration = Duration::from_secs(2);

    pub(crate) fn new(label: &str) -> Self {
        let on_terminal = terminal::shows_bars();
        let quiet = if on_terminal {
            Duration::from_millis(100)
        } else {
            Self::BETWEEN_LINES
        };
        Self {
            label: printable(label),
            on_terminal,
            due: Instant::now() + quiet,
            bar: None,
        }
    }

    pub(crate) fn show(&mut self, progress: Progress) {
        self.show_bytes(progress.done, progress.total);
    }

    /// A `total` of 0 is one that is not known.
    pub(crate) fn show_bytes(&mut self, done: u64, total: u64) {
        if Instant::now() < self.due {
            return;
        }
        if !self.on_terminal {
            self.due = Instant::now() + Self::BETWEEN_LINES;
            let of = if total > 0 {
                format!("of {}", DecimalBytes(total))
            } else {
                "so far".into()
            };
            return tracing::info!("{}: {} {of}", self.label, DecimalBytes(done));
        }
        let bar = self.bar.get_or_insert_with(|| {
            let template = match total {
                0 => "{msg} {decimal_bytes} {decimal_bytes_per_sec}",
                _ => {
                    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec}"
                }
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            BARS.add(
                ProgressBar::no_length()
                    .with_style(style)
                    .with_message(self.label.clone()),
            )
        });
        bar.set_length(total);
        bar.set_position(done);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
            BARS.remove(bar);
        }
    }
}
