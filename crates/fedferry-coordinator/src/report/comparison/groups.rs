//! Runs that differ only in their seeds are repeats of one experiment.

use std::fmt;

use anyhow::Result;
use fedferry_job::support::hashes;
use itertools::Itertools;

use crate::report::document::number;
use crate::report::labels::{History, Labels, is_seed};
use crate::report::run::Run;

pub(super) struct Group {
    /// Their places among all runs. There is at least one.
    pub(super) runs: Vec<usize>,
    pub(super) label: String,
    /// Those that have finished. The others have no part in a mean.
    pub(super) finished: Vec<usize>,
    /// How many different models those have made, if they have made any.
    pub(super) models: Option<usize>,
}

pub(super) fn of(runs: &[Run], labels: &Labels<'_>) -> Result<Vec<Group>> {
    let are_repeats = |a: usize, b: usize| {
        let [a_rest, b_rest] = [a, b].map(|it| but_seeds(&labels.histories[it]));
        runs[a].stored.settings().is_some() && a_rest.eq(b_rest)
    };
    let mut members: Vec<Vec<usize>> = Vec::new();
    for place in 0..runs.len() {
        match members
            .iter_mut()
            .find(|group| are_repeats(group[0], place))
        {
            Some(group) => group.push(place),
            None => members.push(vec![place]),
        }
    }
    let settings = members
        .iter()
        .map(|it| labels.settings_up_to(&runs[it[0]], u64::MAX))
        .collect_vec();
    let is_telling = |label: &String| {
        !label.is_empty() && settings.iter().filter(|it| *it == label).count() == 1
    };
    let mut groups = Vec::new();
    for (members, settings) in members.into_iter().zip(&settings) {
        let names =
            fedferry_job::support::a_few(members.iter().map(|it| labels.name_of(&runs[*it])));
        let finished = members
            .iter()
            .copied()
            .filter(|it| runs[*it].stored.is_finished())
            .collect_vec();
        groups.push(Group {
            label: match settings {
                _ if is_telling(settings) => settings.clone(),
                _ if settings.is_empty() => names,
                _ => format!("{names}: {settings}"),
            },
            models: count_models(finished.iter().map(|it| &runs[*it]))?,
            runs: members,
            finished,
        });
    }
    Ok(groups)
}

fn but_seeds(history: &History) -> impl Iterator<Item = impl PartialEq> {
    history.iter().filter(|(key, _)| !is_seed(key))
}

fn count_models<'a>(runs: impl Iterator<Item = &'a Run>) -> Result<Option<usize>> {
    let files = runs.map(|run| run.stored.files.model()).collect_vec();
    if files.len() < 2 || !files.iter().all(|file| file.is_file()) {
        return Ok(None);
    }
    let hashes: Vec<_> = files
        .iter()
        .map(|file| hashes::of_file(file))
        .try_collect()?;
    Ok(Some(hashes.iter().unique().count()))
}

impl Group {
    /// Says so if its repeats are not all different runs.
    pub(super) fn sameness(&self) -> Option<String> {
        let (label, count) = (&self.label, self.finished.len());
        match self.models? {
            1 => Some(format!(
                "The seed had no effect on {label}: its {count} runs gave the same bytes. A trainer must read its seed from [config]."
            )),
            models if models < count => Some(format!(
                "The {count} runs of {label} gave only {models} different models, so its spread is too small."
            )),
            _ => None,
        }
    }

    /// `None` unless each of its finished runs has a score, since a mean without the diverged ones would flatter it.
    pub(super) fn spread(&self, score_of: impl Fn(usize) -> Option<f64>) -> Option<Spread> {
        let scores: Option<Vec<_>> = self.finished.iter().copied().map(score_of).collect();
        Spread::of(&scores?)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub(super) mean: f64,
    /// The sample's, which one run does not have.
    pub(super) sd: Option<f64>,
}

impl Spread {
    fn of(scores: &[f64]) -> Option<Self> {
        let (first, count) = (scores.first()?, scores.len() as f64);
        // From the first, so that equal scores have exactly no spread.
        let mean = first + scores.iter().map(|score| score - first).sum::<f64>() / count;
        let squares: f64 = scores.iter().map(|score| (score - mean).powi(2)).sum();
        let sd = (count > 1.0).then(|| (squares / (count - 1.0)).sqrt());
        Some(Self { mean, sd })
    }

    /// Whether either mean is within one SD of the other.
    pub(super) fn overlaps(self, other: Self) -> bool {
        (self.mean - other.mean).abs() <= self.sd.unwrap_or(0.0).max(other.sd.unwrap_or(0.0))
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&number(self.mean))?;
        match self.sd {
            Some(sd) => write!(
                f,
                " ± {}",
                number(format!("{sd:.1e}").parse().unwrap_or(sd))
            ),
            None => Ok(()),
        }
    }
}
