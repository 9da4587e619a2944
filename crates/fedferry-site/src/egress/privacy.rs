//! A job's use of its datasets' privacy budgets: what its trainer has charged, and what may leave for that.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use fedferry_admin::{Budget, Charge, Charged, Ledger};
use fedferry_job::datasets::Datasets;
use fedferry_job::privacy::{PrivacyReport, PrivacyRules, Spending};
use fedferry_pipe::{self as pipe, Outcome, Spend};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::store::audit::{Audit, Entry};
use crate::store::ledgers::{Ledgers, budget_of, unusable};

/// That of one job. Whatever reads a ledger blocks.
pub(crate) struct Privacy {
    job: String,
    audit: Audit,
    /// One for each dataset that the job lists.
    accounts: Vec<Account>,
    /// Whether a dataset with a budget has been charged since the trainer's last answer.
    has_charged: Mutex<bool>,
    refusals: watch::Sender<Refusals>,
    /// Why the site trains no more in this job.
    withdrawal: Mutex<Option<String>>,
}

/// By dataset: why its latest charge was refused, if it was.
type Refusals = BTreeMap<String, String>;

struct Account {
    name: String,
    ledger: Ledger,
    budget: Budget,
    /// Without these it is only counted.
    rules: Option<PrivacyRules>,
}

impl Privacy {
    pub(crate) fn new(
        job: &str,
        audit: &Audit,
        listed: &[String],
        datasets: &Datasets,
        ledgers: &Ledgers,
    ) -> Result<Self> {
        let account_of = |name: &String| {
            Ok(Account {
                name: name.clone(),
                ledger: ledgers.of(name),
                budget: budget_of(name, datasets)?,
                rules: datasets.privacy_of(name),
            })
        };
        Ok(Self {
            job: job.into(),
            audit: audit.clone(),
            accounts: listed.iter().map(account_of).collect::<Result<_>>()?,
            has_charged: Mutex::default(),
            refusals: watch::Sender::default(),
            withdrawal: Mutex::default(),
        })
    }

    fn with_budget(&self) -> impl Iterator<Item = (&Account, PrivacyRules)> {
        self.accounts.iter().filter_map(|it| Some((it, it.rules?)))
    }

    pub(super) fn has_budget(&self) -> bool {
        self.with_budget().next().is_some()
    }

    pub(super) fn keeps_scores(&self) -> bool {
        self.with_budget().any(|(_, rules)| !rules.scores)
    }

    /// Answers a trainer's request, once the ledger and the audit record have it.
    pub(crate) fn spend(&self, spend: &Spend) -> Result<f64, pipe::Error> {
        let account = self.accounts.iter().find(|it| it.name == spend.dataset);
        let account = account.ok_or(pipe::Error::UnlistedDataset(spend.dataset.clone()))?;
        let charged = self.charge(account, spend);
        match charged.map_err(|error| pipe::Error::Refused(format!("{error:#}")))? {
            Charged::Booked { spent } => {
                if account.rules.is_some() {
                    *self.has_charged.lock() = true;
                    self.refusals.send_modify(|it| _ = it.remove(&account.name));
                }
                Ok(spent)
            }
            Charged::Refused { spent, needed } => {
                let limit = account.budget.epsilon().unwrap_or_default();
                let cause = format!(
                    "the privacy budget of the dataset {} is spent: ε is {spent:.3} of {limit}, and the next steps would make that {needed:.3}",
                    account.name
                );
                self.refusals
                    .send_modify(|it| _ = it.insert(account.name.clone(), cause.clone()));
                Err(pipe::Error::BudgetSpent(cause))
            }
        }
    }

    fn charge(&self, account: &Account, spend: &Spend) -> Result<Charged> {
        let charge = Charge::new(spend.noise_multiplier, spend.sample_rate, spend.steps)?;
        let charged = account.ledger.charge(charge, account.budget);
        let charged = charged.map_err(|error| unusable(&account.name, &error))?;
        if let Charged::Booked { spent } = charged {
            self.audit.record(&Entry::Charge {
                job: self.job.clone(),
                dataset: account.name.clone(),
                noise_multiplier: spend.noise_multiplier,
                sample_rate: spend.sample_rate,
                steps: spend.steps,
                spent,
                delta: account.budget.delta(),
            })?;
        }
        Ok(charged)
    }

    /// At each answer of the trainer: whether it has charged for that.
    pub(crate) fn take_has_charged(&self) -> bool {
        std::mem::take(&mut self.has_charged.lock())
    }

    pub(crate) fn refusals(&self) -> watch::Receiver<Refusals> {
        self.refusals.subscribe()
    }

    /// If the trainer's latest charge to any dataset was refused, the site now withdraws from training, and this returns why.
    pub(crate) fn withdraw_if_refused(&self) -> Option<String> {
        let (_, cause) = self.refusals.send_replace(Refusals::new()).pop_first()?;
        tracing::warn!("{cause}; the site trains no more in this job");
        self.take_has_charged();
        Some(self.withdrawal.lock().get_or_insert(cause).clone())
    }

    pub(crate) fn withdrawal(&self) -> Option<String> {
        self.withdrawal.lock().clone()
    }

    pub(super) fn report(&self) -> Result<PrivacyReport> {
        let mut datasets = Vec::new();
        for Account {
            name,
            ledger,
            budget,
            ..
        } in &self.accounts
        {
            let spending = Spending::read(name, ledger, *budget);
            datasets.push(spending.map_err(|error| unusable(name, &error))?);
        }
        datasets.retain(|it| it.epsilon.is_some() || it.spent > 0.0);
        Ok(PrivacyReport {
            datasets,
            keeps_scores: self.keeps_scores(),
            withdrawal: self.withdrawal(),
        })
    }

    /// Fails for tensors that nothing was charged for, and gives the `outcome` the weight that may leave.
    pub(super) fn permit(
        &self,
        outcome: &mut Outcome,
        has_tensors: bool,
        is_charged: bool,
    ) -> Result<()> {
        let with_weight = self.with_budget().find(|(_, rules)| rules.weight.is_some());
        let Some((account, rules)) = with_weight.or(self.with_budget().next()) else {
            return Ok(());
        };
        let name = &account.name;
        ensure!(
            is_charged || !has_tensors,
            "the dataset {name} has a privacy budget, and nothing was charged for this task, so no tensors leave; train with DP-SGD, and call fedferry.opacus.attach or fedferry.client.spend_privacy"
        );
        let given = outcome.meta.remove(Outcome::WEIGHT).map(|weight| {
            let number = weight.as_f64().filter(|it| it.is_finite() && *it >= 0.0);
            number.context("its weight must be a number, 0 or more")
        });
        let (ledger, failed) = (&account.ledger, |error| unusable(name, &error));
        let fixed = rules.weight.or(ledger.first_weight().map_err(failed)?);
        let weight = match (given.transpose()?, fixed) {
            // It says only that the result is not to count.
            (Some(0.0), _) => Some(0.0),
            (None, _) => rules.weight,
            (_, Some(fixed)) => Some(fixed),
            (Some(given), None) if has_tensors => Some(
                ledger
                    .keep_first_weight(two_digits(given)?)
                    .map_err(failed)?,
            ),
            (Some(_), None) if self.keeps_scores() => None,
            (Some(given), None) => Some(two_digits(given)?),
        };
        if let Some(weight) = weight {
            outcome.meta.insert(Outcome::WEIGHT, weight);
        }
        Ok(())
    }
}

fn two_digits(number: f64) -> Result<f64> {
    Ok(format!("{number:.1e}").parse()?)
}
