//! What is wrong with a job file, in its writer's terms.

use anyhow::{Error, Result, anyhow, bail};
use toml::Table;
use toml::de::DeTable;

use super::JobSpec;
use super::keys::{Key, Setting, UnderConfig};
use super::source::{Override, Source};

const RESOURCES: &str = "resources";
const CONFIG: &str = "config";
const SITE_CONFIG: &str = "site_config";
/// The likeness from which one name is taken for a misspelling of another.
const ALIKE: f64 = 0.7;
/// That of a name which another holds as a word, or is short for.
const HINTED: f64 = 0.6;

/// The most similar of `known`, and how similar it is, from 0 to 1. Of equals it is the first.
pub(crate) fn nearest<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> (&'a str, f64) {
    let key = key.to_lowercase();
    let likeness = |name: &str| {
        let is_hinted = key.split(['_', '-', ' ']).any(|word| word == name)
            || keys_of_tables().any(|it| it.name == name && it.short_forms.contains(&key.as_str()));
        let spelling = strsim::normalized_damerau_levenshtein(&key, &name.to_lowercase());
        spelling.max(if is_hinted { HINTED } else { 0.0 })
    };
    known
        .into_iter()
        .map(|name| (name, likeness(name)))
        .min_by(|a, b| b.1.total_cmp(&a.1))
        .unwrap_or_default()
}

fn names(keys: &'static [Key]) -> impl Iterator<Item = &'static str> {
    keys.iter().map(|key| key.name)
}

fn find(keys: &'static [Key], name: &str) -> Option<&'static Key> {
    keys.iter().find(|key| key.name == name)
}

fn keys_of_tables() -> impl Iterator<Item = &'static Key> {
    JobSpec::KEYS.iter().flat_map(|table| table.keys)
}

fn table_of(key: &str) -> Option<&'static str> {
    let table = JobSpec::KEYS
        .iter()
        .find(|table| find(table.keys, key).is_some());
    table.map(|table| table.name)
}

