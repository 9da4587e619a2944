//! Writing a model as a folder that its library loads.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{
    NOT_WEIGHTS, OTHER_ENDINGS, PICKLE_ENDINGS, Part, main_snapshot, modules_in, names_in, parts_in,
};
use crate::open::{is_index, read_shards};
use crate::{Error, Model};

/// Above the largest tokenizers.
const MAX_SMALL_FILE: u64 = 64 << 20;
/// Further formats in which a folder may hold the weights from before training.
const EXPORTS: [&str; 6] = [
    ".tflite",
    ".ot",
    ".mlmodel",
    ".keras",
    ".onnx_data",
    ".index.json",
];
/// Where transformers keeps a tokenizer's further chat templates.
const TEMPLATES: &str = "additional_chat_templates";

/// The files of a model's folder, each by its path within that.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct FolderFiles {
    /// The files of weights.
    pub weights: Vec<(PathBuf, Model)>,
    /// The config, tokenizer and the like, each with the file that it is a copy of.
    pub others: Vec<(PathBuf, PathBuf)>,
    /// Files that are not among those because they are larger than 64 MiB.
    pub too_large: Vec<PathBuf>,
}

impl Model {
    /// Writes it into `folder` in the form of the model folder `like`, whose tensors it must have.
    ///
    /// Each file of weights keeps its name, tensors and metadata, but an `.npz` file becomes a safetensors file. The config,
    /// tokenizer and other files beside the weights are copied, unless they hold other weights or a trainer's state.
    /// Returns those that were not copied because they are larger than 64 MiB. Other files in `folder` stay.
    pub fn save_folder(&self, folder: &Path, like: &Path) -> Result<Vec<PathBuf>, Error> {
        let like = &main_snapshot(like).unwrap_or(like.into());
        let files = self.folder_files(like)?;
        if folder.canonicalize().ok() == like.canonicalize().ok() {
            return Err(Error::write(
                folder,
                "it is the folder whose form is copied; name another",
            ));
        }

        // All are removed first, so that a crash leaves a folder that does not load, and never a mixture of two models.
        for (name, _) in &files.weights {
            make_way(&folder.join(name))?;
        }
        for (name, source) in &files.others {
            let target = folder.join(name);
            make_way(&target)?;
            fs::copy(source, &target).map_err(|error| Error::write(&target, error))?;
        }
        for (name, model) in &files.weights {
            model.save(&folder.join(name))?;
        }
        Ok(files.too_large)
    }

    /// What [`save_folder`](Self::save_folder) would write. No data is copied.
    pub fn folder_files(&self, like: &Path) -> Result<FolderFiles, Error> {
        let like = &main_snapshot(like).unwrap_or(like.into());
        let parts = parts_in(like)?;
        let mut files = FolderFiles::default();
        for part in &parts {
            files.weights.extend(self.weight_files(part, like)?);
        }
        let models = files.weights.iter().map(|(_, model)| model);
        let count: usize = models.map(|model| model.layout().tensors().len()).sum();
        if count != self.layout().tensors().len() {
            return Err(Error::read(
                like,
                "it lacks some of the tensors that are to be saved in its form",
            ));
        }
        add_small_files(like, &parts, &mut files)?;
        Ok(files)
    }

    fn weight_files(&self, part: &Part, like: &Path) -> Result<Vec<(PathBuf, Model)>, Error> {
        let name = part.file.strip_prefix(like).unwrap_or(&part.module);
        let originals = if is_index(&name.to_string_lossy()) {
            let shards = read_shards(&part.file)?.into_iter();
            shards
                .map(|(shard, model)| (name.with_file_name(shard), model))
                .collect()
        } else {
            vec![(name.with_extension("safetensors"), part.model.clone())]
        };
        let prefix = part.prefix();
        let mut files = Vec::new();
        for (name, original) in originals {
            let mut tensors = Vec::new();
            for wanted in original.layout().tensors() {
                let ours = self.layout().tensor(&format!("{prefix}{}", wanted.name));
                let ours = ours.ok_or_else(|| {
                    Error::read(
                        like,
                        format!("the model to be saved in its form lacks {:?}", wanted.name),
                    )
                })?;
                tensors.push((wanted.name.as_str(), self, ours));
            }
            let model = Self::gather(tensors, original.layout().metadata().cloned())?;
            files.push((name, model));
        }
        Ok(files)
    }
}

/// Other folders than the modules' may hold anything, and are passed over.
fn add_small_files(from: &Path, parts: &[Part], files: &mut FolderFiles) -> Result<(), Error> {
    let mut places = Vec::new();
    for module in modules_in(from)? {
        places.push(module.path.join(TEMPLATES));
        places.push(module.path);
    }
    places.retain(|place| from.join(place).is_dir());
    for place in places {
        for name in names_in(&from.join(&place))? {
            let source = from.join(&place).join(&name);
            let is_our_index = is_index(&name) && parts.iter().any(|part| part.file == source);
            if !source.is_file() || (is_weights_or_state(&name) && !is_our_index) {
                continue;
            }
            let len = source
                .metadata()
                .map_err(|error| Error::read(&source, error))?
                .len();
            if len > MAX_SMALL_FILE {
                files.too_large.push(source);
            } else {
                files.others.push((place.join(&name), source));
            }
        }
    }
    Ok(())
}

fn is_weights_or_state(name: &str) -> bool {
    let mut endings = PICKLE_ENDINGS.iter().chain(&OTHER_ENDINGS).chain(&EXPORTS);
    is_index(name)
        || endings.any(|ending| name.ends_with(ending))
        || NOT_WEIGHTS.iter().any(|start| name.starts_with(start))
}

/// Makes a file's folder, and removes what has the file's name.
fn make_way(path: &Path) -> Result<(), Error> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    match made.and_then(|()| fs::remove_file(path)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::write(path, error)),
        _ => Ok(()),
    }
}
