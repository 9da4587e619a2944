//! Opening a model's files, and saying what a file is when it is not a model.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::layout::{LENGTH_FIELD, MAX_HEADER};
use crate::model::Source;
use crate::{Error, Layout, Model, npz};

/// How much of a file shows what it is.
const START: u64 = 4096;

/// Whether this is the name of a shard index. That of a variant is like `model.safetensors.index.fp16.json`.
pub(crate) fn is_index(name: &str) -> bool {
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// Opens one file, or an index and its shards.
pub(crate) fn open_one(path: &Path) -> Result<Model, Error> {
    if is_index(&path.file_name().unwrap_or_default().to_string_lossy()) {
        return open_shards(path);
    }
    let (source, _) = open_source(path)?;
    if npz::is_npz(&source.file) {
        npz::open(&source)
    } else {
        open_file(path)
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, what: &str) -> Result<T, Error> {
    if open_source(path)?.1 > MAX_HEADER {
        return Err(Error::read(
            path,
            format!("it is past the limit of {MAX_HEADER} bytes"),
        ));
    }
    let text = fs::read_to_string(path).map_err(|error| Error::read(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::read(path, format!("it is not {what} in JSON: {error}")))
}

fn open_source(path: &Path) -> Result<(Arc<Source>, u64), Error> {
    let unreadable = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => Error::read(path, "it is missing: no such file"),
        _ => Error::read(path, error),
    };
    // Asked first, since opening a named pipe would wait for ever.
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(Error::read(path, "it is not a regular file"));
    }
    let file = File::open(path).map_err(unreadable)?;
    let len = file.metadata().map_err(unreadable)?.len();
    Ok((Source::watched(file, path), len))
}

fn open_file(path: &Path) -> Result<Model, Error> {
    let (source, layout) = open_safetensors(path)?;
    Ok(Model::within(source, layout.data_start(), layout))
}

pub(crate) fn open_safetensors(path: &Path) -> Result<(Arc<Source>, Layout), Error> {
    let (source, len) = open_source(path)?;
    let layout = read_layout(&source.file, 0, len).map_err(|cause| Error::read(path, cause))?;
    Ok((source, layout))
}

/// The layout of the safetensors file that takes `len` bytes from `position` in `file`.
pub(crate) fn read_layout(file: &File, position: u64, len: u64) -> Result<Layout, String> {
    let read = |at: u64, len: u64| {
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, position + at)
            .map(|()| bytes)
            .map_err(|error| error.to_string())
    };
    let start = read(0, len.min(START))?;
    let header_len = start
        .first_chunk()
        .map(|field| u64::from_le_bytes(*field))
        .filter(|len| *len <= MAX_HEADER);
    let header_len = header_len.ok_or_else(|| what_it_is(&start))?;
    let truncated = |whole| {
        format!("it is truncated: it has {len} bytes of {whole}; download or copy it again")
    };
    if LENGTH_FIELD + header_len > len {
        return Err(truncated(format!("at least {}", LENGTH_FIELD + header_len)));
    }
    let layout = Layout::parse(read(LENGTH_FIELD, header_len)?)?;
    match layout.data_start() + layout.data_len() {
        whole if whole > len => Err(truncated(whole.to_string())),
        whole if whole < len => Err(format!(
            "it has {len} bytes, but its header describes {whole}; download or copy it again"
        )),
        _ => Ok(layout),
    }
}

/// What a file that starts like this really is, and the remedy.
fn what_it_is(start: &[u8]) -> &'static str {
    let text = String::from_utf8_lossy(start).to_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    match start {
        [] => "it is empty; download or copy it again",
        _ if text.starts_with("version https://git-lfs") => {
            "it is a Git LFS pointer, not the model; run `git lfs pull`"
        }
        _ if npz::starts_as_npz(start) => "it is a NumPy archive, not a safetensors file",
        [0x93, b'N', b'U', b'M', ..] => {
            "it is one NumPy array, which has no name; save it with numpy.savez"
        }
        [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first",
        [0x89, b'H', b'D', b'F', ..] | [b'G', b'G', b'U', b'F', ..] => {
            "it is an HDF5 or GGUF file; save the weights as safetensors or with numpy.savez"
        }
        [b'P', b'K', ..] if !text.contains(".pkl") => {
            "it is a zip archive; unpack it and name the .safetensors file"
        }
        [b'P', b'K', ..] | [0x80, 2..=5, ..] => {
            "it is a pickle, as torch.save writes, and pickles are never loaded; save it with safetensors.torch.save_file"
        }
        _ if text.starts_with('<') => {
            "it is a web page (HTML), not the model; check the link and download it again"
        }
        _ if start.len() < 8 => "it is truncated; download or copy it again",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "its header is past the limit of 100000000 bytes; split the model into shards"
        }
        _ => "it is not a safetensors file",
    }
}

/// The shards that the index `path` names, by their paths beside it.
pub(crate) fn read_shards(path: &Path) -> Result<BTreeMap<PathBuf, Model>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let index: Index = read_json(path, "a shard index")?;
    let mut shards = BTreeMap::new();
    for name in index.weight_map.values() {
        if !name
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(Error::read(
                path,
                format!("the shard {name:?} lies outside the index's folder"),
            ));
        }
        if !shards.contains_key(name) {
            shards.insert(name.clone(), open_file(&path.with_file_name(name))?);
        }
    }
    let find = |(name, file): (&'_ String, &'_ PathBuf)| {
        let found = shards[file].layout().tensor(name).map(drop);
        found.ok_or_else(|| {
            Error::read(
                path,
                format!("the tensor {name:?} is missing from its shard {file:?}"),
            )
        })
    };
    index.weight_map.iter().try_for_each(find)?;
    Ok(shards)
}

fn open_shards(path: &Path) -> Result<Model, Error> {
    let shards = read_shards(path)?;
    // Every tensor of every shard counts, as it does for the libraries that load these.
    let tensors = shards.values().flat_map(|shard| {
        shard
            .layout()
            .tensors()
            .iter()
            .map(move |info| (&*info.name, shard, info))
    });
    let metadata = shards
        .values()
        .filter_map(|shard| shard.layout().metadata().cloned())
        .reduce(|mut all, more| {
            all.extend(more);
            all
        });
    Model::gather(tensors, metadata).map_err(|error| Error::read(path, error))
}
