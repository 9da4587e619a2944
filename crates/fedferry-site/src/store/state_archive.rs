//! A trainer's folder of state as one file: a zip without compression. All that it does blocks.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::support::files;
use rustix::fs::{CWD, Dir, Mode, OFlags, openat};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// The zip's comment.
const FORMAT: &str = "fedferry trainer state 1";
const MAX_ENTRIES: usize = 50_000;
const MAX_DEPTH: usize = 64;
const BUFFER: usize = 1 << 20;

/// Returns once `archive` is on disk.
pub(super) fn pack(folder: &Path, archive: &Path) -> Result<()> {
    let place = archive.parent().unwrap_or(archive);
    let draft = files::draft_in(place)?;
    write(folder, draft.as_file())?;
    draft.as_file().sync_all()?;
    draft.persist(archive)?;
    Ok(files::sync_folder(place)?)
}

fn write(folder: &Path, archive: &File) -> Result<()> {
    let mut packer = Packer {
        zip: ZipWriter::new(BufWriter::with_capacity(BUFFER, archive)),
        entries: 0,
    };
    packer.zip.set_comment(FORMAT)?;
    packer.add_folder(&open(CWD, folder)?, Path::new(""))?;
    Ok(packer.zip.finish()?.flush()?)
}

/// It fails if the archive is damaged.
pub(super) fn unpack(archive: &Path, folder: &Path) -> Result<()> {
    let mut zip = ZipArchive::new(BufReader::with_capacity(BUFFER, File::open(archive)?))?;
    ensure!(
        zip.comment() == FORMAT.as_bytes(),
        "it needs a later fedferry"
    );
    files::fresh_folder(folder)?;
    Ok(zip.extract(folder)?)
}

/// A trainer in a sandbox may still be changing the folder. So each entry is opened from its own folder, and never
/// through a link, which could lead to the site's key.
fn open(folder: impl rustix::fd::AsFd, name: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    match openat(folder, name, flags, Mode::empty()) {
        Err(rustix::io::Errno::LOOP) => bail!("it holds a link; put the file itself there"),
        opened => Ok(opened?.into()),
    }
}

struct Packer<'a> {
    zip: ZipWriter<BufWriter<&'a File>>,
    entries: usize,
}

impl Packer<'_> {
    fn add_folder(&mut self, folder: &File, within: &Path) -> Result<()> {
        for entry in Dir::read_from(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_str().ok();
            let name = name.filter(|name| !name.contains('\\'));
            let name = name.context("its names must be UTF-8, with no backslash")?;
            if name != "." && name != ".." {
                self.add(open(folder, name.as_ref())?, &within.join(name))?;
            }
        }
        Ok(())
    }

    fn add(&mut self, file: File, path: &Path) -> Result<()> {
        self.entries += 1;
        ensure!(
            self.entries <= MAX_ENTRIES && path.iter().count() <= MAX_DEPTH,
            "it is past the limit of {MAX_ENTRIES} files, in folders that nest {MAX_DEPTH} deep"
        );
        let about = file.metadata()?;
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .unix_permissions(about.permissions().mode() | 0o600)
            .large_file(true);
        let name = path.to_string_lossy();
        if about.is_dir() {
            self.zip.add_directory(name, options)?;
            return self.add_folder(&file, path);
        }
        ensure!(
            about.is_file(),
            "it holds what is neither a file nor a folder"
        );
        self.zip.start_file(name, options)?;
        io::copy(&mut BufReader::with_capacity(BUFFER, file), &mut self.zip)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_state_comes_back_whole_unless_it_is_damaged_and_no_link_is_followed() {
        let place = tempfile::tempdir().unwrap();
        let [state, archive, back] = ["state", "archive", "back"].map(|it| place.path().join(it));
        files::write(&state.join("optimiser/größe.bin"), "moments").unwrap();
        pack(&state, &archive).unwrap();
        unpack(&archive, &back).unwrap();
        let content = fs::read(back.join("optimiser/größe.bin")).unwrap();
        assert_eq!(content, b"moments");

        let mut bytes = fs::read(&archive).unwrap();
        let at = bytes.windows(7).position(|it| it == b"moments").unwrap();
        bytes[at] ^= 1;
        fs::write(&archive, bytes).unwrap();
        assert!(unpack(&archive, &back).is_err());

        std::os::unix::fs::symlink(&archive, state.join("optimiser/key")).unwrap();
        let error = pack(&state, &archive).unwrap_err();
        assert!(error.to_string().contains("a link"), "{error}");
    }
}
