//! The messages between a site and its server, each a type with its encoding.
//!
//! NVFlare's header names stand in this folder and nowhere else in the program. Those that start with `fedferry` are
//! our own additions, which NVFlare ignores.

use fedferry_core::{Map, Shareable, Value};

pub mod admin;
pub mod analysis;
pub mod bundle;
pub mod job;
pub mod membership;
pub mod outcome;
pub mod seal;
pub mod secure;
pub mod task;
pub mod worker;

/// The NVFlare whose protocol this is, and whose worker a site can start.
pub const NVFLARE_RELEASE: &str = "2.9";

/// The items of a list that are text.
fn texts(list: &[Value]) -> Vec<String> {
    let texts = list.iter().filter_map(|item| item.as_str());
    texts.map(String::from).collect()
}

const IDENTITY: &str = "__identity_name__";
const CLASS: &str = "nvflare.apis.fl_context.FLContext";
const DECOMPOSER: &str = "nvflare.apis.utils.decomposers.flare_decomposers.ContextDecomposer";

/// A site, as the sender of messages about its membership.
#[derive(Clone)]
pub struct SiteContext {
    pub project: String,
    pub name: String,
    /// Its place in a hierarchy of sites, which is usually just its name.
    pub full_name: String,
    pub is_leaf: bool,
}

impl SiteContext {
    fn shareable(&self) -> Shareable {
        let properties = Map::new()
            .with(IDENTITY, &self.name)
            .with("__fqsn__", &self.full_name)
            .with("__is_leaf__", self.is_leaf);
        from_peer(&properties)
    }
}

/// A site's side of one job, as the sender of messages about tasks and metrics.
#[derive(Clone)]
pub struct JobContext {
    pub site: String,
    pub job: String,
}

impl JobContext {
    pub fn properties(&self) -> Map {
        Map::new()
            .with(IDENTITY, &self.site)
            .with("__run_num__", &self.job)
    }

    fn shareable(&self) -> Shareable {
        from_peer(&self.properties())
    }
}

fn from_peer(properties: &Map) -> Shareable {
    let public = |(key, value): (&Value, &Value)| {
        let property = Map::new().with("value", value.clone()).with("mask", 0);
        (key.clone(), property)
    };
    let properties: Map = properties.iter().map(public).collect();
    let context = Value::object(CLASS, DECOMPOSER, vec![Value::Nil, properties.into()]);
    Shareable::new().with_header("__peer_ctx__", context)
}
