//! The variables that NVFlare fills in wherever an app's config has them in braces.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::{CONFIG_FOLDER, CUSTOM};

/// They say how NVFlare's own worker reaches its server, which a trainer does not.
const OF_WORKERS: [&str; 4] = ["ROOT_URL", "CP_URL", "RELAY_URL", "SECURE_MODE"];
/// What a worker has from its command line.
const OF_COMMAND_LINE: [&str; 4] = ["uid", "org", "secure_train", "config_folder"];
const SECRET: &str = "${secret:";
/// NVFlare's own limit on variables that refer to others.
const MAX_DEPTH: usize = 20;
/// Bytes that the variables of one config may come to.
const MAX_BYTES: usize = 16 << 20;

pub struct Variables<'a> {
    pub site: &'a str,
    pub job: &'a str,
    /// `None` where there is no site yet, and so no environment that counts.
    pub kit: Option<&'a Path>,
    pub app: &'a Path,
    /// Looks up what a trainer may know of the site's environment.
    pub environment: &'a dyn Fn(&str) -> Option<OsString>,
}

impl Variables<'_> {
    fn of_site(&self) -> [(&'static str, String); 5] {
        let shown = |path: &Path| path.display().to_string();
        [
            ("SITE_NAME", self.site.into()),
            ("JOB_ID", self.job.into()),
            ("WORKSPACE", shown(self.kit.unwrap_or(Path::new("/")))),
            ("JOB_CUSTOM_DIR", shown(&self.app.join(CUSTOM))),
            ("JOB_CONFIG_DIR", shown(&self.app.join(CONFIG_FOLDER))),
        ]
    }

    /// One word of the command of `fedferry.Trainer`, which has only the site's variables.
    pub fn fill(&self, word: &str) -> Result<String> {
        for name in OF_WORKERS {
            ensure!(
                !word.contains(&format!("{{{name}}}")),
                "a native app's command cannot use {{{name}}}"
            );
        }
        let replace =
            |word: String, (name, value): (_, String)| word.replace(&format!("{{{name}}}"), &value);
        Ok(self.of_site().into_iter().fold(word.into(), replace))
    }

    /// A part of the config `top` as NVFlare would read it, with the site's variables, its environment and `top`'s keys.
    pub(super) fn expand(&self, part: &Json, top: &Json) -> Result<Json> {
        let mut expansion = Expansion {
            variables: self,
            top,
            bytes: 0,
        };
        expansion.value(part, 0)
    }
}

struct Expansion<'a> {
    variables: &'a Variables<'a>,
    top: &'a Json,
    bytes: usize,
}

