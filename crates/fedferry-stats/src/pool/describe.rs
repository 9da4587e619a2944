//! Table 1, from the sites' totals, their spread about the pooled means, and their counts on a grid.

use std::collections::BTreeMap;

use super::asker::{Asker, Sums};
use super::grid::Grid;
use crate::analysis::Analysis;
use crate::error::Result;
use crate::level::Level;
use crate::messages::{Ask, Bounds, Presence, SumReader};
use crate::outcome::{Categories, Count, Description, Numbers, Quartile, Summary, Table, Tables};

/// Rows are held back for their values, as when too few have died. A mean without more than this share would be biased.
const MOST_LACKED: f64 = 0.05;

/// Of all rows or of one group, at one site or at all.
struct Block {
    rows: Bounds,
    numbers: Vec<NumberColumn>,
    categories: Vec<(Presence, Vec<Bounds>)>,
}

struct NumberColumn {
    presence: Presence,
    used: f64,
    sum: f64,
    has_fraction: bool,
    /// About the mean.
    squares: f64,
    quartiles: Option<[Quartile; 3]>,
}

impl NumberColumn {
    fn stands_for_its_rows(&self) -> bool {
        self.used >= (1.0 - MOST_LACKED) * self.presence.n.least
    }

    fn mean(&self) -> Option<f64> {
        (self.used > 0.0).then(|| self.sum / self.used)
    }

    fn sd(&self) -> Option<f64> {
        (self.used > 1.0).then(|| (self.squares / (self.used - 1.0)).sqrt())
    }
}

/// Each has that of all rows, and then those of the groups.
struct Blocks {
    pooled: Vec<Block>,
    by_site: BTreeMap<String, Vec<Block>>,
}

