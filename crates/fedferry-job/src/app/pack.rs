//! Zipping an app.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Cursor, Write};

use anyhow::{Context, Result};
use bytes::Bytes;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::{CONFIG_FILE, CONFIG_FOLDER, CUSTOM, Contents, Native, native_config};

/// The BLAKE3 hash of each of an app's own files, by its path.
pub type FileHashes = BTreeMap<String, String>;

pub struct Packed {
    pub zip: Bytes,
    pub files: FileHashes,
}

/// The zip of an app that runs `native` in a folder with these `contents`.
pub fn pack(native: &Native, contents: &Contents) -> Result<Packed> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_level(Some(1));
    zip.start_file(format!("{CONFIG_FOLDER}/{CONFIG_FILE}"), options)?;
    zip.write_all(native_config(native).to_string().as_bytes())?;
    // An empty folder is part of an approval's hash too.
    zip.add_directory(CUSTOM, SimpleFileOptions::default())?;
    for folder in &contents.folders {
        zip.add_directory(format!("{CUSTOM}/{folder}"), SimpleFileOptions::default())?;
    }
    let mut files = FileHashes::new();
    for file in &contents.files {
        let unreadable = || format!("cannot read the app's {}", file.path.display());
        let bytes = fs::read(&file.path).with_context(unreadable)?;
        let mode = if file.is_executable { 0o755 } else { 0o644 };
        zip.start_file(
            format!("{CUSTOM}/{}", file.name),
            options.unix_permissions(mode),
        )?;
        zip.write_all(&bytes)?;
        files.insert(file.name.clone(), blake3::hash(&bytes).to_string());
    }
    Ok(Packed {
        zip: zip.finish()?.into_inner().into(),
        files,
    })
}
