//! `provision` and `kit`: making kits, joining, renewing and revoking.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_job::kit::{
    self, Approval, Fingerprint, Issued, KitChange, NewMembers, Register, Signing,
};
use fedferry_job::support::names::{self, SERVER};
use fedferry_job::support::{Summary, printable};
use fedferry_net::Url;
use serde_json::{Value as Json, json};
use time::OffsetDateTime;
use tokio_util::sync::CancellationToken;

use crate::cli::{KitCommand, ProvisionArguments};

pub(super) fn run(command: KitCommand) -> Result<Summary> {
    match command {
        KitCommand::Request { kit, name } => request(&kit, name.as_deref().map(str::trim)),
        KitCommand::Sign {
            authority,
            request,
            out,
            renew,
            server,
            researcher,
        } => {
            let signing = match (researcher, renew) {
                _ if server => Signing::Server,
                (true, true) => Signing::ResearcherRenewal,
                (true, false) => Signing::NewResearcher,
                (false, true) => Signing::Renewal,
                (false, false) => Signing::NewSite,
            };
            sign(&authority, &request, signing, &out)
        }
        KitCommand::Accept { kit, file, root } => accept(&kit, &file, root.as_ref()),
        KitCommand::List { authority } => list(&authority),
        KitCommand::Revoke { authority, name } => revoke(&authority, name.trim()),
    }
}

fn request(folder: &Path, name: Option<&str>) -> Result<Summary> {
    let request = kit::request(folder, name)?;
    let meanwhile = if request.is_renewal {
        " The kit works as before until it accepts the answer."
    } else {
        ""
    };
    let text = format!(
        "Wrote {}, which holds no secret. Send it to whoever has the federation's authority.{meanwhile}\n\
         Read them the request's fingerprint by telephone:\n  {}",
        request.file.display(),
        request.fingerprint
    );
    let json = json!({
        "name": request.name,
        "request": request.file.to_string_lossy(),
        "fingerprint": request.fingerprint,
    });
    Ok(Summary::ok(text, json))
}

fn sign(authority: &Path, request: &Path, signing: Signing, out: &Path) -> Result<Summary> {
    let signed = Register::open(authority)?.sign(request, signing, out)?;
    let text = format!(
        "Wrote {}, the answer for {}. Send it only if they read you the same request's fingerprint:\n  {}\n\
         Read them the root's fingerprint, which a new kit needs for `fedferry kit accept --root`:\n  {}",
        out.display(),
        signed.name,
        signed.fingerprint,
        signed.root_fingerprint
    );
    let json = json!({
        "name": signed.name,
        "answer": out.to_string_lossy(),
        "fingerprint": signed.fingerprint,
        "root_fingerprint": signed.root_fingerprint,
    });
    Ok(Summary::ok(text, json))
}

fn accept(folder: &Path, answer: &Path, root: Option<&Fingerprint>) -> Result<Summary> {
    let accepted = kit::accept(folder, answer, root, ask_at_terminal)?;
    let outcome = match accepted.change {
        KitChange::Completed => "is complete",
        KitChange::Renewed => "is renewed; restart what runs on it",
        KitChange::None => "has that certificate already, so nothing is renewed",
    };
    let text = format!(
        "The kit of {} for {} {outcome}. Its root's fingerprint is\n  {}",
        printable(&accepted.name),
        printable(&accepted.server),
        accepted.root_fingerprint
    );
    let json = json!({
        "name": accepted.name,
        "server": accepted.server,
        "root_fingerprint": accepted.root_fingerprint,
    });
    Ok(Summary::ok(text, json))
}

fn ask_at_terminal(root: &Fingerprint) -> Result<()> {
    let question = format!(
        "The answer's root has the fingerprint\n  {root}\nHas the authority read you the same?"
    );
    let remedy = "nothing shows yet that it is from your federation; have the authority read you its root's fingerprint, and add --root FINGERPRINT";
    ensure!(
        crate::ui::confirm(&question, remedy)?,
        "its root has not been confirmed, so the kit is unchanged"
    );
    Ok(())
}

