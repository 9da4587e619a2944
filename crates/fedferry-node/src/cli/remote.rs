//! The commands with which a researcher uses a standing server.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use fedferry_coordinator::JobId;
use fedferry_job::spec::Override;

use super::values::monitor;
use super::{Experiment, JobArguments};

#[derive(Subcommand)]
pub(crate) enum RemoteCommand {
    /// Sign a job and send it to a standing server
    #[command(after_help = "Example:\n  fedferry submit kits/ana job.toml --set config.lr=0.1")]
    Submit {
        /// A researcher's kit, or the server's
        kit: PathBuf,
        #[command(flatten)]
        job: JobArguments,
        #[command(flatten)]
        experiment: Experiment,
        /// Also watch the job, and fetch its results into this folder
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Meanwhile serve its live page on this port of loopback, or with a token on this address
        #[arg(long, value_name = "[IP:]PORT", value_parser = monitor, requires = "out")]
        monitor: Option<SocketAddr>,
    },
    /// Ask a standing server's sites whether a job could start, with none of its code run
    #[command(after_help = "Example:\n  fedferry check kits/ana job.toml")]
    Check {
        /// A researcher's kit, or the server's
        kit: PathBuf,
        #[command(flatten)]
        job: JobArguments,
    },
    /// List a standing server's jobs
    #[command(after_help = "Example:\n  fedferry jobs kits/ana")]
    Jobs {
        /// A researcher's kit, or the server's
        kit: PathBuf,
    },
    /// List a standing server's sites, with their versions and free resources
    #[command(after_help = "Example:\n  fedferry sites kits/ana")]
    Sites {
        /// A researcher's kit, or the server's
        kit: PathBuf,
    },
    /// List the datasets of a standing server's sites, or check a site's own and show how they are read
    #[command(after_help = "Example:\n  fedferry datasets kits/ana")]
    Datasets {
        /// A researcher's kit, the server's, or a site's
        kit: PathBuf,
    },
    /// Follow a job on a standing server to its end; Ctrl-C leaves it running
    #[command(after_help = "Example:\n  fedferry watch kits/ana 3fa85f64 --monitor 8080")]
    Watch {
        #[command(flatten)]
        job: JobOnServer,
        /// Serve its live page on this port of loopback, or with a token on this address
        #[arg(long, value_name = "[IP:]PORT", value_parser = monitor)]
        monitor: Option<SocketAddr>,
    },
    /// Stop a job on a standing server, with its finished rounds kept
    #[command(after_help = "Example:\n  fedferry stop kits/ana 3fa85f64")]
    Stop {
        #[command(flatten)]
        job: JobOnServer,
    },
    /// Go on with a job that has ended on a standing server
    #[command(after_help = "Example:\n  fedferry resume kits/ana 3fa85f64 --set rounds=20")]
    Resume {
        #[command(flatten)]
        job: JobOnServer,
        /// A mended job file, in place of the earlier one and its --set [default: the job as it was]
        #[arg(value_name = "JOB.toml")]
        file: Option<PathBuf>,
        /// Change a key of the job file, such as config.lr=0.1; it may be given several times
        #[arg(long, value_name = "KEY=VALUE")]
        set: Vec<Override>,
    },
    /// Bring a job's results from a standing server, also while it runs
    #[command(after_help = "Example:\n  fedferry fetch kits/ana 3fa85f64 --out results")]
    Fetch {
        #[command(flatten)]
        job: JobOnServer,
        /// A new folder, or one that this job was fetched into before
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Delete a job that has ended from a standing server, with its results
    #[command(after_help = "Example:\n  fedferry remove kits/ana 3fa85f64 --yes")]
    Remove {
        #[command(flatten)]
        job: JobOnServer,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub(crate) struct JobOnServer {
    /// The kit of the job's owner, or the server's
    pub(crate) kit: PathBuf,
    /// The job's id, as `submit` and `jobs` show it
    pub(crate) id: JobId,
}

impl RemoteCommand {
    pub(crate) fn kit(&self) -> &Path {
        match self {
            Self::Submit { kit, .. }
            | Self::Check { kit, .. }
            | Self::Jobs { kit }
            | Self::Sites { kit }
            | Self::Datasets { kit } => kit,
            Self::Watch { job, .. }
            | Self::Stop { job }
            | Self::Resume { job, .. }
            | Self::Fetch { job, .. }
            | Self::Remove { job, .. } => &job.kit,
        }
    }
}
