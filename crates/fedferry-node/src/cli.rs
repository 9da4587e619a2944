//! The command line.

use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use fedferry_net::{Scheme, Url};

use crate::limits;

/// Train one model across sites that keep their data to themselves.
#[derive(Parser)]
#[command(name = "fedferry", version)]
pub(crate) struct Cli {
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Change a limit, such as idle=120 or frame=512MiB; the manual lists them
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = limits::parse)]
    pub(crate) limit: Vec<limits::Choice>,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the built-in job: three sites learn handwritten digits together
    Demo {
        /// How many rounds
        #[arg(long, value_name = "N", default_value_t = 40, value_parser = clap::value_parser!(u64).range(1..=100_000))]
        rounds: u64,
        /// The output folder [default: a new one under runs/]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Write a small job with a Python trainer, to start from
    New {
        /// The job's folder
        dir: PathBuf,
    },
    /// Run a job with its coordinator and all of its sites on this machine
    Run {
        /// The job file
        #[arg(value_name = "JOB.toml")]
        job: PathBuf,
        /// The output folder; one that was used before goes on from its last round [default: a new one under runs/]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Write the kits for a coordinator and its sites
    Provision {
        /// Where the kits go
        dir: PathBuf,
        /// The address at which sites reach the coordinator
        #[arg(long, value_name = "HOST:PORT", value_parser = target)]
        server: String,
        /// The sites' names
        #[arg(long, value_name = "A,B", value_delimiter = ',', required = true)]
        sites: Vec<String>,
        /// How frames are carried: tcp, http or grpc
        #[arg(long, value_name = "S", default_value = "tcp")]
        scheme: Scheme,
    },
    /// Coordinate one job for sites that run elsewhere
    Serve {
        /// The server's kit
        kit: PathBuf,
        /// The job file
        #[arg(value_name = "JOB.toml")]
        job: PathBuf,
        /// The output folder; one that was used before goes on from its last round [default: runs/NAME.served]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// The address to listen on [default: the kit's port on every address, or on loopback for a loopback kit]
        #[arg(long, value_name = "HOST:PORT", value_parser = target)]
        listen: Option<String>,
    },
    /// Run a site until it is stopped
    Site {
        /// The site's kit, which also holds its state
        kit: PathBuf,
        /// The Python that has NVFlare, for apps that are not native
        #[arg(long, value_name = "PATH", default_value = "python3")]
        python: PathBuf,
        /// How long NVFlare's worker may take to start
        #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
        start_within: u32,
        /// Use no proxy, and stop when standard input closes, as it does when `run` ends in any way.
        /// Trainers print into this file
        #[arg(long, hide = true)]
        under_run: Option<PathBuf>,
    },
    /// Show what the site that runs on a kit is doing
    Status {
        /// The site's kit
        kit: PathBuf,
    },
    /// Listen, take one model, and exit
    Receive {
        /// Where to listen, such as tcp://127.0.0.1:8002
        url: Url,
        /// The safetensors file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// A kit, for mutual TLS; without one, only loopback addresses are accepted
        #[arg(long)]
        kit: Option<PathBuf>,
    },
    /// Send a model to `fedferry receive`
    Send {
        /// A safetensors or .npz file, or a folder with one or with a shard index
        model: PathBuf,
        /// Where the receiver listens, such as tcp://127.0.0.1:8002
        url: Url,
        /// A kit, for mutual TLS; without one, only loopback addresses are accepted
        #[arg(long)]
        kit: Option<PathBuf>,
    },
    /// Check a model and list its tensors
    Inspect {
        /// A safetensors or .npz file, or a folder with one or with a shard index
        model: PathBuf,
    },
    /// Average models as the coordinator does
    Average {
        /// The models
        #[arg(value_name = "MODEL", required = true)]
        models: Vec<PathBuf>,
        /// One weight for each model [default: all 1]
        #[arg(long, value_name = "3,1", value_delimiter = ',', allow_hyphen_values = true, value_parser = weight)]
        weights: Vec<f64>,
        /// The safetensors file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// The demo's trainer, which its sites start
    #[command(hide = true)]
    DemoTrainer,
}

impl Cli {
    /// Reads the command line, or exits with status 2.
    pub(crate) fn read() -> Self {
        let cli = Self::parse();
        if let Command::Average { models, weights, .. } = &cli.command
            && !weights.is_empty()
            && weights.len() != models.len()
        {
            let message =
                format!("--weights has {} numbers for {} models; give one for each", weights.len(), models.len());
            Self::command().error(ErrorKind::WrongNumberOfValues, message).exit();
        }
        cli
    }
}

fn target(text: &str) -> Result<String, fedferry_net::Error> {
    Url::new(Scheme::Tcp, text).map(|url| url.target())
}

fn weight(text: &str) -> Result<f64, &'static str> {
    let weight = text.trim().parse().ok().filter(|weight: &f64| weight.is_finite() && *weight >= 0.0);
    weight.ok_or("a weight is a number, 0 or more")
}
