//! What is drawn, as SVG for a page or for a file of its own.

mod axis;
mod chart;
mod line;

use maud::{Markup, PreEscaped, html};

use super::document::{DRAWING_STYLE, text};

pub(super) use axis::Axis;
pub(super) use chart::{Chart, Mark};
pub(super) use line::{Line, STYLES, Style};

/// How every file of ours begins.
pub(super) const BEGINNING: &str = r#"<svg class="drawing fedferry" "#;

/// One of a fixed size.
pub(super) struct Drawing {
    /// That of its file, or its id on a page.
    pub(super) name: String,
    pub(super) title: String,
    pub(super) note: String,
    pub(super) width: f64,
    pub(super) height: f64,
    pub(super) shapes: Markup,
}

impl Drawing {
    fn view_box(&self) -> String {
        format!("0 0 {} {}", self.width, self.height)
    }

    pub(super) fn on_page(&self) -> Markup {
        html! {
            figure id=(self.name) {
                figcaption { (text(&self.title)) @if !self.note.is_empty() { small { (self.note) } } }
                div.table { svg.drawing role="img" aria-label=(text(&self.title)) viewBox=(self.view_box()) { (self.shapes) } }
            }
        }
    }

    pub(super) fn as_file(&self) -> String {
        let file = html! {
            svg class="drawing fedferry" xmlns="http://www.w3.org/2000/svg" width=(self.width) height=(self.height) viewBox=(self.view_box()) {
                title { (text(&self.title)) }
                desc { (self.note) }
                style { (PreEscaped(DRAWING_STYLE)) }
                (self.shapes)
            }
        };
        file.into_string() + "\n"
    }
}
