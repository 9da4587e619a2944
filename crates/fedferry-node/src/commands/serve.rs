use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::Result;
use fedferry_net::Url;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_util::sync::CancellationToken;

use crate::coordinator::{Coordinator, Viewers};
use crate::job::Job;
use crate::kit::Kit;
use crate::ui::Summary;

pub(super) async fn run(
    kit: Kit,
    job: Job,
    out: Option<PathBuf>,
    listen: Option<String>,
    monitor: Option<SocketAddr>,
    stop: &CancellationToken,
) -> Result<Summary> {
    let public = &kit.server_url;
    // A cloud machine does not own the address that its public name leads to.
    let usual = match public.host.parse::<IpAddr>() {
        _ if public.is_loopback() => public.target(),
        Ok(IpAddr::V6(_)) => format!("[::]:{}", public.port),
        // A name may lead to either kind of address, and `::` takes both.
        Err(_) if has_ipv6() => format!("[::]:{}", public.port),
        _ => format!("0.0.0.0:{}", public.port),
    };
    let listen = Url::new(public.scheme, &listen.unwrap_or(usual))?;
    // Not the folder of `run`, or a rehearsal's rounds would count as the federation's.
    let out = out.unwrap_or_else(|| {
        if job.only_evaluates() {
            super::run::unused(&job.default_folder())
        } else {
            job.default_folder().with_extension("served")
        }
    });
    // Each site takes a socket and a file, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most,
            maximum: most,
        },
    ) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
    let sites = job.sites.join(", ");
    let kit_folder = kit.folder.clone();
    let mut viewers = Viewers::listen(monitor).await?;
    viewers.keep_token_in(&kit_folder.join(".fedferry"))?;
    let coordinator = Coordinator::open(kit, job, &out, &listen).await?;
    viewers.answer_status(&kit_folder, coordinator.url().port);
    tracing::info!("listening on {} for {sites}", coordinator.url());
    coordinator.run(viewers, stop).await?.summary()
}

fn has_ipv6() -> bool {
    TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok()
}
