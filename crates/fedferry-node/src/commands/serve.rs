use std::net::{IpAddr, Ipv6Addr, TcpListener};

use anyhow::Result;
use fedferry_coordinator::{PreparedStudy, Server};
use fedferry_job::kit::Kit;
use fedferry_job::support::{Limits, Summary};
use fedferry_net::Url;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio_util::sync::CancellationToken;

use crate::cli::ServeArguments;
use crate::ui::{server_options, viewers};

pub(super) async fn run(
    arguments: ServeArguments,
    limits: Limits,
    stop: &CancellationToken,
) -> Result<Summary> {
    let kit = Kit::open_server(&arguments.kit)?;
    let job = super::read_job(arguments.job)?;
    let public = &kit.server_url;
    // A cloud machine does not own the address that its public name leads to.
    let usual = match public.host.parse::<IpAddr>() {
        _ if public.is_loopback() => public.target(),
        Ok(IpAddr::V6(_)) => format!("[::]:{}", public.port),
        // A name may lead to either kind of address, and `::` takes both.
        Err(_) if has_ipv6() => format!("[::]:{}", public.port),
        _ => format!("0.0.0.0:{}", public.port),
    };
    let listen = Url::new(public.scheme, &arguments.listen.unwrap_or(usual))?;
    // Not the folder of `run`, or a rehearsal's rounds would count as the federation's.
    let out = arguments.out.unwrap_or_else(|| {
        if job.only_evaluates() {
            super::run::unused(&job.default_folder())
        } else {
            job.default_folder().with_extension("served")
        }
    });
    // Each site takes a socket and a file, and the usual soft limit is 1,024.
    let mut open_files = getrlimit(Resource::Nofile);
    open_files.current = open_files.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, open_files) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
    let sites = job.sites.clone();
    let kit_folder = kit.folder.clone();
    let mut viewers = viewers(arguments.monitor).await?;
    viewers.keep_token_in(&kit_folder.join(".fedferry"))?;
    let prepared = PreparedStudy::new(job, &out).await?;
    // The port comes first, so that a second `serve` on it leaves the output folder alone.
    let server = Server::listen(kit, &sites, &listen, server_options(limits)).await?;
    let study = prepared.open(&server).await?;
    viewers.answer_status(&kit_folder, server.url().port);
    tracing::info!("listening on {} for {}", server.url(), sites.join(", "));
    let finished = study.run(viewers, stop).await;
    server.shut_down().await;
    finished?.summary()
}

fn has_ipv6() -> bool {
    TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok()
}
