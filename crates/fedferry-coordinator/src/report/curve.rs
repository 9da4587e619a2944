//! Curves of any length in bounded memory. Thinning keeps the least and the greatest value of each stretch, so no spike is lost.

use std::collections::{BTreeMap, BTreeSet};

use fedferry_job::support::names::SERVER;

use itertools::Itertools;

/// The points of all charts of a kind. A point takes 8 bytes of a page.
const POINTS_IN_CHARTS: usize = 160_000;
const LEAST_STRETCHES: usize = 4;
const LEAST_STRETCHES_OF_MEAN: usize = 60;
const MOST_STRETCHES: usize = 300;
const MAX_CHARTS: usize = 24;
const MAX_SITES: usize = 4_100;
const MAX_UNCHARTED: usize = 10_000;

/// What curves are read for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detail {
    Report,
    /// Its charts are sent again and again.
    Live,
}

impl Detail {
    fn points_in_chart(self) -> usize {
        match self {
            Self::Report => 8_000,
            Self::Live => 800,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Point {
    pub(super) x: f64,
    pub(super) y: f64,
}

/// Points that a line may join. Between two pieces nothing was measured.
pub(super) type Pieces = Vec<Vec<Point>>;

pub(super) struct Curve {
    most_stretches: usize,
    /// A stretch is `1 << shift` steps wide.
    shift: u32,
    stretches: Vec<Stretch>,
    /// The step and round of the latest value.
    latest: Option<(u64, Option<u64>)>,
    /// What is added to steps, once their count has begun again.
    offset: u64,
    /// Whether a value is missing since the latest.
    is_interrupted: bool,
}

#[derive(Clone, Copy)]
struct Stretch {
    first_x: u64,
    last_x: u64,
    first_round: Option<u64>,
    least: Point,
    greatest: Point,
    sum: Point,
    count: f64,
    round: Option<u64>,
    follows_gap: bool,
}

impl Stretch {
    fn merge(&mut self, later: Self) {
        if later.least.y < self.least.y {
            self.least = later.least;
        }
        if later.greatest.y >= self.greatest.y {
            self.greatest = later.greatest;
        }
        self.sum.x += later.sum.x;
        self.sum.y += later.sum.y;
        self.count += later.count;
        self.last_x = later.last_x;
        self.round = later.round;
    }

    fn mean(&self) -> Point {
        Point {
            x: self.sum.x / self.count,
            y: self.sum.y / self.count,
        }
    }
}

impl Default for Curve {
    fn default() -> Self {
        Self::new(MOST_STRETCHES)
    }
}

impl Curve {
    /// For a chart of that many `lines`.
    pub(super) fn one_of(lines: usize, detail: Detail) -> Self {
        let stretches = detail.points_in_chart() / 2 / lines.max(1);
        Self::new(stretches.clamp(LEAST_STRETCHES, MOST_STRETCHES))
    }

    fn new(most_stretches: usize) -> Self {
        Self {
            most_stretches,
            shift: 0,
            stretches: Vec::new(),
            latest: None,
            offset: 0,
            is_interrupted: false,
        }
    }

    /// A trainer may count its steps afresh in each round. The curve then goes on from where it was.
    pub(super) fn add(&mut self, step: u64, round: Option<u64>, y: f64) {
        if let Some((latest_step, latest_round)) = self.latest.replace((step, round))
            && (step < latest_step || (step == latest_step && round != latest_round))
        {
            self.offset = self
                .offset
                .saturating_add(latest_step - step)
                .saturating_add(1);
        }
        let x = step.saturating_add(self.offset);
        let point = Point { x: x as f64, y };
        let follows_gap = std::mem::take(&mut self.is_interrupted);
        self.push(Stretch {
            follows_gap,
            first_x: x,
            last_x: x,
            first_round: round,
            least: point,
            greatest: point,
            sum: point,
            count: 1.0,
            round,
        });
        while self.stretches.len() > self.most_stretches && self.shift < u64::BITS - 1 {
            self.shift += 1;
            for stretch in std::mem::take(&mut self.stretches) {
                self.push(stretch);
            }
        }
    }

    /// Adds a round's score, or a gap if it has none.
    pub(super) fn add_score(&mut self, round: u64, score: Option<f64>) {
        match score.filter(|score| score.is_finite()) {
            Some(score) => self.add(round, Some(round), score),
            None => self.is_interrupted = true,
        }
    }

    fn push(&mut self, stretch: Stretch) {
        match self.stretches.last_mut() {
            Some(last) if last.first_x >> self.shift == stretch.first_x >> self.shift => {
                last.merge(stretch)
            }
            _ => self.stretches.push(stretch),
        }
    }

    pub(super) fn is_thinned(&self) -> bool {
        self.shift > 0
    }

    pub(super) fn is_recounted(&self) -> bool {
        self.offset > 0
    }

    pub(super) fn points(&self) -> Vec<Point> {
        self.pieces().concat()
    }

    pub(super) fn pieces(&self) -> Pieces {
        let extremes = |it: &Stretch| {
            if it.least.x <= it.greatest.x {
                [it.least, it.greatest]
            } else {
                [it.greatest, it.least]
            }
        };
        let pieces = self.stretches.chunk_by(|_, later| !later.follows_gap);
        pieces
            .map(|piece| piece.iter().flat_map(extremes).dedup().collect())
            .collect()
    }

    /// Its value at `x` and the round that this is in, if it reaches that far. It has none in rounds that the site
    /// took no part in.
    fn at(&self, x: f64) -> Option<(f64, Option<u64>)> {
        let after = self
            .stretches
            .partition_point(|stretch| (stretch.last_x as f64) < x);
        let next = self.stretches.get(after)?;
        if next.first_x as f64 <= x {
            let extreme = [next.least, next.greatest]
                .into_iter()
                .find(|point| point.x == x);
            return Some((extreme.unwrap_or(next.mean()).y, next.round));
        }
        let before = self.stretches.get(after.checked_sub(1)?)?;
        let skips_a_round = before
            .round
            .zip(next.first_round)
            .is_some_and(|(from, to)| to.saturating_sub(from) > 1);
        let (from, to) = (before.mean(), next.mean());
        let y = from.y + (to.y - from.y) * (x - from.x) / (to.x - from.x);
        (!skips_a_round).then_some((y, next.first_round))
    }
}

/// One tag's curves.
#[derive(Default)]
pub(super) struct Curves {
    pub(super) by_site: BTreeMap<String, Curve>,
    /// How many values were a NaN or an infinity.
    pub(super) not_finite: u64,
    /// The latest round in which any site has had a value, and the one before.
    latest_round: Option<u64>,
    round_before: Option<u64>,
}

impl Curves {
    /// Without that of a workflow, which may log under the same tag.
    fn of_sites(&self) -> impl Iterator<Item = (&String, &Curve)> {
        self.by_site.iter().filter(|(site, _)| *site != SERVER)
    }

    /// At the points of all the curves, over the sites that reach each. They count alike unless all have a `weight`.
    pub(super) fn mean(&self, weight: impl Fn(&str, u64) -> Option<f64>) -> Pieces {
        let mean_at = |x: f64| -> f64 {
            let value_of = |(site, curve): (&String, &Curve)| {
                let (y, round) = curve.at(x)?;
                Some((y, round.and_then(|round| weight(site, round))))
            };
            let values: Vec<_> = self.of_sites().filter_map(value_of).collect();
            let is_weighted = values.iter().all(|(_, weight)| weight.is_some());
            let weighted = values
                .iter()
                .map(|(y, weight)| (y, weight.filter(|_| is_weighted).unwrap_or(1.0)));
            let total: f64 = weighted.clone().map(|(_, weight)| weight).sum();
            weighted.map(|(y, weight)| y * (weight / total)).sum()
        };
        let points = self.of_sites().flat_map(|(_, curve)| curve.points());
        let steps: BTreeSet<_> = points.map(|point| point.x as u64).collect();
        let finest = self.by_site.values().map(|it| it.most_stretches).max();
        let mut mean = Curve::new(finest.unwrap_or(0).max(LEAST_STRETCHES_OF_MEAN));
        for step in steps {
            let y = mean_at(step as f64);
            if y.is_finite() {
                mean.add(step, None, y);
            }
        }
        mean.pieces()
    }
}

/// The curves of as many tags as a page has room for, which are the first to come.
pub(super) struct CurveSet {
    pub(super) by_tag: BTreeMap<String, Curves>,
    pub(super) uncharted: BTreeSet<String>,
    most_charts: usize,
    stretches_per_site: usize,
}

impl CurveSet {
    pub(super) fn for_sites(sites: usize, detail: Detail) -> Self {
        let sites = sites.max(1);
        let stretches_per_site = Curve::one_of(sites, detail).most_stretches;
        Self {
            by_tag: BTreeMap::new(),
            uncharted: BTreeSet::new(),
            most_charts: (POINTS_IN_CHARTS / (sites * (2 * stretches_per_site + 10)))
                .clamp(1, MAX_CHARTS),
            stretches_per_site,
        }
    }

    /// An empty one, for the mean in one of its charts.
    pub(super) fn curve_for_mean(&self) -> Curve {
        Curve::new(self.stretches_per_site.max(LEAST_STRETCHES_OF_MEAN))
    }

    /// `None` stands for a NaN, an infinity or an image. That leaves a gap, as does a round that only other sites have.
    pub(super) fn add(
        &mut self,
        tag: &str,
        site: &str,
        step: u64,
        round: Option<u64>,
        y: Option<f64>,
    ) {
        let Some(curves) = self.curves(tag) else {
            return;
        };
        curves.not_finite += u64::from(y.is_none());
        if round > curves.latest_round {
            curves.round_before = std::mem::replace(&mut curves.latest_round, round);
        }
        let round_before = curves.round_before.filter(|it| Some(*it) < round);
        let Some(curve) = self.curve(tag, site) else {
            return;
        };
        let has_missed = curve.latest.is_some_and(|(_, own)| own < round_before);
        curve.is_interrupted |= has_missed || y.is_none();
        if let Some(y) = y {
            curve.add(step, round, y);
        }
    }

    /// The site's curve of a tag, if there is room for it.
    fn curve(&mut self, tag: &str, site: &str) -> Option<&mut Curve> {
        let stretches = self.stretches_per_site;
        let by_site = &mut self.curves(tag)?.by_site;
        if !by_site.contains_key(site) && by_site.len() < MAX_SITES {
            by_site.insert(site.into(), Curve::new(stretches));
        }
        by_site.get_mut(site)
    }

    /// Whether the site's curve of a tag has gone past `step` within this very round.
    pub(super) fn is_past(
        &self,
        tag: &str,
        site: &str,
        step: Option<u64>,
        round: Option<u64>,
    ) -> bool {
        let latest = self
            .by_tag
            .get(tag)
            .and_then(|curves| curves.by_site.get(site)?.latest);
        latest.is_some_and(|(latest_step, latest_round)| {
            latest_round == round && Some(latest_step) > step
        })
    }

    fn curves(&mut self, tag: &str) -> Option<&mut Curves> {
        if !self.by_tag.contains_key(tag) {
            if self.by_tag.len() < self.most_charts {
                self.by_tag.insert(tag.into(), Curves::default());
            } else if self.uncharted.len() < MAX_UNCHARTED && !self.uncharted.contains(tag) {
                self.uncharted.insert(tag.into());
            }
        }
        self.by_tag.get_mut(tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean_loss(set: &CurveSet, weight: impl Fn(&str, u64) -> Option<f64>) -> Vec<f64> {
        let mean = set.by_tag["loss"].mean(weight);
        mean.concat().iter().map(|point| point.y).collect()
    }

    #[test]
    fn a_line_has_a_gap_where_its_site_has_no_value_and_others_have() {
        let mut set = CurveSet::for_sites(2, Detail::Report);
        for round in [0, 5, 10, 15, 20, 25] {
            set.add("loss", "a", round, Some(round), Some(1.0));
            if round != 10 {
                set.add(
                    "loss",
                    "b",
                    round,
                    Some(round),
                    (round != 20).then_some(1.0),
                );
            }
        }
        let lengths = |site: &str| {
            Vec::from_iter(
                set.by_tag["loss"].by_site[site]
                    .pieces()
                    .iter()
                    .map(Vec::len),
            )
        };
        assert_eq!([lengths("a"), lengths("b")], [vec![6], vec![2, 1, 1]]);
    }

    #[test]
    fn thinning_keeps_every_spike_where_it_was() {
        let mut curve = Curve::new(50);
        for step in 0..100_000 {
            let y = match step {
                31_337 => 9.0,
                31_338 => -9.0,
                _ => 1.0,
            };
            curve.add(step, None, y);
        }
        let points = curve.points();
        assert!(points.len() <= 100 && points.is_sorted_by_key(|point| point.x));
        for (x, y) in [(31_337.0, 9.0), (31_338.0, -9.0)] {
            assert!(points.contains(&Point { x, y }));
        }
    }

    #[test]
    fn steps_that_begin_again_go_on_and_no_step_is_too_large() {
        let mut curve = Curve::new(50);
        for (step, round) in [(0, 0), (1, 0), (0, 1), (0, 2), (u64::MAX, 3), (0, 4)] {
            curve.add(step, Some(round), 1.0);
        }
        let xs: Vec<_> = curve.points().iter().map(|point| point.x).collect();
        assert_eq!(xs, [0.0, 1.0, 2.0, 3.0, u64::MAX as f64]);
    }

    #[test]
    fn the_mean_is_weighted_and_does_not_jump_between_sites_that_log_at_other_steps() {
        let mut set = CurveSet::for_sites(2, Detail::Report);
        for (site, steps, y) in [("a", [0, 10, 20], 1.0), ("b", [0, 7, 14], 5.0)] {
            for step in steps {
                set.curve("loss", site).unwrap().add(step, Some(0), y);
            }
        }
        assert_eq!(
            mean_loss(&set, |site, _| Some(if site == "a" { 3.0 } else { 1.0 })),
            [2.0, 2.0, 2.0, 2.0, 1.0]
        );
        assert_eq!(
            mean_loss(&set, |site, _| (site == "a").then_some(3.0)),
            [3.0, 3.0, 3.0, 3.0, 1.0]
        );
    }

    #[test]
    fn the_mean_covers_every_round_and_only_the_sites_that_took_part() {
        let mut set = CurveSet::for_sites(2, Detail::Report);
        for (site, rounds, y) in [("a", vec![0, 1, 2, 3], 1.0), ("b", vec![1, 3], 5.0)] {
            for round in rounds {
                set.curve("loss", site).unwrap().add(round, Some(round), y);
            }
        }
        assert_eq!(mean_loss(&set, |_, _| None), [1.0, 3.0, 1.0, 3.0]);
    }

    #[test]
    fn a_spike_stays_in_the_mean_and_an_early_nan_is_counted() {
        let mut set = CurveSet::for_sites(2, Detail::Report);
        set.add("loss", "a", 0, None, None);
        for step in 0..100_000 {
            set.curve("loss", "a")
                .unwrap()
                .add(step, None, if step == 777 { 9.0 } else { 1.0 });
            set.curve("loss", "b").unwrap().add(step, None, 1.0);
        }
        let curves = &set.by_tag["loss"];
        assert!(
            curves
                .mean(|_, _| None)
                .concat()
                .contains(&Point { x: 777.0, y: 5.0 })
        );
        assert_eq!(curves.not_finite, 1);
    }
}
