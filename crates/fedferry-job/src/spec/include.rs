//! `app_include`: what goes into the app though it would be left out.

use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::Deserialize;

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