/// Finds a key that is misspelt or misplaced.
pub(super) fn check_keys(source: &Source<'_>, top: &DeTable<'_>) -> Result<()> {
    for (key, value) in top {
        let name: &str = key.get_ref();
        let table = value.get_ref().as_table();
        let inner = || table.into_iter().flat_map(DeTable::keys);
        if find(JobSpec::KEYS, name).is_none() {
            let place = source.place(key.span().start);
            let of_tables = keys_of_tables().map(|key| key.name);
            let near = nearest(name, names(JobSpec::KEYS).chain(of_tables)).0;
            match table_of(near).filter(|_| find(JobSpec::KEYS, near).is_none()) {
                _ if inner().any(|key| key.get_ref() == "model") => {
                    bail!("{place}: a job file has no table [{name}]; remove that line")
                }
                Some(table) => {
                    bail!("{place}: {name:?} is no key here; write {near} under [{table}]")
                }
                None => bail!("{place}: {name:?} is not a key of a job; the nearest is {near}"),
            }
        }
        for key in inner() {
            if let Some(cause) = fault_within(name, key.get_ref()) {
                bail!("{}: {cause}", source.place(key.span().start));
            }
        }
        match (name, table) {
            (CONFIG, Some(settings)) => check_settings(source, CONFIG, settings)?,
            (SITE_CONFIG, Some(sites)) => {
                for (site, settings) in sites {
                    if let Some(settings) = settings.get_ref().as_table() {
                        check_settings(source, &format!("{SITE_CONFIG}.{site}"), settings)?;
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// Finds a key of the job among a trainer's settings, where it lands if it is added at the file's end.
fn check_settings(source: &Source<'_>, table: &str, settings: &DeTable<'_>) -> Result<()> {
    for key in settings.keys() {
        let name: &str = key.get_ref();
        let place = || source.place(key.span().start);
        match find(JobSpec::KEYS, name).map(|key| key.under_config) {
            Some(UnderConfig::Refused) => bail!(
                "{}: {name} stands under [{table}], so the job would run without it; write [{name}] on a line of its own, or give the trainer's setting another name",
                place()
            ),
            Some(UnderConfig::Suspect) => tracing::warn!(
                "{}: {name} stands under [{table}], so only the trainer sees it; to set it for the job, move it above the tables",
                place()
            ),
            Some(UnderConfig::Plausible) | None => {}
        }
    }
    Ok(())
}

/// What is wrong with `key` under `[table]`, if anything is.
fn fault_within(table: &str, key: &str) -> Option<String> {
    let own = find(JobSpec::KEYS, table)?.keys;
    if own.is_empty() || find(own, key).is_some() {
        return None;
    }
    let (near, likeness) = nearest(key, names(own).chain(names(JobSpec::KEYS)));
    if likeness >= ALIKE && find(own, near).is_none() {
        return Some(format!(
            "{key} stands under [{table}]; move it above that line, as {near}"
        ));
    }
    if table == RESOURCES {
        // Any other name may be a kind that the sites list.
        return (likeness >= ALIKE && speaks_of_gpus(key))
            .then(|| format!("{key:?} is not a resource; the nearest is {near}"));
    }
    Some(match table_of(key) {
        Some(other) => format!("{key} stands under [{table}]; write it under [{other}]"),
        None => format!(
            "{key:?} is not a key of [{table}]; the nearest is {}",
            nearest(key, names(own)).0
        ),
    })
}

/// Whether a name has "gpu" in it, even with those letters swapped.
fn speaks_of_gpus(name: &str) -> bool {
    let letters: Vec<_> = name.to_lowercase().chars().collect();
    let is_gpu = |three: &[char]| "gpu".chars().all(|letter| three.contains(&letter));
    letters.windows(3).any(is_gpu)
}

/// The parser's error, with a remedy where the line shows one.
pub(super) fn explain(source: &Source<'_>, error: &toml::de::Error) -> Error {
    let message = error.message();
    let Some(span) = error
        .span()
        .filter(|_| !message.starts_with("missing field"))
    else {
        return anyhow!(
            "{}; `fedferry new DIR` writes a whole job file",
            message.replace("field", "key")
        );
    };
    let place = source.place(span.start);
    let Some(line) = source.line(span.start) else {
        return anyhow!("{place}: {message}");
    };
    let is_of_escape = message.contains("escape") || message.contains("unicode");
    let wants_list =
        message.contains("expected a sequence") || line.split([' ', '=']).next() == Some("sites");
    let remedy = match line {
        _ if line.contains(['“', '”', '‘', '’']) => "; use straight quotes",
        _ if line.contains('\u{a0}') => "; replace its non-breaking spaces",
        _ if line.contains('\\') && is_of_escape => "; write paths with /",
        _ if line.starts_with("trainer") => {
            r#"; write one word an item, as in ["python3", "train.py"]"#
        }
        _ if line.starts_with("workflow") => {
            r#"; write one word an item, as in ["python3", "flow.py"]"#
        }
        _ if line.starts_with("free_outputs") => r#"; write it as in {trees = "10MiB"}"#,
        _ if !wants_list => "",
        _ if line.starts_with("outputs") => r#"; write a list, as in ["dc"]"#,
        _ if line.starts_with("requires") => r#"; write a list, as in ["torch>=2.4"]"#,
        _ if line.starts_with("datasets") => r#"; write a list, as in ["heart"]"#,
        _ if line.starts_with("columns") || line.starts_with("categories") => {
            r#"; write a list, as in ["age", "sex"]"#
        }
        _ if line.starts_with("sites") => r#"; write a list, as in ["site-1", "site-2"]"#,
        _ => r#"; write a list, as in ["*.bias"]"#,
    };
    anyhow!(
        "{place}, `{}`: {message}{remedy}",
        &line[..line.floor_char_boundary(120)]
    )
}

/// The job file's own `sites`, whatever `--set` makes of them.
pub(super) fn sites_in_file(text: &str) -> Vec<String> {
    let mut file: Table = text.parse().unwrap_or_default();
    let sites = file.remove("sites");
    sites
        .and_then(|sites| sites.try_into().ok())
        .unwrap_or_default()
}

/// `[config]` takes any key, so a misspelt `--set` would otherwise leave the intended one as it was, with no word.
pub(super) fn warn_of_new_settings(text: &str, overrides: &[Override]) {
    let file: Table = text.parse().unwrap_or_default();
    for set in overrides.iter().filter(|set| set.path[0] == CONFIG) {
        let mut table = Some(&file);
        for key in &set.path {
            let Some(within) = table else { break };
            let (near, likeness) = nearest(key, within.keys().map(String::as_str));
            if !within.contains_key(key) && key != CONFIG && likeness >= HINTED {
                tracing::warn!(
                    "{set} adds the key {key}, and leaves the job file's {near} as it is"
                );
            }
            table = within.get(key).and_then(toml::Value::as_table);
        }
    }
}
