//! The arguments of the commands that have many.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use fedferry_job::spec::{Override, Sweep};
use fedferry_job::support::counted;

use super::values::{days, monitor, target, weight};

#[derive(Args)]
pub(crate) struct ServeArguments {
    /// The server's kit
    pub(crate) kit: PathBuf,
    /// Run just this job, and exit [default: stay up, and take researchers' jobs]
    #[arg(value_name = "JOB.toml")]
    pub(crate) job: Option<PathBuf>,
    /// Change a key of that job file, such as config.lr=0.1; it may be given several times
    #[arg(long, value_name = "KEY=VALUE", requires = "job")]
    pub(crate) set: Vec<Override>,
    /// Train nothing, and score this model, or the best one of this output folder, at every site
    #[arg(long, value_name = "MODEL", requires = "job")]
    pub(crate) evaluate: Option<PathBuf>,
    /// That job's output folder; one that was used before goes on from its last round [default: runs/NAME.served]
    #[arg(long, value_name = "DIR", requires = "job")]
    pub(crate) out: Option<PathBuf>,
    /// Where a standing server keeps its jobs [default: KIT/jobs]
    #[arg(long, value_name = "DIR", conflicts_with = "job")]
    pub(crate) jobs: Option<PathBuf>,
    /// The address to listen on [default: the kit's port on every address, or on loopback for a loopback kit]
    #[arg(long, value_name = "HOST:PORT", value_parser = target)]
    pub(crate) listen: Option<String>,
    /// Serve /metrics and /health, or one job's live page, on this port of loopback, or with a token on this address
    #[arg(long, value_name = "[IP:]PORT", value_parser = monitor)]
    pub(crate) monitor: Option<SocketAddr>,
}

#[derive(Args)]
pub(crate) struct SiteArguments {
    /// The site's kit, which also holds its state
    pub(crate) kit: PathBuf,
    /// The Python that runs NVFlare's jobs: one with NVFlare, or with the fedferry package
    #[arg(long, value_name = "PATH", default_value = "python3")]
    pub(crate) python: PathBuf,
    /// Run NVFlare's Client API jobs natively even if that Python has NVFlare
    #[arg(long)]
    pub(crate) prefer_native: bool,
    /// How long NVFlare's worker may take to start
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) start_within: u32,
    /// Serve /metrics and /health on this port of loopback, or with a token on this address
    #[arg(long, value_name = "[IP:]PORT", value_parser = monitor)]
    pub(crate) monitor: Option<SocketAddr>,
    /// Remove a job's folder this many days after its end, or "never"
    #[arg(long, value_name = "DAYS", default_value = "30", value_parser = days)]
    pub(crate) prune_after: Duration,
    /// Use no proxy, and stop when standard input closes, as it does when `run` ends in any way.
    /// Trainers print into this file
    #[arg(long, hide = true)]
    pub(crate) under_run: Option<PathBuf>,
    /// The output folder of that `run`
    #[arg(long, hide = true, requires = "under_run")]
    pub(crate) run_output: Option<PathBuf>,
    /// The folder that its app is a copy of
    #[arg(long, hide = true, requires = "under_run")]
    pub(crate) own_app: Option<PathBuf>,
    /// Trainers read this file, and print to standard output
    #[arg(long, hide = true, requires = "under_run")]
    pub(crate) debug_input: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct AverageArguments {
    /// The models
    #[arg(value_name = "MODEL", required = true)]
    pub(crate) models: Vec<PathBuf>,
    /// One weight for each model [default: all 1]
    #[arg(long, value_name = "3,1", value_delimiter = ',', allow_hyphen_values = true, value_parser = weight)]
    pub(crate) weights: Vec<f64>,
    /// How the models are combined
    #[arg(long, value_name = "NAME", default_value = "fedavg")]
    pub(crate) strategy: StatelessStrategy,
    /// For trimmed_mean: the share of the values that is dropped at each end [default: 0.2]
    #[arg(long, value_name = "SHARE")]
    pub(crate) trim: Option<f64>,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    pub(crate) out: PathBuf,
}

/// What `run` and `submit` are to run.
#[derive(Args, Clone)]
pub(crate) struct JobArguments {
    /// The job file
    #[arg(value_name = "JOB.toml")]
    pub(crate) job: PathBuf,
    /// Change a key of the job file, such as config.lr=0.1; it may be given several times
    #[arg(long, value_name = "KEY=VALUE")]
    pub(crate) set: Vec<Override>,
    /// Train nothing, and score this model, or the best one of this output folder, at every site
    #[arg(long, value_name = "MODEL")]
    pub(crate) evaluate: Option<PathBuf>,
}

/// What makes several jobs of one.
#[derive(Args)]
pub(crate) struct Experiment {
    /// Run the job with each of these values of a key, and compare the runs; it may be given several times
    #[arg(long, value_name = "KEY=A,B")]
    pub(crate) sweep: Vec<Sweep>,
    /// Also train each site alone, and have every site score every such model
    #[arg(long, conflicts_with = "evaluate")]
    pub(crate) baselines: bool,
}

impl Experiment {
    pub(crate) fn is_one_job(&self) -> bool {
        self.sweep.is_empty() && !self.baselines
    }
}

/// Those that `new` can write.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Algorithm {
    /// SCAFFOLD, with sites drawn for each round
    Scaffold,
    /// One site trains after the other
    Cyclic,
    /// k-means clustering
    Kmeans,
    /// Boosted trees, with XGBoost
    Xgboost,
    /// Krum, which withstands a site that sends nonsense
    Krum,
    /// DP-SGD with Opacus, within each site's privacy budget
    Opacus,
}

/// The strategies that need nothing from an earlier round.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum StatelessStrategy {
    Fedavg,
    Median,
    TrimmedMean,
}

impl AverageArguments {
    /// Why its arguments do not go together, if they do not.
    pub(super) fn conflict(&self) -> Option<String> {
        let weights = &self.weights;
        if self.trim.is_some() && self.strategy != StatelessStrategy::TrimmedMean {
            Some("--trim needs --strategy trimmed_mean".into())
        } else if weights.is_empty() {
            None
        } else if self.strategy != StatelessStrategy::Fedavg {
            Some("this strategy ignores weights; leave out --weights".into())
        } else {
            let given = counted(weights.len(), "number");
            let message = format!(
                "--weights has {given} for {}; give one for each",
                counted(self.models.len(), "model")
            );
            (weights.len() != self.models.len()).then_some(message)
        }
    }
}
