use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::blocks::for_each_block;
use crate::model::{Feed, Source};
use crate::{Error, Growing, Layout, Model, Progress};

/// While a file that is to be durable is filled, the disk gets what there is of it each time that this much is new.
pub(crate) const SYNC_EVERY: u64 = 32 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    Synced,
    Unsynced,
}

/// Writes a safetensors file, which gets its name only once it is whole. Dropping it unfinished leaves nothing behind.
#[derive(Debug)]
pub struct ModelWriter {
    pub(crate) file: File,
    /// The file's name meanwhile, unless it never gets one.
    draft: Option<TempPath>,
    path: PathBuf,
    pub(crate) layout: Layout,
    pub(crate) written: u64,
    /// If the file is read while it is filled.
    feed: Option<Feed>,
}

impl ModelWriter {
    /// Starts a file, if the disk has room for it.
    pub fn create(path: &Path, layout: Layout) -> Result<Self, Error> {
        let folder = check_place(path)?;
        check_room(folder, path, layout.data_start() + layout.data_len())?;
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(".fedferry-")
            .suffix(".partial")
            .permissions(Permissions::from_mode(0o666));
        let (file, draft) = builder
            .tempfile_in(folder)
            .map_err(|error| Error::write(path, error.kind()))?
            .into_parts();
        Self::over(file, Some(draft), path, layout, 0)
    }

    /// As [`create`](Self::create), in the file `spare` if there is one and that is its only name. Nothing may still be
    /// reading it. Writing over a file is much quicker than having the system find pages for a new one.
    pub fn recycle(spare: &Path, path: &Path, layout: Layout) -> Result<Self, Error> {
        let open = || {
            let file = File::options().read(true).write(true).open(spare).ok()?;
            Some((
                file.metadata().ok()?.len(),
                file,
                TempPath::try_from_path(spare).ok()?,
            ))
        };
        let Some((len, file, draft)) = is_only_name(spare).then(open).flatten() else {
            return Self::create(path, layout);
        };
        check_room(
            check_place(path)?,
            path,
            (layout.data_start() + layout.data_len()).saturating_sub(len),
        )?;
        Self::over(file, Some(draft), path, layout, 0)
    }

    /// Goes on in `file`, which has `written` bytes of data.
    pub(crate) fn over(
        file: File,
        draft: Option<TempPath>,
        path: &Path,
        layout: Layout,
        written: u64,
    ) -> Result<Self, Error> {
        let trim = |()| {
            file.set_len(
                file.metadata()?
                    .len()
                    .min(layout.data_start() + layout.data_len()),
            )
        };
        let start = file.write_all_at(&layout.file_start(), 0).and_then(trim);
        start.map_err(|error| Error::write(path, error))?;
        Ok(Self {
            file,
            draft,
            path: path.into(),
            layout,
            written,
            feed: None,
        })
    }

    /// A model that reads the file as it is, whatever has been written.
    pub(crate) fn reader(&self) -> Result<Model, Error> {
        let file = self.file.try_clone();
        let file = file.map_err(|error| Error::write(&self.path, error))?;
        let layout = self.layout.clone();
        let source = Source::own(file, &self.path);
        Ok(Model::within(source, layout.data_start(), layout))
    }

    /// The model that [`fill`](Self::fill) is about to write.
    pub(crate) fn grow(&mut self) -> Result<Growing, Error> {
        let feed = self.feed.insert(Feed::new(self.reader()?));
        Ok(feed.growing().clone())
    }

    /// Another file on the same disk, which has no name.
    #[cfg(feature = "net")]
    pub(crate) fn scratch(&self) -> Result<(File, PathBuf), Error> {
        let folder = folder_of(&self.path);
        let file = tempfile::tempfile_in(folder).map_err(|error| Error::write(folder, error))?;
        Ok((file, folder.into()))
    }

    /// Adds the next bytes of data. Tensors follow each other in the order of [`Layout::tensors`].
    pub fn write(&mut self, data: &[u8]) -> Result<(), Error> {
        self.write_at(self.written, data)
    }

    /// Writes over data, or adds to it, leaving no gap.
    pub(crate) fn write_at(&mut self, offset: u64, data: &[u8]) -> Result<(), Error> {
        let end = offset + data.len() as u64;
        if offset > self.written || end > self.layout.data_len() {
            return Err(Error::write(
                &self.path,
                format!(
                    "its layout has room for {} bytes of data",
                    self.layout.data_len()
                ),
            ));
        }
        let position = self.layout.data_start() + offset;
        self.file
            .write_all_at(data, position)
            .map_err(|error| Error::write(&self.path, error))?;
        self.written = self.written.max(end);
        Ok(())
    }

    /// Writes data anywhere. Once the caller has written each byte, it says so with [`Self::set_whole`].
    pub(crate) fn write_scattered(&self, offset: u64, data: &[u8]) -> Result<(), Error> {
        self.file
            .write_all_at(data, self.layout.data_start() + offset)
            .map_err(|error| Error::write(&self.path, error))
    }

    pub(crate) fn set_whole(&mut self) {
        self.written = self.layout.data_len();
    }

