use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use fedferry_job::kit::{self, Approval};
use fedferry_job::support::Summary;
use fedferry_job::support::names::SERVER;
use fedferry_net::Url;
use serde_json::{Value as Json, json};
use tokio_util::sync::CancellationToken;

pub(super) fn write(
    folder: &Path,
    server: &Url,
    sites: &[String],
    authority: Option<&Path>,
    approval: Approval,
    stop: &CancellationToken,
) -> Result<Summary> {
    let sites: Vec<_> = sites.iter().map(|site| site.trim().to_owned()).collect();
    kit::provision(folder, server, &sites, authority, approval, stop)?;
    let kit = |name: &str| folder.join(name).to_string_lossy().into_owned();
    let mut text = format!(
        "Wrote the kits for {server}. Each holds a private key: give it only to its owner.\n"
    );
    write!(text, "  fedferry serve {} JOB.toml", kit(SERVER))?;
    sites
        .iter()
        .try_for_each(|site| write!(text, "\n  fedferry site {}", kit(site)))?;
    if approval == Approval::Needed && !sites.is_empty() {
        text += "\nA site runs an app only once its operator has approved it. `serve` prints the command for that.";
    }
    let mut root = None;
    if let Some(authority) = authority {
        let fingerprint = root.insert(kit::Register::open(authority)?.root_fingerprint()?);
        write!(
            text,
            "\nThe root key is in {}. Back it up and give it to nobody: it can make a certificate for any name.\n\
             A site joins with `fedferry kit request`. The root's fingerprint is\n  {fingerprint}",
            authority.display()
        )?;
    }
    let kits: Json = sites
        .iter()
        .map(String::as_str)
        .chain([SERVER])
        .map(|name| (name, kit(name)))
        .collect();
    Ok(Summary {
        text,
        json: json!({"ok": true, "kits": kits, "root_fingerprint": root}),
    })
}
