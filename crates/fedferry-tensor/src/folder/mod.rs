//! From a path to a model. Within a folder, the choices are those of transformers and sentence-transformers.

mod adapter;
mod modules;
mod save;

use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::adapter::{adapter_in, note_on_base, uses_own_base};
use self::modules::{Module, modules_in};
use crate::open::{is_index, open_one, read_json};
use crate::{Error, Model};

pub use self::save::FolderFiles;

const CONFIG: &str = "config.json";
/// In the order in which transformers looks for them.
const USUAL: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
/// The models of transformers, PEFT and diffusers in formats that are not read. No other file may pass for one.
const UNREADABLE: [&str; 6] = [
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
    "diffusion_pytorch_model.bin",
    "tf_model.h5",
    "flax_model.msgpack",
];
const PICKLE_ENDINGS: [&str; 4] = [".bin", ".pt", ".pth", ".ckpt"];
const OTHER_ENDINGS: [&str; 6] = [".safetensors", ".npz", ".h5", ".msgpack", ".onnx", ".gguf"];
/// The starts of the names of a trainer's state, which look like weights and are none.
const NOT_WEIGHTS: [&str; 5] = [
    "training_args.",
    "optimizer.",
    "scheduler.",
    "scaler.",
    "rng_state",
];
/// How many folders deep, and through how many entries, weights that are left out are looked for.
const SEARCH_DEPTH: usize = 3;
const SEARCH_ENTRIES: usize = 10_000;
const NAMES_SHOWN: usize = 8;

/// What we read of `config.json`.
#[derive(Deserialize)]
struct Config {
    transformers_weights: Option<PathBuf>,
}

impl Model {
    /// Opens a safetensors file, a shard index, an `.npz` file, or a folder that holds one of them.
    ///
    /// A folder is read as transformers reads it, with the modules of a sentence-transformers model under names such as
    /// `2_Dense/linear.weight`. Full weights and a peft adapter beside them are one model.
    /// See also [`left_out`](Self::left_out).
    ///
    /// Arrays that are compressed, column-major or big-endian are first rewritten into the temporary folder.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path.is_dir() {
            open_folder(path)
        } else {
            open_one(path)
        }
    }
}

/// The weights of one module, or of its adapter.
struct Part {
    /// Its folder within the model's.
    module: PathBuf,
    /// The file or index that has them.
    file: PathBuf,
    model: Model,
}

impl Part {
    /// What stands before its tensors' names in the whole model.
    fn prefix(&self) -> String {
        match self.module.to_string_lossy() {
            name if name.is_empty() => String::new(),
            name => format!("{name}/"),
        }
    }
}

/// Those of one module follow one another.
fn parts_in(folder: &Path) -> Result<Vec<Part>, Error> {
    let mut parts = Vec::new();
    for module in modules_in(folder)? {
        let files = files_of(&module, folder)?;
        if files.is_empty() && module.has_weights() {
            return Err(Error::read(
                &folder.join(&module.path),
                format!(
                    "the model lists a {} here, and its weights are missing; download them",
                    module.class
                ),
            ));
        }
        for file in files {
            parts.push(Part {
                module: module.path.clone(),
                model: open_one(&file)?,
                file,
            });
        }
    }
    Ok(parts)
}

/// The files or indexes that a module is loaded from: its full weights, its adapter, or both.
fn files_of(module: &Module, folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let place = folder.join(&module.path);
    // A module without weights often has no folder.
    if !place.is_dir() || module.is_plain_router() {
        return Ok(Vec::new());
    }
    let adapter = adapter_in(&place)?;
    let mut files = Vec::new();
    if adapter.is_none() || uses_own_base(folder) {
        files.extend(choose_in(&place)?);
    }
    files.extend(adapter);
    // An adapter that is alone has been found twice.
    files.dedup();
    Ok(files)
}

fn open_folder(folder: &Path) -> Result<Model, Error> {
    let folder = &main_snapshot(folder).unwrap_or(folder.into());
    let parts = parts_in(folder)?;
    let model = match &parts[..] {
        [] => return Err(holds_no_model(folder, &weights_within(folder))),
        [only] if only.prefix().is_empty() => only.model.clone(),
        _ => join(&parts).map_err(|error| Error::read(folder, error))?,
    };
    let mut notes = Vec::new();
    notes.extend(note_on_unread(folder, &parts, &model));
    notes.extend(note_on_base(folder, &parts));
    if notes.is_empty() {
        return Ok(model);
    }
    Ok(model.with_left_out(notes.join(". ")))
}

/// A sentence for the user, if the folder may have weights that are not in the model.
fn note_on_unread(folder: &Path, parts: &[Part], model: &Model) -> Option<String> {
    let chosen: Vec<PathBuf> = parts
        .iter()
        .filter_map(|part| Some(part.file.strip_prefix(folder).ok()?.into()))
        .collect();
    let mut unread = weights_within(folder);
    unread.retain(|name| !chosen.contains(name) && !model.reads(&folder.join(name)));
    if unread.is_empty() {
        return None;
    }
    Some(format!(
        "in {} the model is {}, so any weights in {} are left out; to use another file, name it",
        folder.display(),
        listed(&chosen),
        listed(&unread)
    ))
}

/// A repository in Hugging Face's cache stands for its main snapshot.
fn main_snapshot(folder: &Path) -> Option<PathBuf> {
    let name = fs::read_to_string(folder.join("refs/main")).ok()?;
    let snapshot = folder.join("snapshots").join(name.trim());
    let is_hash = name.trim().bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_hash && snapshot.is_dir()).then_some(snapshot)
}

fn read_if_there<T: DeserializeOwned>(path: &Path, what: &str) -> Result<Option<T>, Error> {
    path.exists().then(|| read_json(path, what)).transpose()
}