impl Expansion<'_> {
    fn value(&mut self, value: &Json, depth: usize) -> Result<Json> {
        self.bytes += size_of::<Json>() + value.as_str().map_or(0, str::len);
        ensure!(
            depth <= MAX_DEPTH && self.bytes <= MAX_BYTES,
            "the config's variables refer to each other without end"
        );
        Ok(match value {
            Json::String(text) => self.text(text, depth)?,
            Json::Array(items) => items
                .iter()
                .map(|item| self.value(item, depth + 1))
                .collect::<Result<_>>()?,
            Json::Object(entries) => {
                let entry =
                    |(key, value): (&String, _)| Ok((key.clone(), self.value(value, depth + 1)?));
                entries.iter().map(entry).collect::<Result<_>>()?
            }
            other => other.clone(),
        })
    }

    /// A variable that stands alone keeps its type.
    fn text(&mut self, text: &str, depth: usize) -> Result<Json> {
        let within = text
            .trim()
            .strip_prefix('{')
            .and_then(|rest| rest.strip_suffix('}'));
        if let Some(name) = within.filter(|name| !name.contains(['{', '}'])) {
            return self.lookup(name, depth)?.with_context(|| {
                format!("the config's variable {{{name}}} has no value at this site")
            });
        }
        Ok(self.format(text, depth)?.unwrap_or(text.into()).into())
    }

    /// As Python's `str.format`. Where that fails, as it does on JSON, NVFlare leaves the whole text alone.
    fn format(&mut self, text: &str, depth: usize) -> Result<Option<String>> {
        let mut filled = String::new();
        let mut rest = text;
        while let Some(at) = rest.find(['{', '}']) {
            let is_secret = rest[..at].ends_with('$') && rest[at - 1..].starts_with(SECRET);
            filled += &rest[..at];
            rest = &rest[at..];
            if rest.starts_with("{{") || rest.starts_with("}}") {
                filled += &rest[..1];
                rest = &rest[2..];
                continue;
            }
            let Some((name, after)) = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'))
            else {
                return Ok(None);
            };
            rest = after;
            if is_secret {
                filled += &format!("{{{name}}}");
                continue;
            }
            let plain = name.split([':', '!', '.', '[']).next().unwrap_or_default();
            match self.lookup(plain, depth)? {
                None => return Ok(None),
                Some(Json::String(value)) if plain == name => filled += &value,
                Some(Json::Bool(value)) if plain == name => {
                    filled += if value { "True" } else { "False" }
                }
                Some(Json::Number(value)) if plain == name => filled += &value.to_string(),
                Some(_) => bail!("a native site cannot write {{{name}}} as Python would"),
            }
        }
        Ok(Some(filled + rest))
    }

    fn lookup(&mut self, name: &str, depth: usize) -> Result<Option<Json>> {
        let of_site = self.variables.of_site();
        if let Some((_, value)) = of_site.into_iter().find(|(known, _)| *known == name) {
            return Ok(Some(value.into()));
        }
        ensure!(
            !OF_WORKERS.contains(&name) && !OF_COMMAND_LINE.contains(&name),
            "a native app cannot use the variable {{{name}}}"
        );
        match (name.strip_prefix('$'), self.variables.kit) {
            (Some(name), Some(_)) => {
                let value = (self.variables.environment)(name);
                Ok(value
                    .and_then(|value| value.into_string().ok())
                    .map(Json::from))
            }
            (Some(name), None) => Ok(Some(name.into())),
            (None, _) => match self.top.get(name) {
                Some(value) => self.value(value, depth + 1).map(Some),
                None => Ok(None),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn expand(text: &str) -> Result<Json> {
        let top = json!({"script": "{name}.py", "name": "train", "epochs": 3, "fast": true, "a": "x{b}", "b": "x{a}"});
        let variables = Variables {
            site: "site-1",
            job: "7",
            kit: Some("/kit".as_ref()),
            app: "/app".as_ref(),
            environment: &|name| std::env::var_os(name),
        };
        variables.expand(&text.into(), &top)
    }

    #[test]
    fn variables_are_filled_in_as_by_nvflare() {
        let package = format!("-{}", env!("CARGO_PKG_NAME"));
        for (text, expected) in [
            ("{epochs}", json!(3)),
            ("{script} -e {epochs} {fast}", json!("train.py -e 3 True")),
            ("{WORKSPACE}/{SITE_NAME}", json!("/kit/site-1")),
            ("-{$CARGO_PKG_NAME}", json!(package)),
            ("{SITE_NAME} ${secret:KEY}", json!("site-1 ${secret:KEY}")),
            (r#"-o {"a":{"b":1}}"#, json!(r#"-o {"a":{"b":1}}"#)),
            ("{SITE_NAME} {unknown}", json!("{SITE_NAME} {unknown}")),
            ("é{ é}", json!("é{ é}")),
        ] {
            assert_eq!(expand(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn what_cannot_be_filled_in_is_named() {
        for (text, words) in [
            ("{unknown}", "{unknown} has no value"),
            ("-u {ROOT_URL}", "cannot use the variable {ROOT_URL}"),
            ("-e {epochs:02d}", "cannot write {epochs:02d}"),
            ("{a}", "without end"),
        ] {
            let error = expand(text).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
