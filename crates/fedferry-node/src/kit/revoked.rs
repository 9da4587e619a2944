//! A kit's revocation list. The kit keeps a copy of the latest that it has seen, so that no list can undo another.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_net::{Revocations, Roots};

use crate::support::files;

pub(super) const REVOKED: &str = "revoked.pem";

#[derive(Clone)]
pub(crate) struct RevocationFile {
    path: PathBuf,
    seen: PathBuf,
    roots: Roots,
}

impl RevocationFile {
    pub(super) fn of_kit(kit: &Path, roots: &Roots) -> Self {
        Self {
            path: kit.join("startup").join(REVOKED),
            seen: kit.join(".fedferry").join(REVOKED),
            roots: roots.clone(),
        }
    }

    /// `None` only if the kit has never had a list.
    pub(crate) fn read(&self) -> Result<Option<Revocations>> {
        let seen = self.read_seen()?;
        if seen.is_none() && self.path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let read = || {
            let text = files::read_text(&self.path)?;
            let list = Revocations::from_pem(text.as_bytes(), &self.roots)?;
            let seen_number = seen.as_ref().map_or(0, Revocations::number);
            ensure!(
                list.number() > seen_number || Some(&list) == seen.as_ref(),
                "it is older than one that this kit has seen: its number is {}, and that one's was {seen_number}",
                list.number()
            );
            Ok((text, list))
        };
        let (text, list) = read().with_context(|| {
            let shown = self.path.display();
            format!("the revocation list {shown} must be the authority's latest; copy that there")
        })?;
        if Some(&list) != seen.as_ref() {
            if let Some(folder) = self.seen.parent() {
                files::create_durable_folder(folder)?;
            }
            files::write_durably(&self.seen, text.as_bytes())?;
        }
        Ok(Some(list))
    }

    fn read_seen(&self) -> Result<Option<Revocations>> {
        if !self.seen.exists() {
            return Ok(None);
        }
        let list = Revocations::from_pem(files::read_text(&self.seen)?.as_bytes(), &self.roots);
        let shown = self.seen.display();
        list.map(Some).with_context(|| {
            format!("cannot use the kit's copy of a revocation list; remove {shown}")
        })
    }
}
