//! A site's images: which one a job runs in, and its hash for the audit record.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use fedferry_admin::{Code, Refusal};
use fedferry_job::kit::LauncherSettings;
use fedferry_job::support::hashes;
use itertools::Itertools;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The image of a job that names none.
const DEFAULT: &str = "default";

/// An image's file, as it was when a job chose it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    /// With no link in it, since one such as `latest.sif` may be turned to another file.
    pub(super) file: PathBuf,
    len: u64,
    written: SystemTime,
}

impl Image {
    /// The Python of every image, on its own PATH.
    pub const PYTHON: &str = "python3";

    pub(super) fn open(name: &str, path: &Path) -> Result<Self> {
        let open = || {
            let file = path.canonicalize()?;
            let about = file.metadata()?;
            ensure!(
                about.is_file(),
                "it is a folder, which has no hash; make one file of it with `apptainer build`"
            );
            Ok(Self {
                name: name.into(),
                file,
                len: about.len(),
                written: about.modified()?,
            })
        };
        open().with_context(|| format!("the site cannot use its image {name}"))
    }

    /// A trainer may start long after its image was hashed.
    pub(super) fn check_is_unchanged(&self) -> Result<()> {
        ensure!(
            Self::open(&self.name, &self.file)? == *self,
            "the site's image {} has changed since the job started; start the job again",
            self.name
        );
        Ok(())
    }
}

/// An image and its SHA-256.
type Hashed = (Image, String);

pub struct Images {
    files: BTreeMap<String, PathBuf>,
    /// By name. Each is locked while its file is read, so that it is read only once.
    hashed: BTreeMap<String, Mutex<Option<Hashed>>>,
}

impl Images {
    /// It begins to hash them, since a large one takes longer than a job's start may.
    pub fn of(settings: &LauncherSettings) -> Arc<Self> {
        let files = settings.confinement().map(|it| it.images.clone());
        let files = files.unwrap_or_default();
        let images = Arc::new(Self {
            hashed: files
                .keys()
                .map(|it| (it.clone(), Mutex::default()))
                .collect(),
            files,
        });
        if !images.is_empty() {
            let images = images.clone();
            std::thread::spawn(move || {
                for (name, file) in &images.files {
                    _ = Image::open(name, file).and_then(|it| images.hash(&it)); // a job that needs it hears why
                }
            });
        }
        images
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// That of a job which has `asked` for one, or not. `None` if its trainer runs in none.
    pub fn choose(&self, asked: Option<&str>) -> Result<Option<Image>> {
        let name = asked.unwrap_or(DEFAULT);
        if let Some(file) = self.files.get(name) {
            return Image::open(name, file).map(Some);
        }
        let names = self.files.keys().join(", ");
        let message = match (asked, self.is_empty()) {
            (None, true) => return Ok(None),
            (None, false) => format!(
                "the site runs trainers only in its images; set image in the job file to one of {names}"
            ),
            (Some(_), true) => format!(
                "the job wants the image {name:.80?}, and the site has no images; its operator can add that under [launcher] in its policy"
            ),
            (Some(_), false) => format!("the site has no image {name:.80?}, only {names}"),
        };
        Err(Refusal::new(Code::Policy, message).into())
    }

    /// Its SHA-256. It blocks.
    pub fn hash(&self, image: &Image) -> Result<String> {
        let unreadable = || anyhow!("the site cannot read its image {}", image.name);
        let mut latest = self.hashed.get(&image.name).ok_or_else(unreadable)?.lock();
        if let Some((_, hash)) = latest.as_ref().filter(|(known, _)| known == image) {
            return Ok(hash.clone());
        }
        let hash = hashes::of_file(&image.file).map_err(|error| {
            tracing::warn!("{error:#}");
            unreadable()
        })?;
        image.check_is_unchanged()?;
        *latest = Some((image.clone(), hash.clone()));
        Ok(hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_the_image_that_it_names_and_the_hash_that_that_has_now() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("torch.sif");
        std::fs::write(&file, "one").unwrap();
        let settings = serde_json::json!({"kind": "apptainer", "images": {"torch": file}});
        let images = Images::of(&serde_json::from_value(settings).unwrap());
        for (asked, words) in [(None, "to one of torch"), (Some("jax"), "only torch")] {
            let error = images.choose(asked).err().unwrap().to_string();
            assert!(error.contains(words), "{error}");
        }
        let first = images.choose(Some("torch")).unwrap().unwrap();
        assert_eq!(images.hash(&first).unwrap(), hashes::of_bytes(b"one"));

        std::fs::write(&file, "other").unwrap();
        assert!(first.check_is_unchanged().is_err());
        let second = images.choose(Some("torch")).unwrap().unwrap();
        assert_eq!(images.hash(&second).unwrap(), hashes::of_bytes(b"other"));
    }
}
