//! The frame and the small parts that all pages share. maud escapes whatever is put into them.

use fedferry_job::support::{first_line, printable};
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::job::scores::rounded;

/// How every page of ours begins.
pub(super) const BEGINNING: &str =
    r#"<!DOCTYPE html><html lang="en"><head><meta name="generator" content="fedferry">"#;
/// Whatever a page holds, it can then reach nothing but its own server.
const NO_OUTSIDE: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data:";
/// For what is drawn, on a page and in a file of its own.
pub(super) const DRAWING_STYLE: &str = include_str!("drawing/style.css");
/// How many columns fit on A4, beside the one that names the rows.
const COLUMNS_ON_PAPER: usize = 6;
/// A longer word may be broken, so that it leaves room for the numbers on a phone.
const LONGEST_WORD: usize = 15;

/// `extra` stands before `sections`, and is not replaced when the page updates itself.
pub(super) fn whole(title: &str, extra: Markup, sections: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta name="generator" content="fedferry";
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(NO_OUTSIDE);
                link rel="icon" href="data:,";
                title { (text(title)) " · fedferry" }
                style { (PreEscaped(DRAWING_STYLE)) (PreEscaped(include_str!("style.css"))) }
            }
            body { (extra) main { (sections) } }
        }
    };
    page.into_string()
}

/// A user's name or tag: on one line, not too long, and with nothing in it that turns text around.
pub(super) fn text(text: &str) -> String {
    first_line(&printable(text))
}

/// A name in a table.
pub(super) fn name(name: &str) -> Markup {
    let name = text(name);
    let is_long = |word: &str| word.chars().count() > LONGEST_WORD;
    html! { @if name.split(' ').any(is_long) { span.long { (name) } } @else { (name) } }
}

/// A message that was written for a terminal, where commands stand between backticks.
pub(super) fn prose(message: &str) -> Markup {
    if message.matches('`').count() % 2 == 1 {
        return html! { (message) };
    }
    html! {
        @for (place, piece) in message.split('`').enumerate() {
            @if place % 2 == 1 { code { (piece) } } @else { (piece) }
        }
    }
}

pub(super) fn number(value: f64) -> String {
    rounded(value).trim_end_matches(".0").into()
}

/// With site-2 before site-10.
pub(super) fn in_natural_order<T>(
    items: impl IntoIterator<Item = T>,
    name_of: impl Fn(&T) -> &str,
) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by(|a, b| alphanumeric_sort::compare_str(name_of(a), name_of(b)));
    items
}

pub(super) fn capitalised(sentence: &str) -> String {
    let mut chars = sentence.chars();
    chars
        .next()
        .into_iter()
        .flat_map(char::to_uppercase)
        .chain(chars)
        .collect()
}

/// It scrolls sideways where the page is too narrow for it.
pub(super) fn table(headings: &[impl AsRef<str>], rows: Markup) -> Markup {
    html! {
        div.table {
            table {
                thead { tr { @for heading in headings { th scope="col" { (name(heading.as_ref())) } } } }
                tbody { (rows) }
            }
        }
    }
}

/// One of a [`wide_table`].
pub(super) struct Row {
    pub(super) heading: Markup,
    /// Each is a whole `td`.
    pub(super) cells: Vec<Markup>,
    pub(super) stands_out: bool,
}

/// A table with any number of columns, in as many blocks as paper needs. Each block repeats the first column.
pub(super) fn wide_table(headings: &[impl AsRef<str>], rows: &[Row]) -> Markup {
    let Some((first, others)) = headings.split_first() else {
        return html! {};
    };
    let blocks = others.len().div_ceil(COLUMNS_ON_PAPER).max(1);
    let width = others.len().div_ceil(blocks).max(1);
    html! {
        @for (block, headings) in others.chunks(width).enumerate() {
            @let headings = [first].into_iter().chain(headings).collect_vec();
            (table(&headings, html! {
                @for row in rows {
                    tr .marked[row.stands_out] {
                        th scope="row" { (row.heading) }
                        @for cell in row.cells.iter().skip(block * width).take(width) { (cell) }
                    }
                }
            }))
        }
    }
}

/// A short list of names, with a count of the rest.
pub(super) fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 20;
    let rest = names.len().saturating_sub(SHOWN);
    let names = in_natural_order(names, |name| name).into_iter();
    let shown = names.take(SHOWN).map(|name| text(name)).join(", ");
    if rest > 0 {
        format!("{shown}, and {rest} more")
    } else {
        shown
    }
}
