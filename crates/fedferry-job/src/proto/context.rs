//! How a sender says who it is, in the properties of NVFlare's `FLContext`.

use fedferry_core::{Map, Shareable, Value};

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
    pub(super) fn shareable(&self) -> Shareable {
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

    pub(super) fn shareable(&self) -> Shareable {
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
