//! How a path leads to its file.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// As many as Linux follows for one path.
const MAX_LINKS: usize = 40;

/// None of its places has a link in it.
pub(crate) struct Way {
    /// Where it ends.
    pub(crate) real: PathBuf,
    /// The place of each link that it follows, and what that link holds.
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
    /// The folders in which it looks up a name. Whoever can write in one of them can turn it.
    pub(crate) folders: Vec<PathBuf>,
}

impl Way {
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        let mut way = Self {
            real: path.canonicalize()?,
            links: Vec::new(),
            folders: Vec::new(),
        };
        let mut path = path.to_owned();
        for _ in 0..=MAX_LINKS {
            let folders = path.ancestors().skip(1).flat_map(Path::canonicalize);
            way.folders.extend(folders);
            let Some(link) = path.ancestors().filter(|it| it.is_symlink()).last() else {
                break;
            };
            let folder = link.parent().unwrap_or(link).canonicalize()?;
            let place = folder.join(link.file_name().unwrap_or_default());
            let target = fs::read_link(link)?;
            let rest = path.components().skip(link.components().count());
            path = folder.join(&target).components().chain(rest).collect();
            way.links.push((place, target));
        }
        Ok(way)
    }
}