impl Blocks {
    /// Shows `read` each column of numbers, with its place and its part of `sums`.
    fn read_numbers(
        &mut self,
        sums: &Sums,
        read: impl Fn(&mut NumberColumn, usize, &mut SumReader<'_>) -> Result<()>,
    ) -> Result<()> {
        let of_sites = self.by_site.values_mut().zip(sums.by_site.values());
        for (blocks, sums) in of_sites.chain([(&mut self.pooled, &sums.pooled)]) {
            let mut reader = SumReader(sums);
            for (place, column) in blocks
                .iter_mut()
                .flat_map(|it| it.numbers.iter_mut().enumerate())
            {
                read(column, place, &mut reader)?;
            }
        }
        Ok(())
    }
}

pub(super) fn describe(asker: &mut Asker<'_>) -> Result<Description> {
    let analysis = asker.analysis;
    let mut levels = asker.levels.clone();
    let groups = levels.split_off(analysis.categories.len()).concat();
    let totals = asker.ask(Ask::Totals)?;
    let blocks_in = |sums: &Vec<f64>| {
        let mut reader = SumReader(sums);
        let block = |_| Block::read(&mut reader, analysis.columns.len(), &levels);
        (0..=groups.len()).map(block).collect::<Result<Vec<_>>>()
    };
    let of_sites = totals
        .by_site
        .iter()
        .map(|(site, sums)| Ok((site.clone(), blocks_in(sums)?)));
    let mut blocks = Blocks {
        pooled: blocks_in(&totals.pooled)?,
        by_site: of_sites.collect::<Result<_>>()?,
    };
    if !analysis.columns.is_empty() {
        add_spread(asker, &mut blocks)?;
        add_quartiles(asker, &mut blocks)?;
    }

    let tables = |index: usize| {
        let of_sites = blocks
            .by_site
            .iter()
            .map(|(site, blocks)| (site.clone(), &blocks[index]));
        Tables {
            rows: pooled_count(blocks.pooled[index].rows),
            rows_by_site: of_sites
                .clone()
                .map(|(site, it)| (site, site_count(it.rows)))
                .collect(),
            pooled: blocks.pooled[index].table(analysis, &levels, pooled_count),
            sites: of_sites
                .map(|(site, it)| (site, it.table(analysis, &levels, site_count)))
                .collect(),
        }
    };
    let of_groups = groups
        .iter()
        .zip(1..)
        .map(|(level, index)| (level.to_string(), tables(index)));
    Ok(Description {
        all: tables(0),
        groups: of_groups.collect(),
    })
}

fn add_spread(asker: &mut Asker<'_>, blocks: &mut Blocks) -> Result<()> {
    let means = blocks.pooled[0].numbers.iter().map(NumberColumn::mean);
    let centres = means.map(Option::unwrap_or_default).collect();
    blocks.read_numbers(&asker.ask(Ask::Spread { centres })?, |column, _, reader| {
        let (distances, squared_distances, within) =
            (reader.number()?, reader.number()?, reader.number()?);
        let between = squared_distances - distances * distances / column.used.max(1.0);
        // Less than this is what rounding has left of nothing.
        let is_real = between > squared_distances * 1e-14;
        column.squares = within.max(0.0) + if is_real { between } else { 0.0 };
        Ok(())
    })
}

fn add_quartiles(asker: &mut Asker<'_>, blocks: &mut Blocks) -> Result<()> {
    let grid_of = |it: &NumberColumn| Some(Grid::around(it.mean()?, it.sd()?, !it.has_fraction));
    let grids = blocks.pooled[0].numbers.iter().map(grid_of);
    let grids: Vec<_> = grids.map(Option::unwrap_or_default).collect();
    let edges = grids.iter().map(|grid| grid.edges.clone()).collect();
    blocks.read_numbers(&asker.ask(Ask::Grid { edges })?, |column, place, reader| {
        let grid = &grids[place];
        let counts = reader.take(3 * grid.edges.len())?.as_chunks().0;
        column.quartiles = (column.used > 0.0).then(|| grid.quartiles(counts, column.used));
        Ok(())
    })
}

impl Block {
    fn read(reader: &mut SumReader<'_>, numbers: usize, levels: &[Vec<Level>]) -> Result<Self> {
        let mut block = Self {
            rows: reader.bounds()?,
            numbers: Vec::new(),
            categories: Vec::new(),
        };
        for _ in 0..numbers {
            block.numbers.push(NumberColumn {
                presence: reader.presence()?,
                used: reader.number()?,
                sum: reader.number()?,
                has_fraction: reader.number()? > 0.0,
                squares: 0.0,
                quartiles: None,
            });
        }
        for levels in levels {
            let presence = reader.presence()?;
            let counts = levels
                .iter()
                .map(|_| reader.bounds())
                .collect::<Result<_>>()?;
            block.categories.push((presence, counts));
        }
        Ok(block)
    }

    fn table(
        &self,
        analysis: &Analysis,
        levels: &[Vec<Level>],
        count: fn(Bounds) -> Count,
    ) -> Table {
        let numbers = self.numbers.iter().map(|column| {
            let shown = Some(column).filter(|it| it.stands_for_its_rows());
            Summary::Numbers(Numbers {
                n: count(column.presence.n),
                missing: count(column.presence.missing),
                mean: shown.and_then(NumberColumn::mean),
                sd: shown.and_then(NumberColumn::sd),
                quartiles: shown.and_then(|it| it.quartiles),
                held_back: column.presence.is_held_back,
                used: shown.map_or(0, |it| it.used as u64),
            })
        });
        let categories = self
            .categories
            .iter()
            .zip(levels)
            .map(|((presence, counts), levels)| {
                let counts = levels
                    .iter()
                    .zip(counts)
                    .map(|(level, it)| (level.to_string(), count(*it)));
                Summary::Categories(Categories {
                    n: count(presence.n),
                    missing: count(presence.missing),
                    counts: counts.collect(),
                    held_back: presence.is_held_back,
                })
            });
        let names = analysis.columns.iter().chain(&analysis.categories).cloned();
        names.zip(numbers.chain(categories)).collect()
    }
}

fn pooled_count(bounds: Bounds) -> Count {
    match (bounds.least as u64, bounds.most as u64) {
        (low, high) if low == high => Count::Exact(low),
        (low, high) => Count::Range { low, high },
    }
}

fn site_count(bounds: Bounds) -> Count {
    match pooled_count(bounds) {
        Count::Range { low: 0, .. } => Count::HeldBack,
        count => count,
    }
}