/// `name`, which the file `list` gives, unless it leads out of that file's folder.
fn inside(list: &Path, name: &Path) -> Result<PathBuf, Error> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    if parts
        .clone()
        .all(|part| matches!(part, Component::Normal(_)))
    {
        Ok(parts.collect())
    } else {
        Err(Error::read(
            list,
            format!("{name:?} lies outside its folder"),
        ))
    }
}

/// The file or index of the weights in one folder, if it has any.
fn choose_in(folder: &Path) -> Result<Option<PathBuf>, Error> {
    let config = folder.join(CONFIG);
    // A folder that is not from transformers may hold anything under this name.
    if let Ok(Some(Config {
        transformers_weights: Some(name),
    })) = read_if_there(&config, "a config")
    {
        return Ok(Some(folder.join(inside(&config, &name)?)));
    }
    let names = names_in(folder)?;
    let has = |wanted: &&str| names.iter().any(|name| name == wanted);
    if let Some(name) = USUAL.into_iter().find(has) {
        return Ok(Some(folder.join(name)));
    }
    let those = |is_wanted: fn(&str) -> bool| {
        let found = names.iter().filter(|name| is_wanted(name));
        let plain = found
            .clone()
            .filter(|name| !found.clone().any(|other| is_variant(name, other)));
        plain.map(PathBuf::from).collect::<Vec<_>>()
    };
    let kinds = [
        those(is_index),
        those(|name| name.ends_with(".safetensors")),
        those(|name| name.ends_with(".npz")),
    ];
    let found = kinds
        .into_iter()
        .find(|found| !found.is_empty())
        .unwrap_or_default();
    let remedy = "save the model with safetensors.torch.save_file";
    let cause = match (
        &found[..],
        UNREADABLE
            .into_iter()
            .find(|name| has(name) && !found.iter().any(|file| is_safetensors_of(file, name))),
    ) {
        ([], _) if those(is_pickle).is_empty() => return Ok(None),
        ([], _) => format!("the folder holds only pickles, which are never loaded; {remedy}"),
        (_, Some(other)) => format!(
            "its model is {other}, a format that is never loaded; {remedy}, or name {} if that is what you mean",
            listed(&found)
        ),
        ([one], None) if !one.to_string_lossy().contains("-of-0") => {
            return Ok(Some(folder.join(one)));
        }
        _ => format!(
            "it holds {} and no index of them; name one file, or add the index",
            listed(&found)
        ),
    };
    Err(Error::read(folder, cause))
}

/// Whether `file` is the same model as `other`, as `adapter_model.safetensors` is of `adapter_model.bin`.
fn is_safetensors_of(file: &Path, other: &str) -> bool {
    let file = file.to_string_lossy();
    let stem = file.split('.').next();
    file.contains(".safetensors") && (stem == other.split('.').next() || stem == Some("model"))
}

/// Whether `name` is `plain` with a word such as `fp16` put in.
fn is_variant(name: &str, plain: &str) -> bool {
    let words: Vec<_> = name.split('.').collect();
    (1..words.len()).any(|index| [&words[..index], &words[index + 1..]].concat().join(".") == plain)
}

fn is_pickle(name: &str) -> bool {
    PICKLE_ENDINGS.iter().any(|ending| name.ends_with(ending))
        && !NOT_WEIGHTS.iter().any(|start| name.starts_with(start))
}

/// Sorted, and without hidden ones.
fn names_in(folder: &Path) -> Result<Vec<String>, Error> {
    let entries = fs::read_dir(folder).map_err(|error| Error::read(folder, error))?;
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| !name.starts_with('.'))
        .collect();
    names.sort();
    Ok(names)
}

/// The files in and below `folder` that may hold weights, by their paths within it.
fn weights_within(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut waiting = vec![PathBuf::new()];
    let mut seen = 0;
    while let Some(below) = waiting.pop().filter(|_| seen < SEARCH_ENTRIES) {
        // A folder that cannot be listed is none of the model's, or opening that has failed already.
        for name in names_in(&folder.join(&below)).unwrap_or_default() {
            seen += 1;
            let path = below.join(&name);
            if folder.join(&path).is_dir() {
                waiting.extend(Some(path).filter(|path| path.components().count() <= SEARCH_DEPTH));
            } else if is_pickle(&name) || OTHER_ENDINGS.iter().any(|ending| name.ends_with(ending))
            {
                found.push(path);
            }
        }
    }
    found.sort();
    found
}

/// One model of all the modules. Those in a folder of their own have that folder before their tensors' names.
fn join(parts: &[Part]) -> Result<Model, Error> {
    let mut tensors = Vec::new();
    for part @ Part { model, .. } in parts {
        let prefix = part.prefix();
        let named = model.layout().tensors().iter();
        tensors.extend(named.map(|info| (format!("{prefix}{}", info.name), model, info)));
    }
    let metadata = parts
        .iter()
        .find_map(|part| part.model.layout().metadata().cloned());
    Model::gather(
        tensors
            .iter()
            .map(|(name, model, info)| (name.as_str(), *model, *info)),
        metadata,
    )
}

fn holds_no_model(folder: &Path, below: &[PathBuf]) -> Error {
    let mut cause =
        "the folder holds no .safetensors file; name the model's file or its folder".to_owned();
    if !below.is_empty() {
        cause += &format!(". There may be weights in {}", listed(below));
    }
    Error::read(folder, cause)
}

fn listed(paths: &[PathBuf]) -> String {
    let mut names: Vec<_> = paths
        .iter()
        .take(NAMES_SHOWN)
        .map(|path| path.display().to_string())
        .collect();
    if paths.len() > NAMES_SHOWN {
        names.push(format!("and {} more", paths.len() - NAMES_SHOWN));
    }
    names.join(", ")
}
