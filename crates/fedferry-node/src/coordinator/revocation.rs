//! Keeping out the sites that the kit's revocation list names, while that list changes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use fedferry_net::{Builder, Cell, Certificate, Revocations, Security};
use parking_lot::Mutex;

use super::inbox::Inbox;
use super::machine::SiteEvent;
use crate::kit::{Kit, RevocationFile};
use crate::proto::membership::{REVOKED, check_not_revoked};
use crate::support::blocking;

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Revoker {
    file: RevocationFile,
    is_mutual: bool,
    list: Mutex<Option<Revocations>>,
    /// The certificate that each of the job's sites was last let in with.
    admitted: Mutex<BTreeMap<String, Option<Certificate>>>,
}

impl Revoker {
    pub(super) fn open(kit: &Kit, sites: &[String]) -> Result<Arc<Self>> {
        let revoker = Self {
            file: kit.revocation_file(),
            is_mutual: matches!(kit.security, Security::Mutual(_)),
            list: Mutex::default(),
            admitted: Mutex::new(sites.iter().map(|site| (site.clone(), None)).collect()),
        };
        revoker.reload()?;
        Ok(Arc::new(revoker))
    }

    pub(super) fn protect(self: &Arc<Self>, builder: Builder) -> Builder {
        let revoker = self.clone();
        builder.admit_certificates(move |certificate| revoker.admit(certificate))
    }

    fn admit(&self, certificate: &Certificate) -> Result<(), String> {
        // Held meanwhile, so that a site is either refused or noted in time for the next look.
        let list = self.list.lock();
        check_not_revoked(list.as_ref(), certificate)?;
        if let Some(latest) = self.admitted.lock().get_mut(&certificate.name) {
            *latest = Some(certificate.clone());
        }
        Ok(())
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
        Ok(self.list.lock().replace(list.clone()) != Some(list))
    }

    /// Applies each new list, for as long as it is polled.
    pub(super) async fn keep_watching(self: &Arc<Self>, cell: &Cell, inbox: &Inbox) -> Infallible {
        let mut failures = 0_u32;
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let revoker = self.clone();
            match blocking(move || revoker.reload()).await {
                Ok(has_changed) => {
                    failures = 0;
                    if has_changed {
                        tracing::info!("the kit has a new revocation list");
                        self.bar_sites(inbox);
                    }
                }
                Err(error) => {
                    failures = failures.wrapping_add(1);
                    // Not at the first look, when a file may be half copied, and then once a minute.
                    if failures % 60 == 2 {
                        tracing::error!("{error:#}. Until then, any earlier list stays in force");
                    }
                }
            }
            // At every look, since a link that was being greeted at the last one was not among the links yet.
            cell.cut_unadmitted();
        }
    }

    fn bar_sites(&self, inbox: &Inbox) {
        let list = self.list.lock();
        let is_revoked = |shown: &mut Certificate| check_not_revoked(list.as_ref(), shown).is_err();
        for (site, certificate) in self.admitted.lock().iter_mut() {
            if certificate.take_if(is_revoked).is_some() {
                let cause = REVOKED.into();
                inbox.tell_of(site, SiteEvent::Barred { cause });
            }
        }
    }
}
