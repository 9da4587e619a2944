//! The modules of a sentence-transformers model, and where they lie.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{CONFIG, inside, read_if_there};
use crate::Error;
use crate::open::read_json;

/// The classes that have weights.
const WITH_WEIGHTS: [&str; 11] = [
    "Transformer",
    "MLMTransformer",
    "CLIPModel",
    "Dense",
    "LayerNorm",
    "CNN",
    "LSTM",
    "WordEmbeddings",
    "StaticEmbedding",
    "SparseAutoEncoder",
    "WeightedLayerPooling",
];
/// The class that holds further modules, by its name and its former name.
const ROUTERS: [&str; 2] = ["Router", "Asym"];
const ROUTER_CONFIG: &str = "router_config.json";
const MAX_MODULES: usize = 1000;

/// An entry of `modules.json`, or of a router's config.
#[derive(Default, Deserialize)]
pub(super) struct Module {
    /// Its folder within the model's.
    pub(super) path: PathBuf,
    #[serde(default, rename = "type")]
    pub(super) class: String,
}

/// What we read of a router's config.
#[derive(Deserialize)]
struct RouterConfig {
    /// The class of each module, by its folder within the router's.
    types: BTreeMap<PathBuf, String>,
}

impl Module {
    pub(super) fn has_weights(&self) -> bool {
        WITH_WEIGHTS.contains(&self.class_name())
    }

    /// Whether it is the library's own router, which loads no weights but those of its modules.
    pub(super) fn is_plain_router(&self) -> bool {
        self.class.starts_with("sentence_transformers.") && ROUTERS.contains(&self.class_name())
    }

    fn class_name(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }
}

/// Sorted by path, with those that routers hold. The folder itself is always one, with an empty path.
pub(super) fn modules_in(folder: &Path) -> Result<Vec<Module>, Error> {
    let mut waiting = VecDeque::from(listed_modules(folder)?);
    waiting.push_back(Module::default());
    let mut found = BTreeMap::new();
    while let Some(module) = waiting.pop_front() {
        if found.contains_key(&module.path) {
            continue;
        }
        waiting.extend(routed_modules(folder, &module)?);
        found.insert(module.path.clone(), module);
        if found.len() + waiting.len() > MAX_MODULES {
            let cause = format!(
                "it is past the limit of {MAX_MODULES} modules; name one module's folder or file"
            );
            return Err(Error::read(folder, cause));
        }
    }
    Ok(found.into_values().collect())
}

fn listed_modules(folder: &Path) -> Result<Vec<Module>, Error> {
    let list = folder.join("modules.json");
    let mut modules: Vec<Module> = read_if_there(&list, "a list of modules")?.unwrap_or_default();
    for module in &mut modules {
        module.path = inside(&list, &module.path)?;
    }
    Ok(modules)
}

/// The modules that `parent` holds, if it is a router.
fn routed_modules(folder: &Path, parent: &Module) -> Result<Vec<Module>, Error> {
    let Some(file) = router_config_of(folder, parent)? else {
        return Ok(Vec::new());
    };
    let config: RouterConfig = read_json(&file, "a router's config")?;
    let mut modules = Vec::new();
    for (name, class) in config.types {
        let below = inside(&file, &name)?;
        // Collected, because joining an empty name would leave a slash at the end.
        let path = parent.path.iter().chain(&below).collect();
        modules.push(Module { path, class });
    }
    Ok(modules)
}

fn router_config_of(folder: &Path, module: &Module) -> Result<Option<PathBuf>, Error> {
    let place = folder.join(&module.path);
    let config = place.join(ROUTER_CONFIG);
    // A router of a custom class is known only by this file.
    if config.exists() && !module.has_weights() {
        return Ok(Some(config));
    }
    if !module.is_plain_router() {
        return Ok(None);
    }
    let older_config = place.join(CONFIG);
    if older_config.exists() {
        return Ok(Some(older_config));
    }
    let cause =
        format!("the model lists a router here, and its {ROUTER_CONFIG} is missing; download it");
    Err(Error::read(&place, cause))
}
