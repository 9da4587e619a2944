//! The frame and the small parts that all pages share. maud escapes whatever is put into them.

use fedferry_job::support::{first_line, printable};
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// How every page of ours begins.
pub(super) const BEGINNING: &str =
    r#"<!DOCTYPE html><html lang="en"><head><meta name="generator" content="fedferry">"#;
/// Whatever a page holds, it can then reach nothing but its own server.
const NO_OUTSIDE: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data:";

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
                style { (PreEscaped(include_str!("style.css"))) }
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
                thead { tr { @for heading in headings { th scope="col" { (text(heading.as_ref())) } } } }
                tbody { (rows) }
            }
        }
    }
}

/// A short list of names, with a count of the rest.
pub(super) fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 20;
    let rest = names.len().saturating_sub(SHOWN);
    let shown = names.take(SHOWN).map(|name| text(name)).join(", ");
    if rest > 0 {
        format!("{shown}, and {rest} more")
    } else {
        shown
    }
}
