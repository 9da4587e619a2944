//! `--sweep KEY=A,B`: every combination of some keys' values.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use itertools::Itertools;
use serde_json::{Value as Json, json};
use toml::Value;

use super::Override;

/// In one sweep, and in one comparison.
pub const MAX_RUNS: usize = 256;
const LONGEST_NAME: usize = 120;

/// One key, with each of its values.
#[derive(Debug, Clone)]
pub struct Sweep(Vec<Override>);

impl FromStr for Sweep {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self> {
        let (key, values) = typed
            .split_once('=')
            .context("write KEY=A,B, such as config.lr=0.1,0.01")?;
        let mut choices: Vec<Override> = Vec::new();
        for value in split_values(values) {
            ensure!(
                !value.is_empty(),
                "a value is empty; write one after each comma, with no space before it"
            );
            let choice: Override = format!("{key}={value}").parse()?;
            ensure!(
                choices.iter().all(|earlier| earlier.value != choice.value),
                "{value} is given twice; give each value once"
            );
            choices.push(choice);
        }
        let is_lone_list = matches!(&choices[..], [only] if only.value.is_array());
        ensure!(
            !is_lone_list,
            "that is one value, a list; write the values without brackets, as in {key}=1,2"
        );
        Ok(Self(choices))
    }
}

/// A comma within a TOML list, table or string belongs to that.
fn split_values(text: &str) -> Vec<String> {
    let is_open = |value: &str| {
        let value = value.trim();
        value.starts_with(['[', '{', '"', '\'']) && value.parse::<Value>().is_err()
    };
    let join = |value: String, next: String| match is_open(&value) {
        true => Ok(format!("{value},{next}")),
        false => Err((value, next)),
    };
    let values = text.split(',').map(String::from).coalesce(join);
    values.map(|value| value.trim().into()).collect()
}

/// The swept keys of one run, in the order of their names.
pub struct Combination(pub Vec<Override>);

impl Combination {
    /// The last of the `sweeps` changes fastest. `fixed` is each `--set`.
    pub fn all_of(sweeps: &[Sweep], fixed: &[Override]) -> Result<Vec<Self>> {
        let keys = sweeps
            .iter()
            .filter_map(|sweep| sweep.0.first())
            .collect_vec();
        for (place, key) in keys.iter().enumerate() {
            let others = keys[..place].iter().copied().chain(fixed);
            for other in others {
                // A table that is set as a whole may have one of its keys swept, but not the other way round.
                let is_lost = other.path.starts_with(&key.path)
                    || (key.path.starts_with(&other.path)
                        && !fixed.iter().any(|it| it.path == other.path));
                ensure!(
                    !is_lost,
                    "{} is given twice among --sweep and --set; give all its values to one --sweep",
                    key.path.join(".")
                );
            }
        }
        let count = sweeps
            .iter()
            .fold(1_usize, |count, it| count.saturating_mul(it.0.len()));
        ensure!(
            count <= MAX_RUNS,
            "a sweep has at most {MAX_RUNS} runs, and this has {count}; give fewer values"
        );
        let combinations = sweeps
            .iter()
            .map(|sweep| sweep.0.iter().cloned())
            .multi_cartesian_product();
        let sorted =
            |choices: Vec<Override>| choices.into_iter().sorted_by(|a, b| a.path.cmp(&b.path));
        Ok(combinations
            .map(|choices| Self(sorted(choices).collect()))
            .collect())
    }

    pub fn settings(&self) -> Json {
        self.0
            .iter()
            .map(|it| (it.path.join("."), json!(it.value)))
            .collect()
    }

    /// Such as `config.lr=0.1,seed=2`. Where that would be unsafe, long or ambiguous, a hash of the settings ends it.
    pub fn folder_name(&self) -> String {
        let mut is_exact = true;
        let mut names = Vec::new();
        for Override { path, value, .. } in &self.0 {
            let text = value.as_str().map_or(value.to_string(), String::from);
            is_exact &= !value.is_str() || text.parse::<Value>().is_err();
            // A folder's name is on pages that other sites may see.
            let is_private = ["site_config", "site_datasets"].contains(&path[0].as_str());
            let parts = [
                path.join("."),
                if is_private { String::new() } else { text },
            ];
            let is_unsafe = |char: char| !char.is_ascii_alphanumeric() && !"._+-".contains(char);
            is_exact &= !is_private && !parts.iter().any(|part| part.contains(is_unsafe));
            names.push(parts.map(|part| part.replace(is_unsafe, "_")).join("="));
        }
        let name = names.join(",");
        if is_exact && name.len() <= LONGEST_NAME {
            return name;
        }
        let hash = blake3::hash(self.0.iter().map(Override::to_line).join("\n").as_bytes());
        format!("{name:.LONGEST_NAME$}-{:.8}", hash.to_hex().as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(sweeps: &[&str], fixed: &str) -> Result<Vec<Combination>> {
        let sweeps: Vec<_> = sweeps.iter().map(|it| it.parse()).try_collect()?;
        Combination::all_of(&sweeps, &[fixed.parse()?])
    }

    #[test]
    fn each_combination_has_a_folder_of_its_own_within_the_sweep_s() {
        let runs = all(
            &["seed=1, 2", r#"a=x,"1",1,../b,"c,d",["e","f"]"#],
            "rounds=2",
        )
        .unwrap();
        let names = runs.iter().map(Combination::folder_name).collect_vec();
        assert_eq!([&names[0], &names[8]], ["a=x,seed=1", "a=1,seed=2"]);
        assert!(names.len() == 12 && names.iter().all_unique() && !names.concat().contains('/'));
        assert_eq!(runs[5].settings(), json!({"a": ["e", "f"], "seed": 1}));
    }

    #[test]
    fn no_value_is_dropped_or_guessed_at() {
        for (sweeps, remedy) in [
            (&["seed=1,2,"][..], "is empty"),
            (&["seed=1,1"], "given twice"),
            (&["seed=[1,2]"], "without brackets"),
            (&["seed=1", "seed=2"], "one --sweep"),
            (&["rounds=1,2"], "one --sweep"),
            (&["a=[1,2"], "not TOML"),
            (
                &["a=1,2,3,4,5,6,7", "b=1,2,3,4,5,6,7", "c=1,2,3,4,5,6"],
                "at most 256",
            ),
        ] {
            let error = all(sweeps, "rounds=2").err().unwrap().to_string();
            assert!(error.contains(remedy), "{error}");
        }
    }
}
