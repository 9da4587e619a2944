//! Zipping an app, and unzipping one that nobody trusts yet, with a check of NVFlare's signatures in it.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Cursor, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use fedferry_net::{Certificate, Roots};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::native::{Native, native_config};
use super::{
    CONFIG_FILE, CONFIG_FOLDER, CUSTOM, Contents, MAX_DEPTH, MAX_ENTRIES, SIGNATURES, SIGNER,
};
use crate::support::files;

/// The BLAKE3 hash of each of an app's own files, by its path.
pub type FileHashes = BTreeMap<String, String>;

pub struct Packed {
    pub zip: Bytes,
    pub files: FileHashes,
}

/// The zip of an app that runs `native` in a folder with these `contents`.
pub fn pack(native: &Native, contents: &Contents) -> Result<Packed> {
    let mut zip = begin_zip(native)?;
    let options = SimpleFileOptions::default().compression_level(Some(1));
    // An empty folder is part of an approval's hash too.
    zip.add_directory(CUSTOM, SimpleFileOptions::default())?;
    for folder in &contents.folders {
        zip.add_directory(format!("{CUSTOM}/{folder}"), SimpleFileOptions::default())?;
    }
    let mut files = FileHashes::new();
    for file in &contents.files {
        let unreadable = || format!("cannot read the app's {}", file.path.display());
        let bytes = fs::read(&file.path).with_context(unreadable)?;
        let options = options.unix_permissions(mode_of(file.is_executable));
        zip.start_file(format!("{CUSTOM}/{}", file.name), options)?;
        zip.write_all(&bytes)?;
        files.insert(file.name.clone(), blake3::hash(&bytes).to_string());
    }
    Ok(Packed {
        zip: zip.finish()?.into_inner().into(),
        files,
    })
}

fn mode_of(is_executable: bool) -> u32 {
    if is_executable { 0o755 } else { 0o644 }
}

/// The `zip` from [`pack`], changed so that it runs `native`.
pub fn repack(zip: &[u8], native: &Native) -> Result<Bytes> {
    let mut earlier = ZipArchive::new(Cursor::new(zip))?;
    let mut zip = begin_zip(native)?;
    for index in 1..earlier.len() {
        zip.raw_copy_file(earlier.by_index_raw(index)?)?;
    }
    Ok(zip.finish()?.into_inner().into())
}

/// A zip whose first entry is the app's settings.
fn begin_zip(native: &Native) -> Result<ZipWriter<Cursor<Vec<u8>>>> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_level(Some(1));
    zip.start_file(format!("{CONFIG_FOLDER}/{CONFIG_FILE}"), options)?;
    zip.write_all(native_config(native).to_string().as_bytes())?;
    Ok(zip)
}

/// Unzips into an empty folder. The caller removes that after a failure.
pub fn unpack(zip: &[u8], folder: &Path, limit: u64) -> Result<()> {
    let mut archive = ZipArchive::new(Cursor::new(zip)).context("the app is not a zip")?;
    ensure!(
        archive.len() <= MAX_ENTRIES,
        "the app is past the limit of {MAX_ENTRIES} files"
    );
    let mut room = limit;
    let too_large =
        format!("the app unpacks past the limit of {limit} bytes, the site's --limit app");
    let stated = archive.decompressed_size().unwrap_or(0);
    ensure!(stated <= room.into(), too_large);
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let name = entry.name()?.into_owned();
        let parts = || Path::new(&name).components();
        let inside = parts().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(
            inside && !name.contains('\\'),
            "the app's entry {name:?} would leave its folder"
        );
        ensure!(
            parts().count() <= MAX_DEPTH,
            "the app's folders nest deeper than {MAX_DEPTH}"
        );
        ensure!(
            !entry.is_symlink(),
            "the app's entry {name:?} is a link, and links are not accepted"
        );
        let path = folder.join(&name);
        let mut extract = || {
            if entry.is_dir() {
                return fs::create_dir_all(&path).map(|()| 0);
            }
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            let is_executable = entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
            let mut options = OpenOptions::new();
            options
                .write(true)
                .create_new(true)
                .mode(mode_of(is_executable));
            // Counted as it comes, since the sizes that a zip states may be false.
            io::copy(&mut (&mut entry).take(room + 1), &mut options.open(&path)?)
        };
        let written =
            extract().with_context(|| format!("cannot unpack the app's entry {name:?}"))?;
        ensure!(written <= room, too_large);
        room -= written;
    }
    Ok(())
}

/// Everyone who signed a folder of the app, or `None` if it is unsigned. One wrong signature is an error.
pub fn signers(app: &Path, roots: &Roots) -> Result<Option<Vec<Certificate>>> {
    if !app.join(SIGNATURES).exists() {
        return Ok(None);
    }
    let mut signers = Vec::new();
    verify_folder(app, Path::new(""), roots, &mut signers)
        .context("the app does not pass signature verification")?;
    Ok(Some(signers))
}

fn verify_folder(
    app: &Path,
    within: &Path,
    roots: &Roots,
    signers: &mut Vec<Certificate>,
) -> Result<()> {
    let folder = app.join(within);
    let read = |name| {
        files::read_text(&folder.join(name))
            .with_context(|| format!("the folder {within:?} is not signed"))
    };
    let signer = roots.verify(read(SIGNER)?.as_bytes())?;
    let mut signatures: BTreeMap<String, String> = serde_json::from_str(&read(SIGNATURES)?)?;
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_folder = entry.file_type()?.is_dir();
        if !is_folder && [SIGNATURES, SIGNER].contains(&name.as_str()) {
            continue;
        }
        let shown = within.join(&name);
        let signature = signatures
            .remove(&name)
            .with_context(|| format!("{shown:?} has no signature"))?;
        let content = if is_folder {
            name.into_bytes()
        } else {
            fs::read(entry.path())?
        };
        let holds = BASE64_STANDARD
            .decode(signature)
            .is_ok_and(|signature| signer.has_signed(&content, &signature));
        ensure!(holds, "{shown:?} is not what {} signed", signer.name);
        if is_folder {
            verify_folder(app, &shown, roots, signers)?;
        }
    }
    if let Some(name) = signatures.keys().next() {
        bail!("{:?} was signed, and is missing", within.join(name));
    }
    if !signers.contains(&signer) {
        signers.push(signer);
    }
    Ok(())
}
