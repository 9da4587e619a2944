//! Finding a model's files, and saying what a file is when it is not a model.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use crate::layout::{LENGTH_FIELD, MAX_HEADER};
use crate::model::Source;
use crate::{Error, Layout, Model};

const SUFFIX: &str = ".safetensors";
const INDEX_SUFFIX: &str = ".safetensors.index.json";

pub(crate) fn open(path: &Path) -> Result<Model, Error> {
    let path = if path.is_dir() { find_in(path)? } else { path.into() };
    if path.to_string_lossy().ends_with(INDEX_SUFFIX) { open_shards(&path) } else { open_file(&path) }
}

fn find_in(folder: &Path) -> Result<PathBuf, Error> {
    let entries = fs::read_dir(folder).map_err(|error| Error::read(folder, error))?;
    let mut names: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    let usual =
        [SUFFIX, INDEX_SUFFIX].map(|suffix| format!("model{suffix}")).into_iter().find(|name| names.contains(name));
    let ending = |suffix| names.iter().filter(|name| name.ends_with(suffix)).cloned().collect::<Vec<_>>();
    let indexes = usual.map_or_else(|| ending(INDEX_SUFFIX), |name| vec![name]);
    match &(if indexes.is_empty() { ending(SUFFIX) } else { indexes })[..] {
        [] => Err(Error::read(folder, "the folder holds no .safetensors file; name the model's file or its folder")),
        [one] if !one.contains("-of-0") => Ok(folder.join(one)),
        found => Err(Error::read(
            folder,
            format!("it holds {} and no index of them; name one file, or add the index", found.join(", ")),
        )),
    }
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
        file.read_exact_at(&mut bytes, position + at).map(|()| bytes).map_err(|error| error.to_string())
    };
    let start = read(0, len.min(512))?;
    let header_len = start.first_chunk().map(|field| u64::from_le_bytes(*field)).filter(|len| *len <= MAX_HEADER);
    let header_len = header_len.ok_or_else(|| what_it_is(&start))?;
    let truncated = |whole| format!("it is truncated: it has {len} bytes of {whole}; download or copy it again");
    if LENGTH_FIELD + header_len > len {
        return Err(truncated(format!("at least {}", LENGTH_FIELD + header_len)));
    }
    let layout = Layout::parse(read(LENGTH_FIELD, header_len)?)?;
    match layout.data_start() + layout.data_len() {
        whole if whole > len => Err(truncated(whole.to_string())),
        whole if whole < len => {
            Err(format!("it has {len} bytes, but its header describes {whole}; download or copy it again"))
        }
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
        [b'P', b'K', ..] if text.contains(".npy") => {
            "it is a NumPy archive; save the arrays with safetensors.numpy.save_file"
        }
        [b'P', b'K', ..] if !text.contains(".pkl") => "it is a zip archive; unpack it and name the .safetensors file",
        [b'P', b'K', ..] | [0x80, 2..=5, ..] => {
            "it is a pickle, as torch.save writes, and pickles are never loaded; save it with safetensors.torch.save_file"
        }
        _ if text.starts_with('<') => "it is a web page (HTML), not the model; check the link and download it again",
        _ if start.len() < 8 => "it is truncated; download or copy it again",
        _ => "it is not a safetensors file",
    }
}

fn open_shards(path: &Path) -> Result<Model, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    if open_source(path)?.1 > MAX_HEADER {
        return Err(Error::read(path, format!("the index is past the limit of {MAX_HEADER} bytes")));
    }
    let text = fs::read_to_string(path).map_err(|error| Error::read(path, error))?;
    let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::read(path, format!("it is not a shard index in JSON: {error}")))?;

    let mut shards = BTreeMap::new();
    for name in index.weight_map.values() {
        if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(Error::read(path, format!("the shard {name:?} lies outside the index's folder")));
        }
        if !shards.contains_key(name) {
            shards.insert(name, open_file(&path.with_file_name(name))?);
        }
    }
    let find = |(name, file): (&'_ String, &'_ PathBuf)| {
        let found = shards[file].layout().tensor(name).map(drop);
        found.ok_or_else(|| Error::read(path, format!("the tensor {name:?} is missing from its shard {file:?}")))
    };
    index.weight_map.iter().try_for_each(find)?;
    // Every tensor of every shard counts, as it does for the libraries that load these.
    let tensors =
        shards.values().flat_map(|shard| shard.layout().tensors().iter().map(move |info| (&*info.name, shard, info)));
    let metadata = shards.values().filter_map(|shard| shard.layout().metadata().cloned()).reduce(|mut all, more| {
        all.extend(more);
        all
    });
    Model::gather(tensors, metadata).map_err(|error| Error::read(path, error))
}
