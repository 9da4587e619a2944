//! Asking a job's sites whether it could start. They get its app, and run nothing of it.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use fedferry_job::proto::admin::{JobCommands, Readiness};
use fedferry_job::support::{blocking, first_line};
use futures_util::future::join_all;

use super::person::Person;
use super::queue::Queue;
use crate::wire::{APP, Checked, Receipt, Signed};

impl Queue {
    pub(super) async fn check(
        self: &Arc<Self>,
        signed: Signed,
        person: &Person,
    ) -> Result<Receipt> {
        self.check_count(&self.jobs.lock(), &person.name)?;
        let _checking = self.checking.acquire().await?;
        let staged = match self.stage(signed, person, &person.name).await? {
            Ok(staged) => staged,
            Err(lacking) => return Ok(Receipt::Lacks(lacking)),
        };
        let id = format!("{}-check", staged.submission.id);
        let commands = JobCommands {
            study: id.clone(),
            id,
            job: Arc::new(staged.spec.clone()),
            signer: staged.submission.seals.signer(&self.server.kit.roots)?,
            seals: staged.submission.seals.clone(),
            has_lost_files: false,
        };
        let queue = self.clone();
        let app = blocking(move || {
            let app = std::fs::read(staged.inputs().join(APP));
            drop(staged);
            queue.blobs.remove_unused();
            Ok(Bytes::from(app?))
        })
        .await?;
        let sites = &commands.job.sites;
        let answers = sites
            .iter()
            .map(|site| self.readiness(site, &commands, app.clone()));
        let by_site = sites.iter().cloned().zip(join_all(answers).await).collect();
        Ok(Receipt::Checked(Checked { by_site }))
    }

    async fn readiness(&self, site: &str, commands: &JobCommands, app: Bytes) -> Readiness {
        let unready = |problem: String| Readiness {
            problems: vec![problem],
            ..Readiness::default()
        };
        if !self.sites_now().sites.contains_key(site) {
            return unready("the server knows no such site; `fedferry sites` lists them".into());
        }
        // Whoever has asked waits for the whole idle limit.
        let limit = self.limits().idle() * 3 / 4;
        let answer = self
            .ask_site(site, commands.check_job(site, app), limit)
            .await;
        answer.unwrap_or_else(|error| unready(first_line(&error.to_string())))
    }
}
