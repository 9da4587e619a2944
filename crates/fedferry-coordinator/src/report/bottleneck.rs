//! The one sentence on what has bounded a job's rounds, and what would shorten them.

use std::collections::BTreeMap;

use fedferry_job::spec::FlatSettings;

use super::document::text;
use super::run::Round;

/// What a part of a round's time was spent on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause<'a> {
    Training(&'a str),
    Link(&'a str),
    Coordinator,
    Evaluating,
    Waiting,
}

/// `None` if no round's times were recorded. Settings stand between backticks.
pub(super) fn sentence(rounds: &[Round], settings: &FlatSettings) -> Option<String> {
    let mut seconds = BTreeMap::new();
    // The first has the trainers' start and the whole model, which no setting shortens.
    for round in &rounds[usize::from(rounds.len() > 1)..] {
        let Some(timing) = &round.timing else {
            continue;
        };
        for (cause, taken) in [
            (Cause::Training(&timing.slowest), timing.training),
            (Cause::Link(&timing.slowest), timing.down + timing.up),
            (Cause::Coordinator, timing.aggregating),
            (Cause::Evaluating, round.evaluating),
            (Cause::Waiting, round.waiting()),
        ] {
            *seconds.entry(cause).or_insert(0.0) += taken;
        }
    }
    let all: f64 = seconds.values().sum();
    let (cause, share) = largest(&seconds).filter(|_| all > 0.0)?;
    let (subject, remedy) = describe(cause, settings);
    let percent = 100.0 * share / all;
    Some(format!(
        "The rounds were bounded by {subject}, with {percent:.0}% of their time; {remedy}."
    ))
}

/// The kind of cause that has taken the most, with its seconds. It names a site only if that has had most of those.
fn largest<'a>(seconds: &BTreeMap<Cause<'a>, f64>) -> Option<(Cause<'a>, f64)> {
    let mut kinds = BTreeMap::new();
    for (cause, taken) in seconds {
        *kinds.entry(cause.of_any_site()).or_insert(0.0) += taken;
    }
    let (kind, total) = kinds.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let mut causes = seconds.iter().map(|(cause, taken)| (*cause, *taken));
    let of_one_site =
        causes.find(|(cause, taken)| cause.of_any_site() == kind && *taken > 0.75 * total);
    Some(of_one_site.unwrap_or((kind, total)))
}

/// No site has this name.
const ANY_SITE: &str = "";

impl Cause<'_> {
    fn of_any_site(self) -> Self {
        match self {
            Self::Training(_) => Self::Training(ANY_SITE),
            Self::Link(_) => Self::Link(ANY_SITE),
            other => other,
        }
    }
}

/// What it is, and what would help.
fn describe(cause: Cause<'_>, settings: &FlatSettings) -> (String, &'static str) {
    match cause {
        Cause::Training(ANY_SITE) => (
            "the sites' training".into(),
            "less work a round in `[config]`, or faster GPUs, would shorten them",
        ),
        Cause::Training(site) => (
            format!("the training at {}", text(site)),
            "less work for it in `[site_config]` would shorten them, or `min_sites` and `grace` to go on without it",
        ),
        Cause::Link(ANY_SITE) => ("the sites' links".into(), fewer_bytes(settings)),
        Cause::Link(site) => (format!("the link to {}", text(site)), fewer_bytes(settings)),
        Cause::Coordinator => (
            "the coordinator".into(),
            "a faster disk for `--out`, or a smaller model to combine, would shorten them",
        ),
        Cause::Evaluating if settings.contains_key("workflow") => (
            "the evaluations".into(),
            "calling `job.evaluate` less often would shorten them",
        ),
        Cause::Evaluating => (
            "the evaluations".into(),
            "a larger `every` under `[evaluate]` would shorten them",
        ),
        Cause::Waiting => (
            "the wait for sites that were late or away".into(),
            "a lower `min_sites` and a shorter `grace` would shorten them",
        ),
    }
}

/// The next setting that this job could use to send less.
fn fewer_bytes(settings: &FlatSettings) -> &'static str {
    let has = |prefix: &str| settings.keys().any(|key| key.starts_with(prefix));
    let is_robust = settings
        .get("strategy.name")
        .is_some_and(|name| name.contains("median") || name.contains("trimmed_mean"));
    let is = |key: &str, value: &str| settings.get(key).is_some_and(|it| it == value);
    let has_least = is("transfer.keep", "0.001") || (is("transfer.bits", "4") && is_robust);
    if has("secure_aggregation") || has("workflow") || has_least {
        "training only a part of the model, with `train` under `[tensors]`, would shorten them"
    } else if has("transfer.keep") {
        "a lower `keep` under `[transfer]` would shorten them, though the job would need more of them"
    } else if is("transfer.bits", "4") {
        "`keep = 0.03` in place of `bits` would shorten them, though the job would need more of them"
    } else {
        "`bits = 4` under `[transfer]` would shorten them"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::step::Timing;

    /// Each round is its slowest site, and the seconds of its link, training, aggregating and waiting.
    fn said(rounds: &[(&str, [f64; 4])], keys: &[&str]) -> String {
        let round = |(site, seconds): &(&str, [f64; 4])| Round {
            seconds: seconds.iter().sum(),
            timing: Some(Timing {
                slowest: site.to_string(),
                up: seconds[0],
                training: seconds[1],
                aggregating: seconds[2],
                ..Timing::default()
            }),
            ..Round::default()
        };
        let first = round(&("first", [0.0, 999.0, 0.0, 0.0]));
        let rounds = Vec::from_iter([first].into_iter().chain(rounds.iter().map(round)));
        let settings = keys.iter().map(|it| it.split_once('=').unwrap());
        let settings = settings.map(|(key, value)| (key.into(), value.into()));
        sentence(&rounds, &settings.collect()).unwrap()
    }

    #[test]
    fn it_names_the_largest_part_and_a_setting_that_the_job_could_use() {
        assert_eq!(
            said(&[("a", [6.0, 3.0, 1.0, 0.0])], &[]),
            "The rounds were bounded by the link to a, with 60% of their time; `bits = 4` under `[transfer]` would shorten them."
        );
        let (link, training) = ([6.0, 3.0, 1.0, 0.0], [4.0, 5.0, 1.0, 0.0]);
        for (rounds, keys, words) in [
            (
                &[("a", link)][..],
                &["transfer.bits=4"][..],
                "`keep = 0.03`",
            ),
            (&[("a", link)], &["transfer.bits=8"], "`bits = 4`"),
            (&[("a", link)], &["transfer.keep=0.001"], "`train`"),
            (&[("a", link)], &["secure_aggregation.range=1"], "`train`"),
            (&[("b", training)], &[], "the training at b, with 50%"),
            (
                &[("a", training), ("b", training)],
                &[],
                "the sites' training, with 50%",
            ),
            (
                &[("a", [1.0, 1.0, 8.0, 0.0])],
                &[],
                "the coordinator, with 80%",
            ),
            (
                &[("a", [1.0, 1.0, 1.0, 7.0])],
                &[],
                "late or away, with 70%",
            ),
        ] {
            let sentence = said(rounds, keys);
            assert!(sentence.contains(words), "{sentence}");
        }
        assert_eq!(sentence(&[Round::default()], &FlatSettings::new()), None);
    }
}
