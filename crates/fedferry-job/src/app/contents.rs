//! Which files of a folder go into its app.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::rules::{Rules, Why};
use super::{MAX_DEPTH, MAX_ENTRIES};
use crate::kit::REGISTER;
use crate::spec::{IncludePattern, JobSpec};
use crate::support::files;

/// An app travels in one frame.
const MAX_BYTES: u64 = 200 << 20;
/// Those of an app's own settings and folders.
const OWN_ENTRIES: usize = 3;

/// Each name is a path within the app, and they come in order.
#[derive(Default)]
pub struct Contents {
    pub(super) folders: Vec<String>,
    pub files: Vec<AppFile>,
    pub left_out: Vec<Omitted>,
}

pub struct AppFile {
    pub name: String,
    pub(super) path: PathBuf,
    pub(super) is_executable: bool,
}

/// A file, or a folder with all that it holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Omitted {
    pub name: String,
    pub why: Why,
}

impl Contents {
    /// It reads only what may be a job file, so an app that is past a limit is refused at once.
    pub fn of(job: &JobSpec, is_output: &dyn Fn(&Path) -> bool) -> Result<Self> {
        let Some(folder) = &job.app else {
            return Ok(Self::default());
        };
        let list = || {
            let app = folder.canonicalize()?;
            let mut lister = Lister {
                rules: Rules::new(&app, job, is_output)?,
                app,
                contents: Self::default(),
                used_patterns: BTreeSet::new(),
                bytes: 0,
            };
            let scope = Scope {
                patterns: job.app_include.iter().collect(),
                folder: Standing::Goes,
            };
            lister.add_folder(Path::new(""), &scope)?;
            let is_idle = |pattern: &&IncludePattern| !lister.used_patterns.contains(&pattern.text);
            if let Some(IncludePattern { text, .. }) = job.app_include.iter().find(is_idle) {
                bail!(
                    "{text:?} in app_include matches nothing that can go. Within a folder that is left out, a pattern must begin with that folder's path; output folders, datasets, the workflow's script and job files with [site_config] or [site_datasets] never go"
                );
            }
            Ok(lister.contents)
        };
        list().with_context(|| format!("cannot pack the app {}", folder.display()))
    }
}

/// What holds within one folder.
struct Scope<'a> {
    patterns: Vec<&'a IncludePattern>,
    folder: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Goes,
    /// A pattern matches it, so no `.gitignore` counts within it.
    IsIncluded,
    /// But for what a pattern matches within it.
    Stays(Why),
}

struct Lister<'a> {
    /// With no links in it.
    app: PathBuf,
    rules: Rules<'a>,
    contents: Contents,
    used_patterns: BTreeSet<String>,
    bytes: u64,
}

