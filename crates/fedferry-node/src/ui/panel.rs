use indicatif::{ProgressBar, ProgressStyle};

use super::terminal::{self, BARS};

/// Lines at the foot of a terminal that are redrawn in place, below the log.
pub(crate) struct Panel(Vec<ProgressBar>);

impl Panel {
    /// `None` unless the log goes to a terminal.
    pub(crate) fn open() -> Option<Self> {
        terminal::shows_bars().then_some(Self(Vec::new()))
    }

    pub(crate) fn show(&mut self, lines: Vec<String>) {
        self.shorten(lines.len());
        while self.0.len() < lines.len() {
            let cut_to_width = ProgressStyle::with_template("{wide_msg}")
                .unwrap_or_else(|_| ProgressStyle::default_spinner());
            self.0
                .push(BARS.add(ProgressBar::no_length().with_style(cut_to_width)));
        }
        for (bar, line) in self.0.iter().zip(lines) {
            bar.set_message(line);
        }
        // Bars are drawn at a limited rate, which the first lines may have used up.
        if let Some(bar) = self.0.last() {
            bar.force_draw();
        }
    }

    fn shorten(&mut self, len: usize) {
        for bar in self.0.drain(len.min(self.0.len())..) {
            bar.finish_and_clear();
            BARS.remove(&bar);
        }
    }
}

impl Drop for Panel {
    fn drop(&mut self) {
        self.shorten(0);
    }
}
