//! Which sites have joined, and the proof that each message must carry.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use fedferry_core::{Map, Shareable, Value};
use fedferry_net::{Arrival, Builder, Cell, Fault, Identity, Message, Request, Roots};
use tokio::sync::watch;
use tokio::time::Instant;
use uuid::Uuid;

use super::board::{Board, Standing};
use crate::kit::Kit;
use crate::protocol::{code, member};
use crate::{limits, lock};

const MAX_REASON: usize = 16 << 10;

pub(super) struct Members {
    project: String,
    identity: Identity,
    roots: Roots,
    sites: Mutex<BTreeMap<String, Member>>,
    /// The sites that have sent a heartbeat, and so put their token on their replies.
    pub(super) ready: watch::Sender<BTreeSet<String>>,
}

#[derive(Default)]
struct Member {
    nonce: Option<String>,
    token: Option<String>,
}

/// The site that a cell belongs to.
pub(super) fn site_of(cell: &str) -> &str {
    cell.split('.').next().unwrap_or(cell)
}

impl Members {
    pub(super) fn new(kit: &Kit, sites: &[String]) -> Self {
        let sites = Mutex::new(sites.iter().map(|site| (site.clone(), Member::default())).collect());
        let (project, identity, roots) = (kit.project.clone(), kit.identity.clone(), kit.roots.clone());
        Self { project, identity, roots, sites, ready: watch::Sender::default() }
    }

    /// Lets in only the job's sites, and from them only what carries their token.
    pub(super) fn protect(self: &Arc<Self>, builder: Builder) -> Builder {
        let (admitting, guarding) = (self.clone(), self.clone());
        builder
            .admit(move |peer| match lock(&admitting.sites).contains_key(site_of(peer)) {
                true => Ok(()),
                false => Err(format!("{peer} is not among this job's sites")),
            })
            .guard(move |arrival| guarding.authenticate(arrival).ok_or_else(|| "the site's token is not valid".into()))
    }

    fn authenticate(&self, arrival: &Arrival<'_>) -> Option<()> {
        if arrival.channel == member::CHANNEL && [member::CHALLENGE, member::REGISTER].contains(&arrival.topic) {
            return Some(());
        }
        let (site, shown) = (site_of(arrival.origin), arrival.headers.str(member::TOKEN)?);
        let mut sites = lock(&self.sites);
        let known = &mut sites.get_mut(site)?.token;
        if known.is_none() {
            // A token from before a restart is as good as new, since our own key signed it.
            let signature = BASE64_STANDARD.decode(arrival.headers.str(member::TOKEN_SIGNATURE)?).ok()?;
            let is_ours = self.identity.certificate().has_signed(format!("{site}{shown}").as_bytes(), &signature);
            *known = is_ours.then(|| shown.into());
        }
        (known.as_deref() == Some(shown)).then_some(())
    }

    pub(super) fn serve(self: &Arc<Self>, cell: &Cell, board: &Arc<Board>) {
        let (members, board) = (self.clone(), board.clone());
        cell.handle(member::CHANNEL, "*", move |request| {
            let (members, board) = (members.clone(), board.clone());
            async move { members.answer(&board, request).await }
        });
    }

    async fn answer(&self, board: &Board, request: Request) -> Result<Message, Fault> {
        let (site, Message { headers, body, .. }) = (site_of(&request.origin), request.message);
        let fields = Shareable::try_from(body.value().await?).unwrap_or_default().fields;
        match request.topic.as_str() {
            member::CHALLENGE => self.challenge(&request.origin, &headers).map_err(Fault::new),
            member::REGISTER => {
                let reply = self
                    .register(site, &headers, &fields)
                    .inspect_err(|error| tracing::warn!("refused {site}: {error}"));
                let reply = reply.map_err(Fault::unauthenticated)?;
                self.leave(board, site, "it was restarted");
                Ok(reply)
            }
            member::HEARTBEAT => {
                self.ready.send_if_modified(|ready| ready.insert(site.into()));
                let is_given_up = board.read(|state| state.sites.get(site).is_some_and(|it| *it != Standing::Running));
                let is_older = |id: &&Value| id.as_str() != Some(&board.run_id);
                let jobs = headers.list(member::JOB_IDS).iter().filter(|id| is_given_up || is_older(id));
                let stale = jobs.chain(headers.list(member::HELD_FOR).iter().filter(is_older));
                Ok(Message::default().with_header(member::ABORT_JOBS, stale.cloned().collect::<Value>()))
            }
            member::OUTCOME => {
                if fields.str("job_id") == Some(&board.run_id) {
                    let reason = fields.str("reason").unwrap_or("it gave no reason");
                    let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
                    let ending = match fields.get("code").and_then(Value::as_i64) {
                        Some(code::DONE) => Standing::Ended(None),
                        Some(code::ABORTED | code::INFRASTRUCTURE) => Standing::Away(reason.into()),
                        _ => Standing::failed(reason),
                    };
                    board.end(site, ending);
                }
                Ok(Message::default())
            }
            member::QUIT => {
                self.leave(board, site, "it has shut down");
                Ok(Message::default())
            }
            other => Err(Fault::new(format!("the coordinator does not know {other:?}"))),
        }
    }

