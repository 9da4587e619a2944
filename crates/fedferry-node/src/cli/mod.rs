//! The command line.

mod remote;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use fedferry_job::kit::Fingerprint;
use fedferry_job::spec::{Override, Sweep};
use fedferry_job::support::{counted, limits};
use fedferry_net::{Scheme, Url};

use crate::ui::{LogFormat, logs};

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
        /// Write this algorithm as a workflow, in place of plain federated averaging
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
        /// The jobs' output folders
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
        /// The site's kit, or the server's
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

#[derive(Subcommand)]
pub(crate) enum KitCommand {
    /// At a site or a researcher: make a key, and write KIT/request.pem
    #[command(after_help = "Example:\n  fedferry kit request my-kit --name site-3")]
    Request {
        /// A new folder, or the kit to renew
        kit: PathBuf,
        /// The site's name, or the researcher's [default: that of the kit to renew]
        #[arg(long)]
        name: Option<String>,
    },
    /// At the authority: answer a request
    #[command(after_help = "Example:\n  fedferry kit sign authority request.pem --out site-3.pem")]
    Sign {
        /// The folder from `provision --authority`
        authority: PathBuf,
        /// The request.pem of a kit
        request: PathBuf,
        /// The answer, which goes back to that kit
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// The request is from a site or a researcher that has had a certificate before
        #[arg(long)]
        renew: bool,
        /// The request is from the server's kit
        #[arg(long)]
        server: bool,
        /// The request is from a researcher, who may then submit jobs
        #[arg(long, conflicts_with = "server")]
        researcher: bool,
    },
    /// At a site or a researcher: complete the kit with the answer
    #[command(after_help = "Example:\n  fedferry kit accept my-kit site-3.pem")]
    Accept {
        /// The kit that has made the request
        kit: PathBuf,
        /// The answer from `kit sign`
        file: PathBuf,
        /// The root's fingerprint, as the authority has read it to you [default: ask at the terminal; a renewal needs none]
        #[arg(long, value_name = "FINGERPRINT")]
        root: Option<Fingerprint>,
    },
    /// Show who has a certificate, and until when
    #[command(after_help = "Example:\n  fedferry kit list authority")]
    List {
        /// The folder from `provision --authority`
        authority: PathBuf,
    },
    /// Bar a site or a researcher, by writing AUTHORITY/revoked.pem
    #[command(after_help = "Example:\n  fedferry kit revoke authority site-3")]
    Revoke {
        /// The folder from `provision --authority`
        authority: PathBuf,
        /// The site's name, or the researcher's
        name: String,
    },
}

#[derive(Args)]
pub(crate) struct ProvisionArguments {
    /// Where the kits go
    pub(crate) dir: PathBuf,
    /// The address at which sites reach the coordinator
    #[arg(long, value_name = "HOST:PORT", value_parser = target)]
    pub(crate) server: String,
    /// The names of the sites whose kits and keys are to be made here
    #[arg(
        long,
        value_name = "A,B",
        value_delimiter = ',',
        required_unless_present = "authority"
    )]
    pub(crate) sites: Vec<String>,
    /// The names of the researchers whose kits and keys are to be made here
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub(crate) researchers: Vec<String>,
    /// Keep the root key in this folder, so that sites can join, renew and be revoked later
    #[arg(long, value_name = "DIR")]
    pub(crate) authority: Option<PathBuf>,
    /// Let these sites run every app without approval, if all their machines are yours
    #[arg(long, requires = "sites")]
    pub(crate) no_approval: bool,
    /// How frames are carried: tcp, http or grpc
    #[arg(long, value_name = "S", default_value = "tcp")]
    pub(crate) scheme: Scheme,
}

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

impl Cli {
    /// Reads the command line, or exits with status 2.
    pub(crate) fn read() -> Self {
        let cli = Self::parse();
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

impl AverageArguments {
    /// Why its arguments do not go together, if they do not.
    fn conflict(&self) -> Option<String> {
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

fn target(text: &str) -> Result<String, fedferry_net::Error> {
    Url::new(Scheme::Tcp, text).map(|url| url.target())
}

fn weight(text: &str) -> Result<f64, &'static str> {
    let weight = text
        .trim()
        .parse()
        .ok()
        .filter(|weight: &f64| weight.is_finite() && *weight >= 0.0);
    weight.ok_or("a weight is a number, 0 or more")
}

fn monitor(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text
        .trim_start_matches("localhost:")
        .parse()
        .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| "write a port, or an address and port such as 0.0.0.0:9464")
}

fn days(text: &str) -> Result<Duration, &'static str> {
    match text.parse::<u32>() {
        Ok(days @ 1..) => Ok(days * Duration::from_hours(24)),
        _ if text == "never" => Ok(Duration::MAX),
        _ => Err("write a number of days from 1, or never"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_s_help_has_an_example_that_parses_and_the_manual_has_its_flags() {
        let manual = std::fs::read_to_string(xtask::root().join("docs/commands.md")).unwrap();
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
