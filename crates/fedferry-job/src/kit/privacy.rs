//! A site's `privacy.json`.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value as Json;

#[derive(Deserialize)]
pub struct Privacy {
    #[serde(default)]
    scopes: Vec<Scope>,
    pub default_scope: Option<String>,
}

#[derive(Deserialize)]
pub struct Scope {
    pub name: String,
    #[serde(default)]
    pub task_data_filters: Vec<Json>,
    #[serde(default)]
    pub task_result_filters: Vec<Json>,
}

impl Privacy {
    /// The scope that a job asks for, or the default if it names none.
    pub fn scope(&self, asked: &str) -> Result<Option<&Scope>> {
        if self.scopes.is_empty() {
            return Ok(None);
        }
        let name = if asked.is_empty() {
            self.default_scope.as_deref().unwrap_or_default()
        } else {
            asked
        };
        let found = self.scopes.iter().find(|scope| scope.name == name);
        found.map(Some).with_context(|| {
            format!(
                "the privacy scope {asked:?} is not allowed; this site has {:?}",
                self.names()
            )
        })
    }

    pub fn names(&self) -> Vec<&str> {
        self.scopes
            .iter()
            .map(|scope| scope.name.as_str())
            .collect()
    }
}
