//! The rule of one set. Two sums that differ by one site reveal that site, so for one model a site is bound to the sites
//! of its first sum, unless its operator allows another.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result, anyhow};
use fedferry_admin::{Approvals, Decision};
use fedferry_job::proto::secure::Plan;
use fedferry_job::support::{a_few, hashes};

use super::other_sum::OtherSum;
use super::sums::{SumRecord, SumRecords};

/// What a site is bound by.
#[derive(Clone)]
pub(super) enum Subject {
    /// Its fingerprint.
    Model(String),
    /// One that a step without a model may read.
    Dataset(String),
    /// Of a step with neither.
    Nothing,
}

impl Subject {
    /// What its records go by.
    pub(super) fn key(&self) -> String {
        match self {
            Self::Model(fingerprint) => fingerprint.clone(),
            _ => hashes::of_bytes(self.to_string().as_bytes()),
        }
    }
}

/// Stored records hang on these words.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Model(fingerprint) => write!(f, "the model {fingerprint}"),
            Self::Dataset(name) => write!(f, "the dataset {name}"),
            Self::Nothing => f.write_str("steps with no model and no dataset"),
        }
    }
}

/// That of one job. All of its methods block.
pub(super) struct Bonds {
    pub(super) sums: SumRecords,
    pub(super) approvals: Approvals,
    pub(super) job_name: String,
    pub(super) datasets: Vec<String>,
}

/// A sum that the site has masked for, and is not yet bound by.
pub(super) struct NewSum {
    pub(super) plan: Plan,
    pub(super) records: Vec<(Subject, SumRecord)>,
}

impl Bonds {
    pub(super) fn subjects(&self, plan: &Plan) -> Vec<Subject> {
        match &plan.model {
            Some(fingerprint) => vec![Subject::Model(fingerprint.clone())],
            None if self.datasets.is_empty() => vec![Subject::Nothing],
            None => Vec::from_iter(self.datasets.iter().cloned().map(Subject::Dataset)),
        }
    }

    /// The only sites with which the plan's step can end here, or none if any will do. It fails if it cannot end at all.
    pub(super) fn required_sites(&self, plan: &Plan) -> Result<BTreeSet<String>> {
        let mut required = BTreeSet::new();
        for subject in self.subjects(plan) {
            let earlier = self.sums.find(&subject.key())?;
            let other = other_sum(&subject, &earlier, &plan.sites);
            if earlier.is_empty() || self.is_approved(&other)? {
                continue;
            }
            let possible = other.earlier.values().filter(|sites| plan.allows(sites));
            match possible.max_by_key(|sites| (sites.len(), *sites)) {
                Some(sites) => required.clone_from(sites),
                None => return Err(self.ask_operator(&other)?),
            }
        }
        Ok(required)
    }

    /// Fails if the site may not add to `sum`. Otherwise it returns the records that would then be on disk.
    pub(super) fn check(&self, sum: &NewSum) -> Result<Vec<SumRecord>> {
        let mut records = Vec::new();
        for (subject, new) in &sum.records {
            let mut earlier = self.sums.find(new.model())?;
            let roster = other_sum(subject, &earlier, &new.sites());
            let planned = other_sum(subject, &earlier, &sum.plan.sites);
            earlier.retain(|it| it.has_sites_of(new));
            if earlier.is_empty() {
                let is_allowed = roster.earlier.is_empty()
                    || (roster.sites.is_subset(&planned.sites) && self.is_approved(&planned)?)
                    || self.is_approved(&roster)?;
                if !is_allowed {
                    return Err(self.ask_operator(&roster)?);
                }
                records.push(new.clone());
            }
            for mut record in earlier {
                record.add(new)?;
                records.push(record);
            }
        }
        Ok(records)
    }

    /// Checks `sum` and returns once it is on disk, with no other job's sum in between.
    pub(super) fn enter(&self, sum: &NewSum) -> Result<()> {
        let _alone = self.sums.entering.lock();
        let records = self.check(sum)?;
        records.iter().try_for_each(|it| self.sums.write(it))
    }

    fn is_approved(&self, other: &OtherSum) -> Result<bool> {
        let hash = other.as_app(&self.job_name).hash();
        Ok(self.approvals.decision(&hash)? == Some(Decision::Approved))
    }

    /// Puts the question, and returns the refusal that stands meanwhile.
    fn ask_operator(&self, other: &OtherSum) -> Result<anyhow::Error> {
        let (id, sites) = other.earlier.first_key_value().context("it has no sum")?;
        let app = other.as_app(&self.job_name);
        let remedy = match self.approvals.submit(&app, "".as_ref())? {
            Decision::Rejected(reason) if reason.is_empty() => {
                "Its operator has rejected that".into()
            }
            Decision::Rejected(reason) => format!("Its operator has rejected that: {reason}"),
            _ => format!(
                "Run the job with the earlier sites or from another model, or run it again once the site's operator has approved {:.8} in `fedferry review KIT`, or used `fedferry forget KIT {id}`",
                app.hash()
            ),
        };
        let difference = match *sites == other.sites {
            true => "their keys or those with a weight have changed since".into(),
            false => format!("this job asks for one of {}", a_few(&other.sites)),
        };
        Ok(anyhow!(
            "for {}, the site has added to a sum of {}, and {difference}; two sums that differ by one site reveal that site. {remedy}",
            other.subject,
            a_few(sites)
        ))
    }
}

fn other_sum(subject: &Subject, earlier: &[SumRecord], sites: &BTreeSet<String>) -> OtherSum {
    OtherSum {
        subject: subject.to_string(),
        earlier: earlier
            .iter()
            .map(|sum| (sum.id().into(), sum.sites()))
            .collect(),
        sites: sites.clone(),
    }
}
