//! Progress bars, the panel, and what they share with log lines, since all go to stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use fedferry_job::support::{Meters, printable};
use fedferry_tensor::Progress;
use indicatif::{DecimalBytes, MultiProgress, ProgressBar, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static FORMAT: OnceLock<LogFormat> = OnceLock::new();
static IS_LEFT_ALONE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

pub(super) fn set_format(format: LogFormat) {
    FORMAT.get_or_init(|| format);
}

pub(super) fn format() -> LogFormat {
    FORMAT.get().copied().unwrap_or_default()
}

/// From now on nothing is redrawn, since a debugger has the terminal.
pub(crate) fn leave_terminal_alone() {
    IS_LEFT_ALONE.store(true, Ordering::Relaxed);
}

fn shows_bars() -> bool {
    let is_ours = io::stderr().is_terminal() && !IS_LEFT_ALONE.load(Ordering::Relaxed);
    is_ours && format() == LogFormat::Text
}

/// Writes a log line above any progress bars.
pub(super) fn write(line: &str) {
    // There is nowhere to report that stderr cannot be written.
    _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
}

/// A bar that is shown until it is dropped.
struct Bar(ProgressBar);

impl Bar {
    fn new(template: &str, message: String) -> Self {
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::no_length().with_style(style);
        Self(BARS.add(bar.with_message(message)))
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        BARS.remove(&self.0);
    }
}

/// Lines at the foot of a terminal that are redrawn in place, below the log.
pub(crate) struct Panel(Vec<Bar>);

impl Panel {
    /// `None` unless the log goes to a terminal.
    pub(crate) fn open() -> Option<Self> {
        shows_bars().then_some(Self(Vec::new()))
    }

    pub(crate) fn show(&mut self, lines: Vec<String>) {
        let cut_to_width = || Bar::new("{wide_msg}", String::new());
        self.0.resize_with(lines.len(), cut_to_width);
        for (Bar(bar), line) in self.0.iter().zip(lines) {
            bar.set_message(line);
        }
        // Bars are drawn at a limited rate, which the first lines may have used up.
        if let Some(Bar(bar)) = self.0.last() {
            bar.force_draw();
        }
    }
}

/// For the long work of a site or a coordinator.
pub(crate) fn meters() -> Meters {
    Meters::new(|label| {
        let mut meter = Meter::new(label);
        Box::new(move |done, total| meter.show_bytes(done, total))
    })
}

/// For work that a [`Panel`](super::Panel) shows on a terminal.
pub(crate) fn meters_for_log_files() -> Meters {
    if shows_bars() {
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
    bar: Option<Bar>,
}

impl Meter {
    const BETWEEN_LINES: Duration = Duration::from_secs(2);

    pub(crate) fn new(label: &str) -> Self {
        let on_terminal = shows_bars();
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
        let Bar(bar) = self.bar.get_or_insert_with(|| {
            let template = match total {
                0 => "{msg} {decimal_bytes} {decimal_bytes_per_sec}",
                _ => {
                    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec}"
                }
            };
            Bar::new(template, self.label.clone())
        });
        bar.set_length(total);
        bar.set_position(done);
    }
}
