//! Analyses from tables to results. The peers' tests hold the figures against statsmodels and lifelines.

mod disclosure;
mod files;
mod models;

use std::collections::BTreeMap;

use fedferry_stats::{Analysis, Answers, Dataset, Error, Scratch, Site, conduct};
use serde_json::{Value as Json, json};

/// `keys` are those of `[analysis]`, with `;` between them.
fn analysis(keys: &str) -> Analysis {
    toml::from_str(&format!("dataset = 'heart'\n{}", keys.replace(';', "\n"))).unwrap()
}

/// `entry` has the dataset's keys but its path.
fn open(
    analysis: &Analysis,
    name: &str,
    table: impl AsRef<[u8]>,
    entry: &str,
) -> Result<Site, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.csv");
    std::fs::write(&path, table).unwrap();
    let dataset: Dataset = toml::from_str(&format!("path = {path:?}\n{entry}")).unwrap();
    Site::open(name, analysis, &dataset, &Scratch::in_folder(folder.path()))
}

/// The sites are named `site-0` and so on.
fn run_with(keys: &str, tables: &[impl AsRef<[u8]>], entry: &str) -> Result<Json, Error> {
    let analysis = analysis(keys);
    let mut sites = BTreeMap::new();
    for (index, table) in tables.iter().enumerate() {
        let name = format!("site-{index}");
        sites.insert(name.clone(), open(&analysis, &name, table, entry)?);
    }
    let outcome = conduct(&analysis, |question| {
        let replies = sites.iter_mut();
        Answers::of_sites(replies.map(|(name, site)| (name.clone(), site.answer(question))))
    })?;
    let json = json!(outcome);
    assert_eq!(serde_json::from_value(json.clone()).ok(), Some(outcome));
    Ok(json)
}

fn run(keys: &str, tables: &[impl AsRef<[u8]>]) -> Result<Json, Error> {
    run_with(keys, tables, "")
}

/// With a `header`, and a row for each index.
fn table(header: &str, rows: usize, mut row: impl FnMut(usize) -> String) -> String {
    (0..rows).fold(format!("{header}\n"), |text, index| {
        text + &row(index) + "\n"
    })
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Error>, words: &[&str]) {
    let Err(error) = outcome else {
        panic!("it has not failed with {words:?}");
    };
    let text = error.to_string();
    assert!(
        words.iter().all(|word| text.contains(word)),
        "{words:?}: {text}"
    );
}
