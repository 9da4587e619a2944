//! The command line.

mod arguments;
mod help;
mod kit;
mod remote;
mod values;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use fedferry_job::support::limits;
use fedferry_net::Url;

use crate::ui::{LogFormat, logs};
use values::monitor;

pub(crate) use arguments::{
    Algorithm, AverageArguments, Experiment, JobArguments, ServeArguments, SiteArguments,
    StatelessStrategy,
};
pub(crate) use kit::{KitCommand, ProvisionArguments};
pub(crate) use remote::{JobOnServer, RemoteCommand};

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
    /// How log lines are written
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,
    /// The least that is logged: debug, info, warning or error
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", value_parser = logs::parse_level)]
    pub(crate) log_level: tracing::Level,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the built-in job: three sites learn handwritten digits together
    #[command(after_help = "Example:\n  fedferry demo --rounds 20 --out digits")]
    Demo {
        /// How many rounds
        #[arg(long, value_name = "N", default_value_t = 40, value_parser = clap::value_parser!(u64).range(1..=100_000))]
        rounds: u64,
        /// The output folder [default: a new one under runs/]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Write a small job with a Python trainer, to start from
    #[command(after_help = "Example:\n  fedferry new my-job")]
    New {
        /// The job's folder
        dir: PathBuf,
        /// Start from this example, in place of plain federated averaging
        #[arg(long, value_name = "NAME")]
        from: Option<Algorithm>,
    },
    /// Run a job with its coordinator and all of its sites on this machine
    #[command(after_help = "Example:\n  fedferry run my-job/job.toml --out results")]
    Run {
        #[command(flatten)]
        job: JobArguments,
        #[command(flatten)]
        experiment: Experiment,
        /// The output folder; one that was used before goes on from its last round [default: a new one under runs/]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Serve a live page, /status.json and /metrics on this port of loopback, or with a token on this address
        #[arg(long, value_name = "[IP:]PORT", value_parser = monitor)]
        monitor: Option<SocketAddr>,
        /// Give the terminal to this site's trainer, or to the "workflow", so that breakpoint() works and nothing times out
        #[arg(long, value_name = "SITE")]
        debug: Option<String>,
    },
    /// Write a job's report again, or compare several runs
    #[command(
        after_help = "Example:\n  fedferry report runs/a runs/b --out comparison.html --csv scores.csv"
    )]
    Report {
        /// The jobs' output folders, or that of a sweep
        #[arg(value_name = "OUT", required = true)]
        folders: Vec<PathBuf>,
        /// The page to write [default: OUT/report.html, or comparison.html for several]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Also write the evaluation as a table
        #[arg(long, value_name = "FILE")]
        csv: Option<PathBuf>,
        /// Also save each chart as an SVG file in this folder
        #[arg(long, value_name = "DIR")]
        figures: Option<PathBuf>,
    },
    /// Write the kits for a coordinator, its sites and its researchers
    #[command(
        after_help = "Example:\n  fedferry provision kits --server fl.example.org:8002 --sites site-1,site-2"
    )]
    Provision(ProvisionArguments),
    /// Add a site or a researcher with a key of their own, renew a kit, or revoke one
    #[command(
        subcommand,
        after_help = "Example:\n  fedferry kit request my-kit --name site-3"
    )]
    Kit(KitCommand),
    /// Run a standing server that researchers submit jobs to, or coordinate just one job
    #[command(after_help = "Example:\n  fedferry serve kits/server --monitor 9464")]
    Serve(ServeArguments),
    #[command(flatten)]
    Remote(RemoteCommand),
    /// Run a site until it is stopped
    #[command(after_help = "Example:\n  fedferry site kits/site-1 --monitor 9464")]
    Site(SiteArguments),
    /// Show what the site or the coordinator that runs on a kit is doing
    #[command(after_help = "Example:\n  fedferry status kits/site-1")]
    Status {
        /// The site's kit, or the server's
        kit: PathBuf,
    },
    /// Check a kit, its way to the server and a site's machine, and name all that is wrong
    #[command(after_help = "Example:\n  fedferry doctor kits/site-1")]
    Doctor {
        /// A site's kit, or a researcher's
        kit: PathBuf,
        /// The Python that has NVFlare, as given to `fedferry site` [default: python3]
        #[arg(long, value_name = "PATH")]
        python: Option<PathBuf>,
    },
    /// List the apps that wait for this site's approval
    #[command(after_help = "Example:\n  fedferry review kits/site-1")]
    Review {
        /// The site's kit
        kit: PathBuf,
    },
    /// Let an app run at this site
    #[command(after_help = "Example:\n  fedferry approve kits/site-1 9f2c41d07be3")]
    Approve {
        /// The site's kit
        kit: PathBuf,
        /// The app's hash from `review`, or at least its first 8 digits
        hash: String,
    },
    /// Refuse an app, or withdraw its approval and end its job
    #[command(
        after_help = "Example:\n  fedferry reject kits/site-1 9f2c41d07be3 --reason unreviewed"
    )]
    Reject {
        /// The site's kit
        kit: PathBuf,
        /// The app's hash from `review`, or at least its first 8 digits
        hash: String,
        /// What the server is told
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Show how much of each dataset's privacy budget a site has spent
    #[command(after_help = "Example:\n  fedferry privacy kits/site-1")]
    Privacy {
        /// The site's kit
        kit: PathBuf,
    },
    /// List the masked sums that a site has added to, or let it add to another sum of one model
    #[command(after_help = "Example:\n  fedferry forget kits/site-1 5be0c41d")]
    Forget {
        /// The site's kit
        kit: PathBuf,
        /// The sum's id, or at least its first 8 digits [default: only list them]
        id: Option<String>,
    },
    /// List the models and state that a site keeps of each study, or remove those of one
    #[command(after_help = "Example:\n  fedferry discard kits/site-1 3fa85f64")]
    Discard {
        /// The site's kit
        kit: PathBuf,
        /// The study's id, or at least its first 8 digits [default: only list them]
        study: Option<String>,
    },
    /// Verify an audit record, and sum up what has left a site, or who did what at a standing server
    #[command(after_help = "Example:\n  fedferry audit kits/site-1")]
    Audit {
        /// The site's kit or a copy of its record, or the server's kit
        kit: PathBuf,
        /// Sum up only this job, with all of its attempts
        #[arg(long, value_name = "ID")]
        job: Option<String>,
    },
    /// Listen, take one model, and exit
    #[command(
        after_help = "Example:\n  fedferry receive tcp://0.0.0.0:8003 --out model.safetensors --kit kits/server"
    )]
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
    #[command(
        after_help = "Example:\n  fedferry send model.safetensors tcp://fl.example.org:8003 --kit kits/site-1"
    )]
    Send {
        /// A safetensors or .npz file, or a folder with one or with a shard index
        model: PathBuf,
        /// Where the receiver listens, such as tcp://127.0.0.1:8002
        url: Url,
        /// A kit, for mutual TLS; without one, only loopback addresses are accepted
        #[arg(long)]
        kit: Option<PathBuf>,
    },
    /// List a model's tensors, the files that a job would send, or the way that an NVFlare job would run
    #[command(after_help = "Example:\n  fedferry inspect model.safetensors")]
    Inspect {
        /// A safetensors or .npz file, a folder with one or with a shard index, a job file, or an NVFlare job's folder
        model: PathBuf,
    },
    /// Average models as the coordinator does
    #[command(
        after_help = "Example:\n  fedferry average a.safetensors b.safetensors --weights 3,1 --out mean.safetensors"
    )]
    Average(AverageArguments),
    /// Print the script that completes commands in a shell
    #[command(
        after_help = "Example:\n  fedferry completions bash > ~/.local/share/bash-completion/completions/fedferry"
    )]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// The demo's trainer, which its sites start
    #[command(hide = true)]
    DemoTrainer,
    /// What a site's Slurm job runs on its compute node
    #[command(hide = true)]
    SlurmRelay { folder: PathBuf },
}

