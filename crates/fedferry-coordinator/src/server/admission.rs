//! Whose certificate counts, and as what, while the kit's revocation list and its policy change.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_job::kit::{Kind, Kit, POLICY, Renewals, RevocationFile, ServerPolicy, SignedList};
use fedferry_job::proto::membership::{REVOKED, check_not_revoked};
use fedferry_job::support::blocking;
use fedferry_net::{Builder, Cell, Certificate, Security};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::sites::Sites;
use crate::wire::member_of;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const BARRED: &str = "the server's policy lists it under barred";

pub(crate) struct Admission {
    kit: PathBuf,
    file: RevocationFile,
    is_mutual: bool,
    list: watch::Sender<Option<SignedList>>,
    policy: Mutex<PolicyInForce>,
    renewals: Renewals,
    /// Told of each certificate that is the first or the newest of its name.
    news: Notify,
    /// The certificate that each name was last let in with.
    admitted: Mutex<BTreeMap<String, Admitted>>,
}

#[derive(Default)]
struct PolicyInForce {
    /// The last one that could be read.
    policy: ServerPolicy,
    /// Then it may be meant to bar anyone. Researchers are kept out meanwhile, and jobs go on.
    is_unreadable: bool,
}

struct Admitted {
    certificate: Certificate,
    /// Whether jobs have been told that it no longer counts.
    is_barred: bool,
}

impl Admission {
    pub(crate) fn open(kit: &Kit) -> Result<Arc<Self>> {
        let admission = Self {
            kit: kit.folder.clone(),
            file: kit.revocation_file(),
            is_mutual: matches!(kit.security, Security::Mutual(_)),
            list: watch::Sender::default(),
            policy: Mutex::default(),
            renewals: Renewals::of_kit(kit)?,
            news: Notify::new(),
            admitted: Mutex::default(),
        };
        admission.reload_list()?;
        admission.reload_policy()?;
        Ok(Arc::new(admission))
    }

    pub(crate) fn protect(self: &Arc<Self>, builder: Builder) -> Builder {
        let admission = self.clone();
        builder.admit_certificates(move |certificate| admission.admit(certificate))
    }

    fn admit(&self, certificate: &Certificate) -> Result<(), String> {
        let name = &certificate.name;
        // Held meanwhile, so that a site is either refused or noted in time for the next look.
        let mut admitted = self.admitted.lock();
        self.check(certificate)?;
        let kind = Kind::of(certificate);
        if kind == Some(Kind::Researcher) && self.policy.lock().is_unreadable {
            return Err(format!(
                "the server cannot read its {POLICY}, and lets in no researcher until its operator has mended that"
            ));
        }
        if admitted
            .get(name)
            .is_some_and(|it| Kind::of(&it.certificate) != kind)
        {
            return Err(format!("the name {name} is in use with another role"));
        }
        if self.renewals.admit(certificate)? {
            self.news.notify_one();
        }
        let entry = Admitted {
            certificate: certificate.clone(),
            is_barred: false,
        };
        admitted.insert(name.clone(), entry);
        Ok(())
    }