    /// Writes all the data, on several threads. Each gets a function from `maker`, which makes the block at an offset.
    /// `go_on` cancels the work by returning false, and `also_sync` runs whenever this file is synced meanwhile.
    pub(crate) fn fill<M: FnMut(u64, &mut [u8]) -> Result<(), Error>>(
        &mut self,
        durability: Durability,
        maker: impl Fn() -> M + Sync,
        also_sync: impl Fn() -> Result<(), Error>,
        mut go_on: impl FnMut(Progress) -> bool,
    ) -> Result<(), Error> {
        let writer = &*self;
        let worker = || {
            let (mut make, mut block) = (maker(), Vec::new());
            move |offset, len| {
                block.resize(len, 0);
                make(offset, &mut block)?;
                writer.write_scattered(offset, &block)?;
                if let Some(feed) = &writer.feed {
                    feed.add_data(offset, &block);
                }
                Ok(())
            }
        };
        let mut synced = 0;
        for_each_block(&self.layout, worker, |progress| {
            if durability == Durability::Synced && progress.done >= synced + SYNC_EVERY {
                synced = progress.done;
                writer.sync_so_far()?;
                also_sync()?;
            }
            go_on(progress).then_some(()).ok_or(Error::Cancelled)
        })?;
        self.set_whole();
        Ok(())
    }

    pub(crate) fn sync_so_far(&self) -> Result<(), Error> {
        self.file
            .sync_data()
            .map_err(|error| Error::write(&self.path, error))
    }

    pub(crate) fn finish_as(self, durability: Durability) -> Result<Model, Error> {
        match durability {
            Durability::Synced => self.finish(),
            Durability::Unsynced => self.finish_unsynced(),
        }
    }

    /// Gives the file its name, replacing any file that had it, and returns once both would survive a power cut.
    pub fn finish(self) -> Result<Model, Error> {
        let path = self.path.clone();
        self.file
            .sync_all()
            .map_err(|error| Error::write(&path, error))?;
        let model = self.finish_unsynced()?;
        File::open(folder_of(&path))
            .and_then(|folder| folder.sync_all())
            .map_err(|error| Error::write(&path, error))?;
        Ok(model)
    }

    /// As [`finish`](Self::finish), without waiting for the disk: for files that a crash makes worthless anyway.
    pub fn finish_unsynced(self) -> Result<Model, Error> {
        let Self {
            file,
            draft,
            path,
            layout,
            written,
            feed,
        } = self;
        if written < layout.data_len() {
            return Err(Error::write(
                &path,
                format!(
                    "only {written} of its {} bytes of data were written",
                    layout.data_len()
                ),
            ));
        }
        // Whoever knows its name could write to it.
        let source = if draft.is_some() {
            Source::watched
        } else {
            Source::own
        };
        if let Some(mut draft) = draft {
            fs::rename(&draft, &path).map_err(|error| Error::write(&path, error))?;
            draft.disable_cleanup(true);
        }
        let model = Model::within(source(file, &path), layout.data_start(), layout);
        Ok(match feed {
            Some(feed) => feed.finish(model),
            None => model,
        })
    }
}

impl Model {
    /// Writes it as one safetensors file, and returns once that would survive a power cut.
    pub fn save(&self, path: &Path) -> Result<Self, Error> {
        let writer = ModelWriter::create(path, self.layout().clone())?;
        self.copy(writer, Durability::Synced, |_| true)
    }

    /// As [`save`](Self::save), without waiting for the disk.
    pub fn save_unsynced(&self, path: &Path) -> Result<Self, Error> {
        let writer = ModelWriter::create(path, self.layout().clone())?;
        self.copy(writer, Durability::Unsynced, |_| true)
    }

    /// As [`save_unsynced`](Self::save_unsynced), over the file `spare` as [`ModelWriter::recycle`] does. `go_on` hears
    /// of the progress, and cancels the work by returning false.
    pub fn save_over(
        &self,
        spare: &Path,
        path: &Path,
        go_on: impl FnMut(Progress) -> bool,
    ) -> Result<Self, Error> {
        let writer = ModelWriter::recycle(spare, path, self.layout().clone())?;
        self.copy(writer, Durability::Unsynced, go_on)
    }

    fn copy(
        &self,
        mut writer: ModelWriter,
        durability: Durability,
        go_on: impl FnMut(Progress) -> bool,
    ) -> Result<Self, Error> {
        let maker = || |offset, block: &mut [u8]| self.read_at(offset, block);
        writer.fill(durability, maker, || Ok(()), go_on)?;
        self.check_unchanged()?;
        let mut copy = writer.finish_as(durability)?;
        copy.quantizer = self.quantizer.clone();
        Ok(copy)
    }
}

/// Checks that a file could have this name, and returns its folder.
pub(crate) fn check_place(path: &Path) -> Result<&Path, Error> {
    match folder_of(path) {
        _ if path.is_dir() => Err(Error::write(path, "it is a folder; name a file")),
        folder if folder.is_dir() => Ok(folder),
        folder => Err(Error::write(
            path,
            format!("there is no folder {}; create it first", folder.display()),
        )),
    }
}

/// Checks that the disk of `folder` has `needed` bytes for `path`.
pub(crate) fn check_room(folder: &Path, path: &Path, needed: u64) -> Result<(), Error> {
    let disk = rustix::fs::statvfs(folder).map_err(|error| Error::write(path, error))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    // Some network file systems report no size at all.
    if disk.f_blocks > 0 && free < needed {
        return Err(Error::write(
            path,
            format!("it needs {needed} bytes and the disk has {free} free; make room"),
        ));
    }
    Ok(())
}

pub(crate) fn is_only_name(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|about| about.is_file() && about.nlink() == 1)
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}
