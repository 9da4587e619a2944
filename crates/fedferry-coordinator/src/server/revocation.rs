//! Keeping out certificates that have been revoked or renewed, while the kit's revocation list changes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_job::kit::{Kit, Renewals, RevocationFile, SignedList};
use fedferry_job::proto::membership::{REVOKED, check_not_revoked};
use fedferry_job::support::blocking;
use fedferry_net::{Builder, Cell, Certificate, Security};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::sites::Sites;
use crate::job::machine::SiteEvent;

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Revoker {
    file: RevocationFile,
    is_mutual: bool,
    list: watch::Sender<Option<SignedList>>,
    renewals: Renewals,
    /// Told of each certificate that is the first or the newest of its name.
    news: Notify,
    /// The certificate that each site was last let in with.
    admitted: Mutex<BTreeMap<String, Option<Certificate>>>,
}

impl Revoker {
    pub(crate) fn open(kit: &Kit, sites: &[String]) -> Result<Arc<Self>> {
        let revoker = Self {
            file: kit.revocation_file(),
            is_mutual: matches!(kit.security, Security::Mutual(_)),
            list: watch::Sender::default(),
            renewals: Renewals::of_kit(kit)?,
            news: Notify::new(),
            admitted: Mutex::new(sites.iter().map(|site| (site.clone(), None)).collect()),
        };
        revoker.reload()?;
        Ok(Arc::new(revoker))
    }

    pub(crate) fn protect(self: &Arc<Self>, builder: Builder) -> Builder {
        let revoker = self.clone();
        builder.admit_certificates(move |certificate| revoker.admit(certificate))
    }

    fn admit(&self, certificate: &Certificate) -> Result<(), String> {
        // Held meanwhile, so that a site is either refused or noted in time for the next look.
        let list = self.list.borrow();
        check_not_revoked(list.as_ref().map(|it| &it.list), certificate)?;
        if self.renewals.admit(certificate)? {
            self.news.notify_one();
        }
        if let Some(latest) = self.admitted.lock().get_mut(&certificate.name) {
            *latest = Some(certificate.clone());
        }
        Ok(())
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
    fn reload(&self) -> Result<bool> {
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

    /// Applies each new list and each renewal, for as long as it is polled.
    pub(crate) async fn keep_watching(
        self: &Arc<Self>,
        cell: &Cell,
        sites: &Arc<Sites>,
    ) -> Infallible {
        let mut failures = 0_u32;
        loop {
            _ = timeout(LOOK_EVERY, self.news.notified()).await;
            let (revoker, sites) = (self.clone(), sites.clone());
            match blocking(move || revoker.look(&sites)).await {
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
        if self.reload()? {
            tracing::info!("the kit has a new revocation list");
            self.bar_sites(sites);
        }
        saved
    }

    fn bar_sites(&self, sites: &Sites) {
        let list = self.list.borrow();
        let list = list.as_ref().map(|it| &it.list);
        let is_revoked = |shown: &mut Certificate| check_not_revoked(list, shown).is_err();
        for (site, certificate) in self.admitted.lock().iter_mut() {
            if certificate.take_if(is_revoked).is_some() {
                let cause = REVOKED.into();
                sites.tell(site, SiteEvent::Barred { cause });
            }
        }
    }
}
