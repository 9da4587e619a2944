//! Table 1, as text in cells.

use fedferry_job::support::printable;
use fedferry_stats::{
    Analysis, Categories, Count, Description, Numbers, Quartile, Summary, Table, Tables,
};
use itertools::Itertools;

use super::figures::{ALL_SITES, HELD_BACK, NOTHING, Shown, count, in_order, number};

/// More would make a page of many megabytes.
const MAX_SITES: usize = 50;

/// One column of Table 1.
struct Cohort<'a> {
    name: String,
    rows: Count,
    table: &'a Table,
}

fn pooled<'a>(name: &str, tables: &'a Tables) -> Cohort<'a> {
    Cohort {
        name: name.into(),
        rows: tables.rows,
        table: &tables.pooled,
    }
}

pub(super) fn tables(description: &Description, analysis: &Analysis) -> Vec<Shown> {
    let by_site = |title: String, tables: &Tables| {
        let sites = tables.sites.iter().zip(tables.rows_by_site.values());
        let sites = sites.take(MAX_SITES).map(|((site, table), rows)| Cohort {
            name: site.clone(),
            rows: *rows,
            table,
        });
        let cohorts = [pooled(ALL_SITES, tables)]
            .into_iter()
            .chain(sites)
            .collect_vec();
        let mut shown = table_one(title, &cohorts, analysis);
        if tables.sites.len() > MAX_SITES {
            shown.notes.push("result.csv has the other sites.".into());
        }
        shown
    };
    let Some(by) = &analysis.by else {
        let main = by_site("The cohort".into(), &description.all);
        let bounds = bounds_of_quartiles(&[pooled(ALL_SITES, &description.all)], analysis);
        return [main].into_iter().chain(bounds).collect();
    };
    let groups = in_order(&description.groups).map(|(level, it)| (format!("{by}={level}"), it));
    let groups = groups.collect_vec();
    let mut cohorts = vec![pooled("all rows", &description.all)];
    cohorts.extend(groups.iter().map(|(name, tables)| pooled(name, tables)));
    let mut main = table_one(format!("The cohort by {by}"), &cohorts, analysis);
    main.notes.push(format!(
        "Rows that lack {}, or whose level of it is rare at their site, are in no group.",
        printable(by)
    ));
    let mut all = vec![main];
    all.extend(bounds_of_quartiles(&cohorts, analysis));
    if !description.all.sites.is_empty() {
        all.push(by_site("All rows, by site".into(), &description.all));
        all.extend(
            groups
                .iter()
                .map(|(name, tables)| by_site(format!("{name}, by site"), tables)),
        );
    }
    all
}