    /// Fails if `certificate` is revoked, or its name is barred.
    pub(crate) fn check(&self, certificate: &Certificate) -> Result<(), String> {
        check_not_revoked(self.list.borrow().as_ref().map(|it| &it.list), certificate)?;
        self.check_name(&certificate.name)
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<(), String> {
        if self.policy.lock().policy.barred.has(name) {
            return Err(format!("{name} is barred, since {BARRED}"));
        }
        Ok(())
    }

    /// Fails unless the policy lets the researcher `name` run workflows, which are code beside the server's key.
    pub(crate) fn check_may_run_workflow(&self, name: &str) -> Result<(), String> {
        let is_listed = |policy: &ServerPolicy| policy.workflows.has(name);
        // The operator may have listed her since the last look.
        let is_allowed = is_listed(&self.policy.lock().policy)
            || ServerPolicy::read(&self.kit).is_ok_and(|it| is_listed(&it));
        is_allowed.then_some(()).ok_or_else(|| format!(
            "the job has a workflow, which is code that runs on the server, and {name} may not run that there; its operator can allow it with workflows = [{name:?}] in the server's {POLICY}"
        ))
    }

    /// What the owner of a `cell` that has dialed in is. Without mutual TLS, only sites can take part.
    pub(crate) fn kind_of(&self, cell: &str) -> Option<Kind> {
        if !self.is_mutual {
            return Some(Kind::Site);
        }
        Kind::of(&self.admitted.lock().get(member_of(cell))?.certificate)
    }

    pub(super) fn list(&self) -> watch::Receiver<Option<SignedList>> {
        self.list.subscribe()
    }

    /// It blocks.
    pub(crate) fn save_renewals(&self) -> Result<()> {
        self.renewals
            .save()
            .context("cannot note which certificates are the newest")
    }

    /// Says whether the list has changed. After a failure the last good one stays in force.
    fn reload_list(&self) -> Result<bool> {
        let Some(list) = self.file.read()? else {
            return Ok(false);
        };
        ensure!(
            self.is_mutual,
            "a revocation list needs a kit whose connection_security is mtls, since other links show no certificate"
        );
        let earlier = self.list.send_replace(Some(list.clone()));
        Ok(earlier.is_none_or(|earlier| earlier.list != list.list))
    }

    /// As [`reload_list`](Self::reload_list), for the policy.
    fn reload_policy(&self) -> Result<bool> {
        let read = ServerPolicy::read(&self.kit);
        let mut in_force = self.policy.lock();
        in_force.is_unreadable = read.is_err();
        let policy = read?;
        if policy == in_force.policy {
            return Ok(false);
        }
        ensure!(
            self.is_mutual || policy.barred.iter().next().is_none(),
            "barred in {POLICY} needs a kit whose connection_security is mtls, since other links show no certificate"
        );
        for name in policy.barred.iter().filter(|it| !self.renewals.knows(it)) {
            tracing::warn!(
                "barred in {POLICY} has {name:?}, who has never connected; check its spelling"
            );
        }
        in_force.policy = policy;
        Ok(true)
    }

    /// Applies each new list, policy and renewal, for as long as it is polled.
    pub(crate) async fn keep_watching(
        self: &Arc<Self>,
        cell: &Cell,
        sites: &Arc<Sites>,
    ) -> Infallible {
        let mut failures = 0_u32;
        loop {
            _ = timeout(LOOK_EVERY, self.news.notified()).await;
            let (admission, sites) = (self.clone(), sites.clone());
            match blocking(move || admission.look(&sites)).await {
                Ok(()) => failures = 0,
                Err(error) => {
                    failures = failures.wrapping_add(1);
                    // Not at the first look, when a file may be half copied, and then once a minute.
                    if failures % 60 == 2 {
                        tracing::error!(
                            "{error:#}. What was barred stays barred while the coordinator runs"
                        );
                    }
                }
            }
            // At every look, since a link that was being greeted at the last one was not among the links yet.
            cell.cut_unadmitted();
        }
    }

    fn look(&self, sites: &Sites) -> Result<()> {
        let saved = self.save_renewals();
        let changes = [
            ("revocation list", self.reload_list()),
            ("policy", self.reload_policy()),
        ];
        for (what, change) in &changes {
            if matches!(change, Ok(true)) {
                tracing::info!("the kit has a new {what}");
                self.bar_sites(sites);
            }
        }
        changes.into_iter().try_for_each(|(_, it)| it.map(drop))?;
        saved
    }

    fn bar_sites(&self, sites: &Sites) {
        for (name, admitted) in self.admitted.lock().iter_mut() {
            if !admitted.is_barred && self.check(&admitted.certificate).is_err() {
                admitted.is_barred = true;
                sites.bar(name, self.check_name(name).map_or(BARRED, |()| REVOKED));
            }
        }
    }
}
