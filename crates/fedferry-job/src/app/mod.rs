//! Apps: the zip that a server deploys, and what it asks a site to run.

mod archive;
mod client_api;
mod config;
mod contents;
mod native;
mod rules;
mod variables;

pub use archive::{FileHashes, Packed, pack, repack, signers, unpack};
pub use client_api::{ClientApi, Waits};
pub use config::{Runs, config_in, refuse_filters};
pub use contents::{Contents, Omitted};
pub use native::{Native, TransferType};
pub use variables::Variables;

/// The folder of an app's own code, in which its trainer runs.
pub const CUSTOM: &str = "custom";
pub(crate) const CONFIG_FOLDER: &str = "config";
const CONFIG_FILE: &str = "config_fed_client.json";
/// Every folder of an app that NVFlare has signed holds these two.
const SIGNATURES: &str = ".__nvfl_sig.json";
const SIGNER: &str = ".__nvfl_submitter.crt";

const MAX_ENTRIES: usize = 50_000;
const MAX_DEPTH: usize = 64;
