//! `serve`: a standing server, or one that runs a single job.

use std::net::{IpAddr, Ipv6Addr, TcpListener};

use anyhow::Result;
use fedferry_coordinator::{PreparedStudy, Server, ServerOptions, StandingServer};
use fedferry_job::kit::Kit;
use fedferry_job::kit::state_folder;
use fedferry_job::support::{Meters, Summary};
use fedferry_net::Url;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio_util::sync::CancellationToken;

use super::GlobalOptions;
use crate::cli::{JobArguments, ServeArguments};
use crate::ui::{server_options, viewers};

pub(super) async fn run(
    arguments: ServeArguments,
    options: &GlobalOptions,
    stop: &CancellationToken,
) -> Result<Summary> {
    let kit = Kit::open_server(&arguments.kit)?;
    let listen = arguments
        .listen
        .unwrap_or_else(|| usual_address(&kit.server_url));
    let listen = Url::new(kit.server_url.scheme, &listen)?;
    raise_limit_on_open_files();
    let Some(job) = arguments.job else {
        let settings = ServerOptions {
            limits: options.limits,
            // A job's owner sees how far each transfer is in its snapshot.
            transfer_meters: Meters::default(),
            work_meters: Meters::default(),
        };
        let server = StandingServer::open(kit, arguments.jobs, arguments.monitor, settings).await?;
        options.log.copy_jobs_to(server.job_logs())?;
        server.run(&listen, stop).await?;
        return Ok(Summary::done());
    };

    let job = super::read_job_for_real_sites(JobArguments {
        job,
        set: arguments.set,
        evaluate: arguments.evaluate,
    })?;
    // Not the folder of `run`, or a rehearsal's rounds would count as the federation's.
    let out = arguments.out.unwrap_or_else(|| {
        if job.only_evaluates() {
            super::unused(&job.default_folder())
        } else {
            job.default_folder().with_extension("served")
        }
    });
    let sites = job.sites.clone();
    let kit_folder = kit.folder.clone();
    let mut viewers = viewers(arguments.monitor).await?;
    viewers.keep_token_in(&state_folder(&kit_folder))?;
    let server = Server::for_sites(kit, &sites, server_options(options.limits))?;
    let prepared = PreparedStudy::new(job, &out, &server).await?;
    // The port comes first, so that a second `serve` on it leaves the output folder alone.
    let url = server.listen(&listen).await?;
    let study = prepared.open(&server).await?;
    viewers.answer_status(&kit_folder, url.port);
    tracing::info!("listening on {url} for {}", sites.join(", "));
    let finished = study.run(viewers, stop).await;
    server.shut_down().await;
    finished?.summary()
}

/// A cloud machine does not own the address that its `public` name leads to.
fn usual_address(public: &Url) -> String {
    match public.host.parse::<IpAddr>() {
        _ if public.is_loopback() => public.target(),
        Ok(IpAddr::V6(_)) => format!("[::]:{}", public.port),
        // A name may lead to either kind of address, and `::` takes both.
        Err(_) if has_ipv6() => format!("[::]:{}", public.port),
        _ => format!("0.0.0.0:{}", public.port),
    }
}

/// Each site takes a socket and each job some files, and the usual soft limit is 1,024.
pub(super) fn raise_limit_on_open_files() {
    let mut open_files = getrlimit(Resource::Nofile);
    open_files.current = open_files.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, open_files) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

fn has_ipv6() -> bool {
    TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok()
}