impl Lister<'_> {
    fn add_folder(&mut self, within: &Path, scope: &Scope<'_>) -> Result<()> {
        ensure!(
            within.iter().count() + 1 < MAX_DEPTH,
            "its folders nest deeper than {MAX_DEPTH}; does a link lead in a circle?"
        );
        let folder = self.app.join(within);
        let paths = files::list(&folder)?;
        check_holds_no_key(&folder, &paths)?;
        for name in paths.iter().filter_map(|path| path.file_name()) {
            self.add_entry(&within.join(name), scope)?;
        }
        Ok(())
    }

    fn add_entry(&mut self, within: &Path, scope: &Scope<'_>) -> Result<()> {
        let path = self.app.join(within);
        let is_folder = path.is_dir();
        let mut inner = Scope {
            folder: self.standing_of(within, is_folder, scope)?,
            patterns: scope.patterns.clone(),
        };
        let patterns = &mut inner.patterns;
        if let Standing::Stays(why) = inner.folder {
            patterns.retain(|pattern| pattern.spells_out(within));
            if !is_folder || patterns.is_empty() || !why.can_be_overruled() {
                let name = within.to_string_lossy().into_owned();
                self.contents.left_out.push(Omitted { name, why });
                return Ok(());
            }
        }

        let name = within.to_str().filter(|name| !name.contains('\\'));
        let name = name
            .with_context(|| format!("rename {path:?}: a name must be UTF-8, with no backslash"))?;
        let shown = path.display();
        let about = fs::metadata(&path).with_context(|| format!("cannot read {shown}"))?;
        // A site takes no links, so what a link leads to goes in its place.
        if path.is_symlink() && !path.canonicalize()?.starts_with(&self.app) {
            patterns.retain(|pattern| pattern.spells_out(within));
            ensure!(
                !patterns.is_empty(),
                "{name} is a link to {}, which is outside it. To send that to every site, put {name:?} into app_include; to leave it out, put it into a .gitignore",
                path.canonicalize()?.display()
            );
            if !patterns.iter().any(|it| it.matches(within, is_folder)) {
                inner.folder = Standing::Stays(Why::Outside);
            }
        }
        self.bytes += about.len();
        let entries = OWN_ENTRIES + self.contents.files.len() + self.contents.folders.len();
        ensure!(
            self.bytes <= MAX_BYTES && entries < MAX_ENTRIES,
            "with {shown} it is past the limit of {} MiB or {MAX_ENTRIES} files; keep models and data outside it",
            MAX_BYTES >> 20
        );
        if is_folder {
            self.contents.folders.push(name.into());
            return self.add_folder(within, &inner);
        }
        ensure!(about.is_file(), "{shown} is neither a file nor a folder");
        self.contents.files.push(AppFile {
            name: name.into(),
            is_executable: about.permissions().mode() & 0o100 != 0,
            path,
        });
        Ok(())
    }

    fn standing_of(
        &mut self,
        within: &Path,
        is_folder: bool,
        scope: &Scope<'_>,
    ) -> Result<Standing> {
        let why = self.rules.why(&self.app.join(within))?;
        if let Some(why) = why.filter(|why| !why.can_be_overruled()) {
            return Ok(Standing::Stays(why));
        }
        let mut is_matched = false;
        for pattern in &scope.patterns {
            if pattern.matches(within, is_folder) {
                self.used_patterns.insert(pattern.text.clone());
                is_matched = true;
            }
        }
        Ok(match (scope.folder, why) {
            _ if is_matched => Standing::IsIncluded,
            (Standing::IsIncluded, None | Some(Why::Ignored)) => Standing::IsIncluded,
            (_, Some(why)) => Standing::Stays(why),
            (as_its_folder, None) => as_its_folder,
        })
    }
}

fn check_holds_no_key(folder: &Path, paths: &[PathBuf]) -> Result<()> {
    let is_kit = ["fed_server.json", "fed_client.json", "fed_admin.json"]
        .iter()
        .any(|name| folder.join(name).exists());
    // A kit that waits for its certificate has only its key.
    let is_kit = is_kit || folder.ends_with("startup");
    let has_key = paths
        .iter()
        .any(|path| path.extension() == Some("key".as_ref()));
    ensure!(
        !(is_kit && has_key),
        "{} belongs to a kit, whose private key would go to every site; keep kits outside the app",
        folder.display()
    );
    ensure!(
        !(folder.join(REGISTER).exists() && folder.join("root.key").exists()),
        "{} holds the federation's root key, which would go to every site; keep it outside the app",
        folder.display()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_files_are_refused_before_any_is_read() {
        let folder = tempfile::tempdir().unwrap();
        for name in 0..=MAX_ENTRIES {
            fs::write(folder.path().join(name.to_string()), "").unwrap();
        }
        let job = JobSpec {
            app: Some(folder.path().into()),
            ..JobSpec::default()
        };
        let error = Contents::of(&job, &|_| false).err().unwrap();
        assert!(format!("{error:#}").contains("50000 files"), "{error}");
    }
}
