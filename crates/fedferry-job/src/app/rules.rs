//! Which files stay out of an app, and why.

use std::collections::HashMap;
use std::fmt;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

use super::{SIGNATURES, SIGNER};
use crate::spec::JobSpec;
use crate::support::files;

/// A file up to this size is looked into, whatever its name, in case it is a copy of a job file.
const MAX_COPY: u64 = 256 << 10;
const GITIGNORE: &str = ".gitignore";
const REPOSITORY: &str = ".git";
const BACKUP_ENDINGS: [&str; 7] = ["~", ".bak", ".backup", ".old", ".orig", ".swp", ".swo"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Why {
    /// Behind a link that leads out of the app.
    Outside,
    Ignored,
    Hidden,
    Backup,
    JobFile,
    Cache,
    /// No site may see another's settings.
    SiteSettings,
    /// What `[site_datasets]` names.
    Dataset,
    Output,
    /// It runs at the coordinator.
    Workflow,
    /// Git's own folder, and names that an approval's hash passes over.
    Reserved,
}

impl Why {
    /// Whether `app_include` can send it all the same.
    pub fn can_be_overruled(self) -> bool {
        self < Self::SiteSettings
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Outside => "behind a link that leads outside",
            Self::Ignored => "named in a .gitignore",
            Self::Hidden => "hidden",
            Self::Backup => "a backup",
            Self::JobFile => "a job file",
            Self::Cache => "Python's cache",
            Self::SiteSettings => {
                "a job file with [site_config] or [site_datasets], which never goes"
            }
            Self::Dataset => "a site's dataset, which never goes",
            Self::Output => "an output folder, which never goes",
            Self::Workflow => "the workflow's script, which never goes",
            Self::Reserved => "Git's or NVFlare's own, which never goes",
        })
    }
}

/// Its paths are absolute.
pub(super) struct Rules<'a> {
    /// With no links in it, as `app` has none.
    job_file: Option<PathBuf>,
    script: Option<PathBuf>,
    datasets: Vec<PathBuf>,
    is_output: &'a dyn Fn(&Path) -> bool,
    app: PathBuf,
    /// The highest folder whose `.gitignore` counts.
    top: PathBuf,
    /// By folder.
    gitignores: HashMap<PathBuf, Gitignore>,
}

impl<'a> Rules<'a> {
    pub(super) fn new(
        app: &Path,
        job: &JobSpec,
        is_output: &'a dyn Fn(&Path) -> bool,
    ) -> Result<Self> {
        let script = job.script()?.map(|name| app.join(name).canonicalize());
        let mut datasets = Vec::new();
        for site in job.site_datasets.keys() {
            let of_site = job.datasets_of(site)?;
            datasets.extend(of_site.iter().flat_map(|(_, it)| it.path.canonicalize()));
        }
        Ok(Self {
            datasets,
            job_file: job.file.canonicalize().ok(),
            script: script.transpose()?,
            is_output,
            app: app.into(),
            top: top_above(app).into(),
            gitignores: HashMap::new(),
        })
    }

    /// Why `path` stays. If it leads to another place in the app, that must not stay either.
    pub(super) fn why(&mut self, path: &Path) -> Result<Option<Why>> {
        let mut why = self.why_by_itself(path)?;
        // A link that leads nowhere is reported if it is to go.
        let real = path.canonicalize().unwrap_or(path.into());
        if real != path {
            let app = self.app.clone();
            let within = |part: &&Path| part.starts_with(&app) && *part != app;
            for part in real.ancestors().take_while(within) {
                why = why.max(self.why_by_itself(part)?);
            }
            why = why.max(self.as_job_file(&real)?);
        }
        Ok(why)
    }

