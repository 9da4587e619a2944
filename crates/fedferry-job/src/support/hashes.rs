//! SHA-256, which users can check with tools that they have.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use anyhow::{Context as _, Result};
use aws_lc_rs::digest::{Context, SHA256, digest};

pub fn in_hexadecimal(hasher: Context) -> String {
    hex::encode(hasher.finish())
}

pub fn of_bytes(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

pub fn of_file(path: &Path) -> Result<String> {
    let hash = || -> io::Result<String> {
        let mut hasher = Context::new(&SHA256);
        let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
        while let piece @ [_, ..] = file.fill_buf()? {
            hasher.update(piece);
            let len = piece.len();
            file.consume(len);
        }
        Ok(in_hexadecimal(hasher))
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}