fn table_one(title: String, cohorts: &[Cohort<'_>], analysis: &Analysis) -> Shown {
    let row = |name: String, cell: &dyn Fn(&Cohort<'_>) -> Option<String>| {
        let cells = cohorts.iter().map(|it| cell(it).unwrap_or(NOTHING.into()));
        [name].into_iter().chain(cells).collect_vec()
    };
    let mut rows = vec![row("Rows".into(), &|it| Some(count(it.rows)))];
    for name in analysis.columns.iter().chain(&analysis.categories) {
        let of_numbers = |label: String, cell: fn(&Numbers) -> Option<String>| {
            row(label, &|it| match it.table.get(name)? {
                Summary::Numbers(it) if it.used == 0 && it.held_back => Some(HELD_BACK.into()),
                Summary::Numbers(it) if it.held_back => {
                    Some(format!("{} * of {}", cell(it)?, it.used))
                }
                Summary::Numbers(it) => cell(it),
                Summary::Categories(_) => None,
            })
        };
        match cohorts[0].table.get(name) {
            Some(Summary::Categories(all)) => {
                rows.push(row(format!("{name}, n"), &|it| {
                    Some(count(categories(it, name)?.n))
                }));
                for (level, _) in in_order(&all.counts) {
                    rows.push(row(format!("  {level}"), &|it| {
                        share(categories(it, name)?, level)
                    }));
                }
                if all.held_back {
                    rows.push(row("  of a level that is held back".into(), &|it| {
                        unnamed(categories(it, name)?)
                    }));
                }
            }
            _ => {
                rows.push(of_numbers(format!("{name}, mean (SD)"), mean_and_sd));
                rows.push(of_numbers("  median (Q1 to Q3)".into(), quartiles));
            }
        }
        let missing = row("  missing".into(), &|it| match it.table.get(name)? {
            Summary::Numbers(Numbers { missing, .. })
            | Summary::Categories(Categories { missing, .. }) => Some(count(*missing)),
        });
        rows.extend(missing[1..].iter().any(|it| it != "0").then_some(missing));
    }

    let has = |sign: &str| {
        rows.iter()
            .flat_map(|row| &row[1..])
            .any(|cell| cell.contains(sign))
    };
    let notes = [
        (
            cohorts.iter().any(holds_back),
            "A site holds back any figure that is of too few rows, or would give one away. A count that lacks such a part is a range. The report shows by site where that is; fewer levels, or no `by`, make it rarer.",
        ),
        (
            has("*"),
            "* Of so many rows, since a site has held back the others.",
        ),
        (
            has("≈"),
            "≈ Estimated from counts on a grid, and rough where many rows have one value. The report and result.csv have the bounds, also of a quartile at the grid's open end, which has no estimate.",
        ),
    ];
    let notes = notes.into_iter().filter(|(is_due, _)| *is_due);
    let names = cohorts.iter().map(|it| it.name.clone());
    Shown {
        title,
        headings: [String::new()].into_iter().chain(names).collect(),
        notes: notes.map(|(_, note)| note.into()).collect(),
        rows,
    }
}

fn bounds_of_quartiles(cohorts: &[Cohort<'_>], analysis: &Analysis) -> Option<Shown> {
    let bounds = |it: Quartile| match (it.low, it.high) {
        (Some(low), Some(high)) if low == high => low.to_string(),
        (Some(low), Some(high)) => format!("{low} to {high}"),
        (Some(low), None) => format!("{low} or more"),
        (None, Some(high)) => format!("{high} or less"),
        (None, None) => NOTHING.into(),
    };
    let mut rows = Vec::new();
    for (name, cohort) in itertools::iproduct!(&analysis.columns, cohorts) {
        if let Some(Summary::Numbers(Numbers {
            quartiles: Some(quartiles),
            ..
        })) = cohort.table.get(name)
        {
            let label = format!("{name}, {}", cohort.name);
            rows.push([label].into_iter().chain(quartiles.map(bounds)).collect());
        }
    }
    (!rows.is_empty()).then(|| Shown {
        title: "Bounds of the quartiles".into(),
        headings: ["", "Q1", "Median", "Q3"].map(String::from).into(),
        rows,
        notes: vec![
            "The grid's ends are open, so that no least or greatest value leaves a site.".into(),
        ],
    })
}

fn holds_back(cohort: &Cohort<'_>) -> bool {
    cohort.table.values().any(|summary| match summary {
        Summary::Numbers(Numbers { held_back, .. })
        | Summary::Categories(Categories { held_back, .. }) => *held_back,
    })
}

fn categories<'a>(cohort: &Cohort<'a>, name: &str) -> Option<&'a Categories> {
    match cohort.table.get(name)? {
        Summary::Categories(categories) => Some(categories),
        Summary::Numbers(_) => None,
    }
}

fn share(categories: &Categories, level: &str) -> Option<String> {
    Some(match (*categories.counts.get(level)?, categories.n) {
        (Count::Exact(rows), Count::Exact(n @ 1..)) => {
            format!("{rows} ({:.1}%)", 100.0 * rows as f64 / n as f64)
        }
        (rows, _) => count(rows),
    })
}

/// The rows that have a value, and are in no count for certain.
fn unnamed(categories: &Categories) -> Option<String> {
    let least = |count: &Count| match count {
        Count::Exact(low) | Count::Range { low, .. } => *low,
        Count::HeldBack => 0,
    };
    let counted = categories
        .counts
        .values()
        .map(least)
        .fold(0, u64::saturating_add);
    Some(count(match categories.n {
        Count::Exact(n) => Count::Exact(n.checked_sub(counted)?),
        Count::Range { low, high } => Count::Range {
            low: low.checked_sub(counted)?,
            high: high.checked_sub(counted)?,
        },
        Count::HeldBack => Count::HeldBack,
    }))
}

fn mean_and_sd(numbers: &Numbers) -> Option<String> {
    let scale = numbers.sd.unwrap_or(0.0);
    let sd = numbers.sd.map_or(NOTHING.into(), |sd| number(sd, sd));
    Some(format!("{} ({sd})", number(numbers.mean?, scale)))
}

fn quartiles(numbers: &Numbers) -> Option<String> {
    // The grid's cells are about a tenth of the deviation, so a third digit would be a guess.
    let scale = 10.0 * numbers.sd?;
    let shown = |it: Quartile| match it.estimate {
        Some(value) if it.low == it.high => value.to_string(),
        Some(value) if value.fract() == 0.0 => format!("≈{value}"),
        Some(value) => format!("≈{}", number(value, scale)),
        None => NOTHING.into(),
    };
    let [lower, median, upper] = numbers.quartiles?.map(shown);
    Some(format!("{median} ({lower} to {upper})"))
}