    /// Of several reasons, the one that is hardest to overrule.
    fn why_by_itself(&mut self, path: &Path) -> Result<Option<Why>> {
        let name = files::name_of(path);
        if [REPOSITORY, SIGNATURES, SIGNER].contains(&name.as_str()) {
            return Ok(Some(Why::Reserved));
        }
        if (self.is_output)(path) {
            return Ok(Some(Why::Output));
        }
        if self.script.is_some() && path.canonicalize().ok() == self.script {
            return Ok(Some(Why::Workflow));
        }
        let is_dataset = |real: PathBuf| self.datasets.contains(&real);
        if !self.datasets.is_empty() && path.canonicalize().is_ok_and(is_dataset) {
            return Ok(Some(Why::Dataset));
        }
        let by_name = match name.as_str() {
            "__pycache__" => Some(Why::Cache),
            name if is_backup(name) => Some(Why::Backup),
            name if name.starts_with('.') => Some(Why::Hidden),
            _ => self.is_ignored(path)?.then_some(Why::Ignored),
        };
        Ok(by_name.max(self.as_job_file(path)?))
    }

    fn as_job_file(&self, path: &Path) -> Result<Option<Why>> {
        let is_this_job = self.job_file.as_deref() == Some(path);
        let is_named_so = is_this_job || files::name_of(path).to_lowercase().contains(".toml");
        let may_be_one =
            |about: Metadata| about.is_file() && (is_named_so || about.len() <= MAX_COPY);
        if !path.metadata().is_ok_and(may_be_one) {
            return Ok(None); // what cannot be looked at cannot be packed either
        }
        let text = files::read_text_start(path)?;
        // Lines also show a job file that is half edited. A script may have such lines, and is no TOML.
        let is_job = is_this_job
            || (has_lines_of_a_job(&text) && (is_named_so || text.parse::<toml::Table>().is_ok()));
        Ok(match is_job {
            true if text.contains("site_config") || text.contains("site_datasets") => {
                Some(Why::SiteSettings)
            }
            true => Some(Why::JobFile),
            false => None,
        })
    }

    /// As in Git, the nearest `.gitignore` that says anything of it decides.
    fn is_ignored(&mut self, path: &Path) -> Result<bool> {
        let is_folder = path.is_dir();
        let above = path.ancestors().skip(1);
        for folder in above.take_while(|folder| folder.starts_with(&self.top)) {
            if !self.gitignores.contains_key(folder) {
                self.gitignores
                    .insert(folder.into(), read_gitignore(folder)?);
            }
            let verdict = self.gitignores[folder].matched(path, is_folder);
            if !verdict.is_none() {
                return Ok(verdict.is_ignore());
            }
        }
        Ok(false)
    }
}

fn has_lines_of_a_job(text: &str) -> bool {
    let starts = text.split(['\n', '\r']).filter_map(|line| {
        let mut words = line.split(|char: char| !char.is_alphanumeric() && !"_#".contains(char));
        words.find(|word| !word.is_empty())
    });
    let starts: Vec<_> = starts.collect();
    let has = |key| starts.contains(&key);
    has("name") && has("sites") && (has("trainer") || has("analysis"))
}

/// The root of the app's repository, if any, and never the home folder: a `.gitignore` there is the user's global one.
fn top_above(app: &Path) -> &Path {
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    let is_personal = |folder: &Path| home.as_ref().is_some_and(|home| home.starts_with(folder));
    let mut top = app;
    while let Some(above) = top.parent()
        && !top.join(REPOSITORY).exists()
        && !is_personal(above)
    {
        top = above;
    }
    top
}

fn read_gitignore(folder: &Path) -> Result<Gitignore> {
    let path = folder.join(GITIGNORE);
    let mut builder = GitignoreBuilder::new(folder);
    if files::is_there(&path)? {
        for (index, line) in files::read_toml_text(&path)?.lines().enumerate() {
            let place = || format!("cannot use line {} of {}", index + 1, path.display());
            builder.add_line(None, line).with_context(place)?;
        }
    }
    builder
        .build()
        .with_context(|| format!("cannot use {}", path.display()))
}

fn is_backup(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_emacs_draft = name.starts_with('#') && name.ends_with('#');
    is_emacs_draft || BACKUP_ENDINGS.iter().any(|ending| name.ends_with(ending))
}
