//! Globs on the whole names of tensors, settings and metrics, and those of `app_include` on paths.

use std::path::Path;

use glob::Pattern;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

use super::keys::{FlatSettings, Setting};

const MAX_PATTERNS: usize = 10_000;
/// More than this is no help to a reader.
const MAX_SUGGESTED: usize = 40;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Patterns(Vec<Pattern>);

impl TryFrom<Vec<String>> for Patterns {
    type Error = String;

    fn try_from(texts: Vec<String>) -> Result<Self, String> {
        if texts.len() > MAX_PATTERNS {
            return Err(format!(
                "it is past the limit of {MAX_PATTERNS} patterns; use * for many names"
            ));
        }
        let read = |text: &String| {
            Pattern::new(text).map_err(|_| {
                format!("{text:?} is no pattern; write one * for any text, and [[] for a bracket")
            })
        };
        texts.iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

impl From<Patterns> for Vec<String> {
    fn from(patterns: Patterns) -> Self {
        patterns.0.iter().map(Pattern::to_string).collect()
    }
}

impl Setting for Patterns {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        into.insert(key.into(), self.to_toml());
    }
}

impl Patterns {
    pub(super) fn unless_empty(&self) -> Option<&Self> {
        Some(self).filter(|it| !it.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }

    pub fn first_without_match(&self, names: &[&str]) -> Option<&str> {
        let unmatched = self
            .0
            .iter()
            .find(|pattern| !names.iter().any(|name| pattern.matches(name)));
        unmatched.map(Pattern::as_str)
    }

    /// As a list in TOML.
    pub(super) fn to_toml(&self) -> String {
        toml::Value::from(Vec::<String>::from(self.clone())).to_string()
    }

    /// These with a few more, which match all of `wanted` and none of `others`. `None` if a few will not do.
    pub(super) fn covering(&self, wanted: &[&str], others: &[&str]) -> Option<Self> {
        let mut covering = self.clone();
        for name in wanted {
            if covering.matches(name) {
                continue;
            }
            if covering.0.len() >= self.0.len() + MAX_SUGGESTED {
                return None;
            }
            let mut candidates = generalisations(name).filter_map(|text| Pattern::new(&text).ok());
            covering.0.push(
                candidates.find(|pattern| !others.iter().any(|other| pattern.matches(other)))?,
            );
        }
        Some(covering)
    }
}

/// Patterns that match `name`, the widest first: the same tensor in every layer, all of its module, and the name alone.
fn generalisations(name: &str) -> impl Iterator<Item = String> {
    let dots: Vec<_> = name.match_indices('.').map(|(index, _)| index).collect();
    let after_layer = dots
        .iter()
        .rfind(|dot| name[..**dot].ends_with(|char: char| char.is_ascii_digit()));
    let in_every_layer = after_layer.map(|dot| format!("*{}", Pattern::escape(&name[*dot..])));
    let modules = dots
        .into_iter()
        .map(|dot| format!("{}*", Pattern::escape(&name[..=dot])));
    in_every_layer
        .into_iter()
        .chain(modules)
        .chain([Pattern::escape(name)])
}

/// A line as in a `.gitignore` at the top of the app. The paths that it is asked about are within the app.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct IncludePattern {
    pub text: String,
    /// With `/` between its parts, and none at its start.
    path: String,
    matcher: Gitignore,
}

impl TryFrom<String> for IncludePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let line = text.trim().replace('\\', "/");
        let line = line
            .strip_prefix("./")
            .map_or(line.clone(), |rest| format!("/{rest}"));
        let unusable = |why: &str| format!("{text:?} is no pattern for app_include: {why}");
        if line.is_empty()
            || line.starts_with(['!', '#'])
            || line.split('/').any(|part| part == "..")
        {
            return Err(unusable(
                "name files within the app, such as \"labels.csv\" or \"data/*.json\"",
            ));
        }
        let mut builder = GitignoreBuilder::new("");
        let matcher = builder
            .add_line(None, &line)
            .and_then(|builder| builder.build());
        Ok(Self {
            matcher: matcher.map_err(|error| unusable(&error.to_string()))?,
            path: line.trim_start_matches('/').into(),
            text,
        })
    }
}

impl IncludePattern {
    pub(crate) fn matches(&self, path: &Path, is_folder: bool) -> bool {
        self.matcher.matched(path, is_folder).is_ignore()
    }

    /// Whether it begins with this very path. Only such a pattern reaches into a folder that is left out, or through a
    /// link that leads outside.
    pub(crate) fn spells_out(&self, path: &Path) -> bool {
        Path::new(&self.path).starts_with(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggestion_covers_what_is_wanted_and_nothing_else() {
        let wanted = [
            "h.0.attn.bias",
            "h.1.attn.bias",
            "head.a",
            "head.b",
            "h.1.mlp.w",
            "odd[*]",
        ];
        let others = ["h.0.attn.c_attn.bias", "h.0.mlp.w", "h.1.mlp.v", "odd"];
        assert_eq!(
            Patterns::default()
                .covering(&wanted, &others)
                .unwrap()
                .to_toml(),
            r#"["*.attn.bias", "head.*", "h.1.mlp.w", "odd[[][*][]]"]"#
        );
    }
}
