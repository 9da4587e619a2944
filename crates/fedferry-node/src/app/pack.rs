//! Zipping and signing an app, as an NVFlare submitter does.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Cursor, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use fedferry_net::Identity;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::{
    CONFIG_FILE, CONFIG_FOLDER, CUSTOM, MAX_DEPTH, MAX_ENTRIES, Native, SIGNATURES, SIGNER,
    native_config,
};
use crate::kit::REGISTER;

/// An app travels in one frame.
const MAX_BYTES: u64 = 200 << 20;
const LEFT_OUT: [&str; 5] = [".git", "__pycache__", ".venv", SIGNATURES, SIGNER];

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
        is_left_out,
        bytes: 0,
        entries: 0,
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
        Some(folder) => packer
            .add_folder(folder, &format!("{CUSTOM}/"))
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
    is_left_out: &'a dyn Fn(&Path) -> bool,
    bytes: u64,
    entries: usize,
    files: FileHashes,
}

impl Packer<'_> {
    /// Links are followed, since a site takes none.
    fn add_folder(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        ensure!(
            prefix.matches('/').count() < MAX_DEPTH,
            "its folders nest deeper than {MAX_DEPTH}; does a link lead in a circle?"
        );
        let mut paths = fs::read_dir(folder)?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<Vec<PathBuf>>>()?;
        paths.sort();
        let is_kit = ["fed_server.json", "fed_client.json", "fed_admin.json"]
            .iter()
            .any(|name| folder.join(name).exists());
        ensure!(
            !(is_kit
                && paths
                    .iter()
                    .any(|path| path.extension() == Some("key".as_ref()))),
            "{} belongs to a kit, whose private key would go to every site; keep kits outside the app",
            folder.display()
        );
        ensure!(
            !(folder.join(REGISTER).exists() && folder.join("root.key").exists()),
            "{} holds the federation's root key, which would go to every site; keep it outside the app",
            folder.display()
        );
        let mut signatures = BTreeMap::new();
        for path in paths {
            let name = path
                .file_name()
                .and_then(|name| name.to_str())
                .filter(|name| !name.contains('\\'));
            let name = name.with_context(|| {
                format!("rename {path:?}: a name must be UTF-8, with no backslash")
            })?;
            if LEFT_OUT.contains(&name) || (self.is_left_out)(&path) {
                continue;
            }
            let unreadable = || format!("cannot read {}", path.display());
            let about = fs::metadata(&path).with_context(unreadable)?;
            self.bytes += about.len();
            self.entries += if about.is_dir() { 2 } else { 1 };
            ensure!(
                self.bytes <= MAX_BYTES && self.entries < MAX_ENTRIES - 8,
                "with {} it is past the limit of {} MiB or {MAX_ENTRIES} files; keep models and data outside it",
                path.display(),
                MAX_BYTES >> 20
            );
            let signature = if about.is_dir() {
                self.add_folder(&path, &format!("{prefix}{name}/"))?;
                self.sign(name.as_bytes())?
            } else {
                ensure!(
                    about.is_file(),
                    "{} is neither a file nor a folder",
                    path.display()
                );
                let executable = about.permissions().mode() & 0o100 != 0;
                self.add_file(
                    &format!("{prefix}{name}"),
                    &fs::read(&path).with_context(unreadable)?,
                    executable,
                )?
            };
            signatures.insert(name.into(), signature);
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
