//! An update of the live page, without the tables and charts that its reader has already.
//!
//! Users' text is escaped, so the tags that are looked for here can only be ours.

/// Charts wait for a later update once it has this many bytes. Tables never do, since the text around them must agree.
const BUDGET: usize = 20_000;
const HASH_DIGITS: usize = 10;

pub(super) struct Reader<'a> {
    /// The hashes of the parts that it shows, between dashes.
    pub(super) has: &'a str,
    /// It counts the updates, so that each chart gets its turn.
    pub(super) turn: usize,
    /// Whether no later update may come.
    pub(super) takes_all: bool,
}

/// A table, a figure, or what stands between them.
struct Part<'a> {
    tag: Option<&'static str>,
    html: &'a str,
}

impl Part<'_> {
    fn hash(&self) -> String {
        blake3::hash(self.html.as_bytes()).to_hex()[..HASH_DIGITS].into()
    }

    fn is_known_to(&self, reader: &Reader<'_>) -> bool {
        self.tag.is_some() && reader.has.contains(&self.hash())
    }

    fn whole(&self) -> String {
        match self.tag {
            Some(tag) => format!(
                r#"<{tag} data-hash="{}"{}"#,
                self.hash(),
                &self.html[1 + tag.len()..]
            ),
            None => self.html.into(),
        }
    }

    /// Its opening tag alone, by which the reader finds its own copy.
    fn stand_in(&self) -> String {
        let tag = self.tag.unwrap_or_default();
        let opening = self.html.split('>').next().unwrap_or_default();
        format!(r#"{opening} data-kept="{}"></{tag}>"#, self.hash())
    }
}

fn parts_of(mut html: &str) -> Vec<Part<'_>> {
    let mut parts = Vec::new();
    loop {
        let starts = ["figure", "table"].map(|tag| Some((html.find(&format!("<{tag}"))?, tag)));
        let next = starts.into_iter().flatten().min().and_then(|(start, tag)| {
            let closing = format!("</{tag}>");
            Some((
                start,
                start + html[start..].find(&closing)? + closing.len(),
                tag,
            ))
        });
        let Some((start, end, tag)) = next else {
            parts.push(Part { tag: None, html });
            return parts;
        };
        parts.push(Part {
            tag: None,
            html: &html[..start],
        });
        parts.push(Part {
            tag: Some(tag),
            html: &html[start..end],
        });
        html = &html[end..];
    }
}

pub(super) fn for_reader(sections: &str, reader: &Reader<'_>) -> String {
    let parts = parts_of(sections);
    let mut sent = Vec::new();
    let mut changed_charts = Vec::new();
    for (place, part) in parts.iter().enumerate() {
        if part.is_known_to(reader) {
            sent.push(part.stand_in());
        } else if part.tag == Some("figure") && !reader.takes_all {
            changed_charts.push(place);
            sent.push(part.stand_in());
        } else {
            sent.push(part.whole());
        }
    }
    let first = reader.turn.checked_rem(changed_charts.len()).unwrap_or(0);
    changed_charts.rotate_left(first);
    let mut bytes: usize = sent.iter().map(String::len).sum();
    for (count, place) in changed_charts.into_iter().enumerate() {
        if count == 0 || bytes + parts[place].html.len() <= BUDGET {
            bytes += parts[place].html.len();
            sent[place] = parts[place].whole();
        }
    }
    sent.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_are_small_and_bring_every_chart_once() {
        let chart = |id| format!(r#"<figure id="{id}">{}</figure>"#, "x".repeat(9_000));
        let page = format!(
            "<p>now</p><table>1</table>{}",
            String::from_iter((0..9).map(chart))
        );
        let mut has = String::new();
        for turn in 0..5 {
            let update = for_reader(
                &page,
                &Reader {
                    has: &has,
                    turn,
                    takes_all: false,
                },
            );
            assert!(update.len() <= BUDGET && update.starts_with("<p>now</p><table data-"));
            has.extend(
                update
                    .split("data-hash=\"")
                    .skip(1)
                    .map(|it| &it[..HASH_DIGITS]),
            );
        }
        assert_eq!(has.len(), 10 * HASH_DIGITS);
    }
}