    fn leave(&self, board: &Board, site: &str, cause: &str) {
        self.ready.send_if_modified(|ready| ready.remove(site));
        board.end(site, Standing::Away(cause.into()));
    }

    fn challenge(&self, origin: &str, headers: &Map) -> Result<Message> {
        let (name, nonce) = (&self.identity.certificate().name, Uuid::new_v4().to_string());
        // Only ever a UUID: signing any text that a site likes would let it forge tokens.
        let theirs =
            headers.str("nonce").filter(|nonce| Uuid::try_parse(nonce).is_ok()).context("the nonce is not a UUID")?;
        // A cell below a site's, such as its doctor, must not spoil the site's own registration.
        if let Some(member) = lock(&self.sites).get_mut(origin) {
            member.nonce = Some(nonce.clone());
        }
        let proof = Shareable::new()
            .with("nonce", nonce)
            .with("cn", name)
            .with(member::FEDFERRY_VERSION, env!("CARGO_PKG_VERSION"))
            .with("cert", Bytes::copy_from_slice(self.identity.certificate_pem()))
            .with("signature", Bytes::from(self.identity.sign(format!("{name}{theirs}").as_bytes())?));
        Ok(Message::new(proof))
    }

    fn register(&self, site: &str, headers: &Map, proof: &Map) -> Result<Message> {
        let mut sites = lock(&self.sites);
        let member = sites.get_mut(site).context("unknown site")?;
        let nonce = member.nonce.take().context("it must ask for a challenge first")?;
        let project = headers.str(member::PROJECT).unwrap_or_default();
        ensure!(project == self.project, "its kit is for the project {project:?}, and this is {:?}", self.project);
        ensure!(
            headers.get(member::FEDFERRY_VERSION).is_some(),
            "the coordinator's jobs need a site that runs `fedferry site`"
        );
        let certificate = self.roots.verify(proof.bin("cert").context("it showed no certificate")?)?;
        let signed = proof
            .bin("signature")
            .is_some_and(|signature| certificate.has_signed(format!("{site}{nonce}").as_bytes(), signature));
        ensure!(certificate.name == site && signed, "it did not prove that it is {site}");

        let token = member.token.insert(Uuid::new_v4().to_string());
        let signature = BASE64_STANDARD.encode(self.identity.sign(format!("{site}{token}").as_bytes())?);
        let reply = Map::new().with(member::TOKEN, &*token).with(member::TOKEN_SIGNATURE, signature);
        let reply = reply.with(member::SESSION, "NA").with(member::PROTOCOL_VERSION, 1);
        Ok(Message::new(reply.with(member::FEDFERRY_VERSION, env!("CARGO_PKG_VERSION"))))
    }

    /// Takes sites that have had no link for too long out of the job, for as long as it is polled.
    pub(super) async fn watch_over(&self, cell: &Cell, board: &Board) -> Infallible {
        let (mut away, limit) = (BTreeMap::<String, Instant>::new(), limits::absence());
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            away.retain(|site, _| !cell.is_connected(site));
            for site in
                board.read(|state| state.running().filter(|site| !cell.is_connected(site)).cloned().collect::<Vec<_>>())
            {
                let since = away.entry(site.clone()).or_insert_with(|| {
                    tracing::warn!("the link to {site} is down; waiting up to {limit:?} for it");
                    Instant::now()
                });
                if since.elapsed() > limit {
                    self.leave(board, &site, &format!("it had no link for {limit:?}"));
                }
            }
            if board.read(|state| !state.unlinked.iter().eq(away.keys())) {
                board.change(|state| state.unlinked = away.keys().cloned().collect());
            }
        }
    }
}
