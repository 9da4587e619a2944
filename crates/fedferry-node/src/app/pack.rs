//! Zipping and signing an app, as an NVFlare submitter does.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Cursor, Write};
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use fedferry_net::Identity;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::contents::{self, Content, Entry};
use super::{CONFIG_FILE, CONFIG_FOLDER, CUSTOM, Native, SIGNATURES, SIGNER, native_config};

/// The BLAKE3 hash of each of an app's own files, by its path.
pub(crate) type FileHashes = BTreeMap<String, String>;

pub(crate) struct Packed {
    pub(crate) zip: Bytes,
    pub(crate) files: FileHashes,
}

/// The signed zip of an app that runs `native` in a copy of the folder `custom`.
pub(crate) fn pack(
    native: &Native,
    custom: Option<&Path>,
    signer: &Identity,
    is_left_out: &dyn Fn(&Path) -> bool,
) -> Result<Packed> {
    let mut packer = Packer {
        zip: ZipWriter::new(Cursor::default()),
        signer,
        files: FileHashes::new(),
    };
    let config = packer.add_file(
        &format!("{CONFIG_FOLDER}/{CONFIG_FILE}"),
        native_config(native).to_string().as_bytes(),
        false,
    )?;
    packer.seal(
        &format!("{CONFIG_FOLDER}/"),
        BTreeMap::from([(CONFIG_FILE.into(), config)]),
    )?;
    match custom {
        Some(folder) => contents::list(folder, is_left_out)
            .and_then(|entries| packer.add_folder(entries, &format!("{CUSTOM}/")))
            .with_context(|| format!("cannot pack the app {}", folder.display()))?,
        None => packer.seal(&format!("{CUSTOM}/"), BTreeMap::new())?,
    }
    let top = [CONFIG_FOLDER, CUSTOM]
        .into_iter()
        .map(|name| Ok((name.into(), packer.sign(name.as_bytes())?)));
    packer.seal("", top.collect::<Result<_>>()?)?;
    Ok(Packed {
        zip: packer.zip.finish()?.into_inner().into(),
        files: packer.files,
    })
}

struct Packer<'a> {
    zip: ZipWriter<Cursor<Vec<u8>>>,
    signer: &'a Identity,
    files: FileHashes,
}

impl Packer<'_> {
    fn add_folder(&mut self, entries: Vec<Entry>, prefix: &str) -> Result<()> {
        let mut signatures = BTreeMap::new();
        for Entry { name, content } in entries {
            let signature = match content {
                Content::Folder(inner) => {
                    self.add_folder(inner, &format!("{prefix}{name}/"))?;
                    self.sign(name.as_bytes())?
                }
                Content::File {
                    path,
                    is_executable,
                } => {
                    let unreadable = || format!("cannot read {}", path.display());
                    let bytes = fs::read(&path).with_context(unreadable)?;
                    self.add_file(&format!("{prefix}{name}"), &bytes, is_executable)?
                }
            };
            signatures.insert(name, signature);
        }
        self.seal(prefix, signatures)
    }

    /// Returns the file's signature.
    fn add_file(&mut self, name: &str, content: &[u8], executable: bool) -> Result<String> {
        if let Some(own) = name.strip_prefix(&format!("{CUSTOM}/")) {
            self.files
                .insert(own.into(), blake3::hash(content).to_string());
        }
        self.store(name, content, if executable { 0o755 } else { 0o644 })?;
        self.sign(content)
    }

    fn seal(&mut self, prefix: &str, signatures: BTreeMap<String, String>) -> Result<()> {
        self.store(
            &format!("{prefix}{SIGNATURES}"),
            &serde_json::to_vec(&signatures)?,
            0o644,
        )?;
        self.store(
            &format!("{prefix}{SIGNER}"),
            self.signer.certificate_pem(),
            0o644,
        )
    }

    fn store(&mut self, name: &str, content: &[u8], mode: u32) -> Result<()> {
        self.zip.start_file(
            name,
            SimpleFileOptions::default()
                .compression_level(Some(1))
                .unix_permissions(mode),
        )?;
        Ok(self.zip.write_all(content)?)
    }

    fn sign(&self, content: &[u8]) -> Result<String> {
        Ok(BASE64_STANDARD.encode(self.signer.sign(content)?))
    }
}
