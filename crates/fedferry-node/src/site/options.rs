use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

/// What the operator said on the command line.
#[derive(Clone)]
pub(crate) struct Options {
    /// The interpreter of stock workers, and of the scripts of NVFlare's Client API.
    pub(crate) python: PathBuf,
    /// Whether an app that can run either way runs natively even if the site has NVFlare.
    pub(crate) prefers_native: bool,
    /// How long a stock worker may take to say that it has started.
    pub(crate) start_within: Duration,
    /// Where metrics and health are served.
    pub(crate) monitor: Option<SocketAddr>,
    /// How long a job's folder outlasts the job.
    pub(crate) prune_after: Duration,
    pub(crate) use_proxy: bool,
    /// In place of the log in each native job's folder.
    pub(crate) trainer_log: Option<PathBuf>,
    /// The output folder of the `run` that has started this site. What must outlast the kit goes there.
    pub(crate) run_output: Option<PathBuf>,
}
