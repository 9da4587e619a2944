//! What the user sees: logs and progress on stderr, results on stdout.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use fedferry_tensor::Progress;
use indicatif::{DecimalBytes, MultiProgress, ProgressBar, ProgressStyle};
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::lock;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static LEVEL: Mutex<Level> = Mutex::new(Level::INFO);

/// A command's result, for people and for programs.
pub(crate) struct Summary {
    pub(crate) text: String,
    pub(crate) json: serde_json::Value,
}

impl Summary {
    pub(crate) fn print(self, json: bool) -> ExitCode {
        let text = if json { self.json.to_string() } else { self.text };
        match if text.is_empty() { Ok(()) } else { writeln!(io::stdout(), "{text}") } {
            // A reader such as `head` may stop early.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                tracing::error!("cannot write the result: {error}");
                ExitCode::FAILURE
            }
            _ => ExitCode::SUCCESS,
        }
    }
}

/// Text from a file or a peer, with its control characters spelt out so that it cannot steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    // Some viewers also break lines at the first two of these, and the others turn text around.
    let steers = |char: char| char.is_control() || matches!(char, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|char| if steers(char) { char.escape_default().to_string() } else { char.into() }).collect()
}

pub(crate) fn start_logging() {
    tracing_subscriber::registry().with(Lines).init();
}

/// Takes the levels and modes of NVFlare's logs.
pub(crate) fn set_log_level(name: &str) -> anyhow::Result<()> {
    *lock(&LEVEL) = match name.trim().to_lowercase().as_str() {
        "debug" | "verbose" | "notset" | "0" | "10" => Level::DEBUG,
        "info" | "full" | "concise" | "msg_only" | "reload" | "20" => Level::INFO,
        "warning" | "warn" | "30" => Level::WARN,
        "error" | "critical" | "40" | "50" => Level::ERROR,
        _ => anyhow::bail!("{name:?} is not a log level; use debug, info, warning or error"),
    };
    Ok(())
}

struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if metadata.target().starts_with("fedferry") { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= *lock(&LEVEL) && metadata.target().starts_with("fedferry")
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| _ = write!(message, "{value:?}"));
        let label = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        // Further lines are indented, so that quoted text cannot pass for a log line.
        let message = message.lines().map(printable).collect::<Vec<_>>().join("\n           ");
        let now = time::OffsetDateTime::now_utc();
        let line = format!("{:02}:{:02}:{:02}Z  {label}{message}\n", now.hour(), now.minute(), now.second());
        BARS.suspend(|| _ = io::stderr().write_all(line.as_bytes()));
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
        let on_terminal = io::stderr().is_terminal();
        let quiet = if on_terminal { Duration::from_millis(100) } else { Self::BETWEEN_LINES };
        Self { label: printable(label), on_terminal, due: Instant::now() + quiet, bar: None }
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
            let of = if total > 0 { format!("of {}", DecimalBytes(total)) } else { "so far".into() };
            return tracing::info!("{}: {} {of}", self.label, DecimalBytes(done));
        }
        let bar = self.bar.get_or_insert_with(|| {
            let template = match total {
                0 => "{msg} {decimal_bytes} {decimal_bytes_per_sec}",
                _ => "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec}",
            };
            let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
            BARS.add(ProgressBar::no_length().with_style(style).with_message(self.label.clone()))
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
