//! How a job's keys are declared, and the flat list of settings which an output folder records and runs are compared by.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use fedferry_resource::GpuPool;
use toml::{Table, Value};

/// Keys are looked up one by one when tables are laid over each other.
const MAX_SETTINGS: usize = 20_000;
/// Of a dotted key, in bytes. Each value within a table repeats the table's key.
const MAX_KEY: usize = 1024;

/// Values in TOML, by their dotted keys. The name and the paths of the model and the app are not among them.
pub type FlatSettings = BTreeMap<String, String>;

/// Declares a table of the job file, each key in one place:
///
/// ```text
/// #[serde(default)]                              its default
/// pub seed: i64                                  its name and its parser
///     = Key::new(OnChange::Shapes)               its rule for going on, and any hints
///     => |job| job.draws().then_some(job.seed),  what is stored of it, unless that is its value
/// ```
///
/// A key within a table follows the table's rule. Fields that are no keys come last, in a block of their own.
macro_rules! keys {
    (
        $(#[$attribute:meta])*
        pub struct $table:ident {
            $($(#[$of_key:meta])* $visibility:vis $key:ident: $type:ty $(= $rule:expr)? $(=> $stored:expr)?,)*
        }
        $(and { $($others:tt)* })?
    ) => {
        $(#[$attribute])*
        pub struct $table {
            $($(#[$of_key])* $visibility $key: $type,)*
            $($($others)*)?
        }

        impl $crate::spec::keys::Setting for $table {
            const KEYS: &[$crate::spec::keys::Key] = &[$(
                $crate::spec::keys::keys!(@rule $($rule)?)
                    .named(stringify!($key), <$type as $crate::spec::keys::Setting>::KEYS),
            )*];

            fn store(&self, table: &str, into: &mut $crate::spec::FlatSettings) {
                let dot = if table.is_empty() { "" } else { "." };
                $(
                    let value = $crate::spec::keys::keys!(@value self, $key $(, $stored)?);
                    value.store(&format!("{table}{dot}{}", stringify!($key)), into);
                )*
            }
        }
    };
    (@rule) => { $crate::spec::keys::Key::PLAIN };
    (@rule $rule:expr) => { $rule };
    (@value $table:ident, $key:ident) => { &$table.$key };
    (@value $table:ident, $key:ident, $stored:expr) => { $crate::spec::keys::apply($table, $stored) };
}
pub(super) use keys;

/// It gives the closure of a key its type.
pub(super) fn apply<'a, T, S>(table: &'a T, stored: impl FnOnce(&'a T) -> S) -> S {
    stored(table)
}

/// What it means for a study that has begun if a key changes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OnChange {
    /// Its model would have been the same.
    Free,
    /// Like the app, it may change while there is work left, or to mend a last evaluation.
    Code,
    /// It would have made another model, so it may change only while rounds are left.
    Shapes,
    /// The checkpoint's own form depends on it.
    Fixed,
}

#[derive(Clone, Copy)]
pub(super) struct Key {
    pub(super) name: &'static str,
    pub(super) on_change: OnChange,
    /// What it means if it stands among a trainer's settings.
    pub(super) under_config: UnderConfig,
    /// Names for it that look nothing like it.
    pub(super) short_forms: &'static [&'static str],
    /// Its own keys, if it is a table whose keys are ours.
    pub(super) keys: &'static [Key],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum UnderConfig {
    /// A trainer may well have a setting of that name.
    Plausible,
    Suspect,
    /// The job would run without a protection that its writer has asked for.
    Refused,
}

impl Key {
    /// With the strictest rule, so that a key which names none cannot change unnoticed.
    pub(super) const PLAIN: Self = Self::new(OnChange::Fixed);

    pub(super) const fn new(on_change: OnChange) -> Self {
        Self {
            name: "",
            on_change,
            under_config: UnderConfig::Plausible,
            short_forms: &[],
            keys: &[],
        }
    }

    pub(super) const fn under_config(self, under_config: UnderConfig) -> Self {
        Self {
            under_config,
            ..self
        }
    }

    pub(super) const fn short_for(short_forms: &'static [&'static str]) -> Self {
        Self {
            short_forms,
            ..Self::PLAIN
        }
    }

    /// Those of a table whose type is another crate's.
    pub(super) const fn all_named<const N: usize>(names: [&'static str; N]) -> [Self; N] {
        let mut keys = [Self::PLAIN; N];
        let mut index = 0;
        while index < N {
            keys[index].name = names[index];
            index += 1;
        }
        keys
    }

    pub(super) const fn named(self, name: &'static str, keys: &'static [Key]) -> Self {
        Self { name, keys, ..self }
    }
}

/// A key's value. Its stored text is compared with that in output folders, so it must never change.
pub(super) trait Setting {
    const KEYS: &[Key] = &[];

    fn store(&self, key: &str, into: &mut FlatSettings);
}

macro_rules! stored_as_text {
    ($($type:ty => $text:expr,)*) => {$(
        impl Setting for $type {
            fn store(&self, key: &str, into: &mut FlatSettings) {
                into.insert(key.into(), apply(self, $text).to_string());
            }
        }
    )*};
}

stored_as_text! {
    u32 => |number| number,
    u64 => |number| number,
    usize => |number| number,
    i64 => |number| number,
    f64 => |number| number,
    &str => |text| Value::from(*text),
    String => |text| Value::from(text.as_str()),
    Vec<String> => |texts| Value::from(texts.clone()),
}

/// For a key of which nothing is stored.
impl Setting for () {
    fn store(&self, _: &str, _: &mut FlatSettings) {}
}

/// A study may move, so what its paths lead to is compared and they are not.
impl Setting for PathBuf {
    fn store(&self, _: &str, _: &mut FlatSettings) {}
}

impl<T: Setting> Setting for Option<T> {
    const KEYS: &[Key] = T::KEYS;

    fn store(&self, key: &str, into: &mut FlatSettings) {
        self.iter().for_each(|value| value.store(key, into));
    }
}

/// Amounts of resources. A site may list other kinds than these two.
impl Setting for BTreeMap<String, f64> {
    const KEYS: &[Key] = &[
        Key::PLAIN.named(GpuPool::COUNT, &[]),
        Key::PLAIN.named(GpuPool::MEMORY, &[]),
    ];

    fn store(&self, key: &str, into: &mut FlatSettings) {
        for (kind, amount) in self {
            amount.store(&format!("{key}.{kind}"), into);
        }
    }
}

impl Setting for BTreeMap<String, Table> {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        for (site, config) in self {
            config.store(&format!("{key}.{site}"), into);
        }
    }
}

/// Each value within it, under its dotted key.
impl Setting for Table {
    fn store(&self, prefix: &str, into: &mut FlatSettings) {
        for (key, value) in self {
            // In quotes if it could pass for two keys.
            let key = if key.contains(['.', '"']) {
                format!("{prefix}.{key:?}")
            } else {
                format!("{prefix}.{key}")
            };
            match value {
                Value::Table(inner) if !inner.is_empty() => inner.store(&key, into),
                _ => drop(into.insert(key, value.to_string())),
            }
        }
    }
}

/// A trainer's settings, each under a key such as `config.lr`.
pub fn of_config(config: &Table) -> FlatSettings {
    let mut settings = FlatSettings::new();
    config.store("config", &mut settings);
    settings
}

/// Checks that these tables are small enough for [`of_config`].
pub fn check_size<'a>(tables: impl IntoIterator<Item = &'a Table>) -> Result<()> {
    let mut count = 0;
    let mut waiting: Vec<_> = tables.into_iter().map(|table| (0, table)).collect();
    while let Some((prefix_len, table)) = waiting.pop() {
        for (key, value) in table {
            let len = prefix_len + key.len();
            ensure!(
                len <= MAX_KEY,
                "the key that ends in {key:.40} is past the limit of {MAX_KEY} bytes; shorten it"
            );
            match value {
                Value::Table(inner) if !inner.is_empty() => waiting.push((len + 1, inner)),
                _ => count += 1,
            }
        }
    }
    ensure!(
        count <= MAX_SETTINGS,
        "the job is past the limit of {MAX_SETTINGS} settings; put large tables into a file of the app"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::JobSpec;

    #[test]
    fn the_manual_has_each_key_once() {
        let with_inner = |key: &Key| {
            let inner = key
                .keys
                .iter()
                .map(|it| format!("{}.{}", key.name, it.name));
            Vec::from_iter(inner.chain([key.name.into()]))
        };
        let keys = JobSpec::KEYS.iter().flat_map(with_inner);
        crate::manual::assert_lists("job-file.md", "Keys", keys);
    }
}