impl Cli {
    /// Reads the command line, or exits with status 2.
    pub(crate) fn read() -> Self {
        let matches = help::grouped(Self::command()).get_matches();
        let cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let Command::Average(average) = &cli.command
            && let Some(message) = average.conflict()
        {
            Self::command()
                .error(ErrorKind::ArgumentConflict, message)
                .exit();
        }
        cli
    }
}

impl Command {
    /// Whether it runs until it is stopped.
    pub(crate) fn is_service(&self) -> bool {
        matches!(
            self,
            Self::Site(_) | Self::Serve(ServeArguments { job: None, .. })
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_s_help_has_an_example_that_parses_and_the_manual_has_its_flags() {
        let manual =
            std::fs::read_to_string(xtask::root().join("docs/reference/commands.md")).unwrap();
        let cli = Cli::command();
        let shown = cli.get_subcommands().filter(|it| !it.is_hide_set());
        let commands = shown.flat_map(|command| match command.get_name() {
            "kit" => command
                .get_subcommands()
                .map(|it| (format!("kit {}", it.get_name()), it))
                .collect(),
            name => vec![(name.to_owned(), command)],
        });
        for (name, command) in commands {
            let help = command.get_after_help().unwrap().to_string();
            let words: Vec<_> = help
                .split_whitespace()
                .skip(1)
                .take_while(|word| *word != ">")
                .collect();
            assert!(
                words[1..].join(" ").starts_with(&name) && Cli::try_parse_from(&words).is_ok(),
                "{help}"
            );
            let rows = manual
                .lines()
                .filter(|line| line.starts_with(&format!("| `{name} ")));
            let row: String = rows.collect();
            assert!(!row.is_empty(), "{name}");
            let mut flags = command
                .get_arguments()
                .filter(|it| !it.is_hide_set())
                .filter_map(|it| it.get_long());
            assert!(
                flags.all(|flag| row.contains(&format!("--{flag}"))),
                "{row}"
            );
        }
    }
}