fn list(authority: &Path) -> Result<Summary> {
    let register = Register::open(authority)?;
    let mut certificates = register.certificates().to_vec();
    certificates.sort_by(|a, b| a.name.cmp(&b.name));
    let width = certificates.iter().map(|issued| issued.name.len()).max();
    let width = width.unwrap_or(0).min(names::MAX_NAME);
    let mut lines = Vec::new();
    let mut listed = Vec::new();
    for issued in &certificates {
        let expires = OffsetDateTime::from_unix_timestamp(issued.expires)?.date();
        let state = state(issued);
        lines.push(format!(
            "{:width$}  {state:7}  expires {expires}  key {}",
            printable(&issued.name),
            printable(&issued.fingerprint)
        ));
        listed.push(json!({
            "name": issued.name,
            "kind": issued.kind,
            "state": state,
            "expires": expires.to_string(),
            "fingerprint": issued.fingerprint,
        }));
    }
    let root = register.root_fingerprint()?;
    lines.push(format!("The root's fingerprint is {root}"));
    let json = json!({"certificates": listed, "root_fingerprint": root});
    Ok(Summary::ok(lines.join("\n"), json))
}

fn state(issued: &Issued) -> &'static str {
    if issued.revoked.is_some() {
        "revoked"
    } else if issued.expires < OffsetDateTime::now_utc().unix_timestamp() {
        "expired"
    } else {
        "valid"
    }
}

fn revoke(authority: &Path, site: &str) -> Result<Summary> {
    let mut register = Register::open(authority)?;
    register.revoke(site)?;
    let list = register.revocation_list();
    let text = format!(
        "Revoked {site}. That takes effect once you copy {} into the startup folder of the server's kit.",
        list.display()
    );
    let json = json!({"name": site, "list": list.to_string_lossy()});
    Ok(Summary::ok(text, json))
}

pub(super) fn write(arguments: ProvisionArguments, stop: &CancellationToken) -> Result<Summary> {
    let (folder, authority) = (&arguments.dir, arguments.authority.as_deref());
    let server = Url::new(arguments.scheme, &arguments.server)?;
    let trimmed = |names: &[String]| names.iter().map(|it| it.trim().into()).collect();
    let members = NewMembers {
        sites: trimmed(&arguments.sites),
        researchers: trimmed(&arguments.researchers),
        approval: if arguments.no_approval {
            Approval::Waived
        } else {
            Approval::Needed
        },
    };
    kit::provision(folder, &server, &members, authority, stop)?;
    let kit = |name: &str| folder.join(name).to_string_lossy().into_owned();
    let mut text = format!(
        "Wrote the kits for {server}. Each holds a private key: give it only to its owner.\n"
    );
    write!(text, "  fedferry serve {}", kit(SERVER))?;
    for site in &members.sites {
        write!(text, "\n  fedferry site {}", kit(site))?;
    }
    let submitters = members.researchers.iter().map(String::as_str);
    for name in submitters.chain(members.researchers.is_empty().then_some(SERVER)) {
        write!(text, "\n  fedferry submit {} JOB.toml", kit(name))?;
    }
    let names = members.names().chain([SERVER]);
    let kits: Json = names.map(|name| (name, kit(name))).collect();
    if members.approval == Approval::Needed && !members.sites.is_empty() {
        text += "\nA site runs an app only once its operator has approved it. A job that waits for that shows the command.";
    }
    let mut root = None;
    if let Some(authority) = authority {
        let fingerprint = root.insert(kit::Register::open(authority)?.root_fingerprint()?);
        write!(
            text,
            "\nThe root key is in {}. Back it up and give it to nobody: it can make a certificate for any name.\n\
             A site or a researcher joins with `fedferry kit request`. The root's fingerprint is\n  {fingerprint}",
            authority.display()
        )?;
    }

    let json = json!({"kits": kits, "root_fingerprint": root});
    Ok(Summary::ok(text, json))
}
