//! The Python packages that a job requires, and the versions of those that a site has.

use std::collections::BTreeMap;
use std::fmt;

use pep440_rs::{Version, VersionSpecifiers};
use serde::{Deserialize, Serialize};

/// Among packages, this name stands for the interpreter.
pub const PYTHON: &str = "python";
pub const MAX_PACKAGES: usize = 200;
/// Of a line of `requires`, in bytes.
const MAX_TEXT: usize = 200;

/// By name: the version of Python, and that of each required package which is installed.
pub type Versions = BTreeMap<String, String>;

/// One line of `requires`, such as `scikit-survival>=0.22`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Package {
    name: String,
    allowed: VersionSpecifiers,
    /// It is a part of the app's hash, which must not depend on how a library prints versions.
    written: String,
}

impl Package {
    /// In the one form that pip gives all its spellings.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What stands against it, given what a site has `found`.
    pub fn lack(&self, found: &Versions) -> Option<String> {
        let Some(version) = found.get(&self.name) else {
            return Some(format!("{self} (not installed)"));
        };
        let is_allowed = |version: Version| self.allowed.contains(&version);
        let fits = self.allowed.is_empty() || version.parse().is_ok_and(is_allowed);
        (!fits).then(|| format!("{self} (it has {version})"))
    }
}

impl TryFrom<String> for Package {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let written = written.trim();
        let refuse = |advice: &str| format!("requires cannot have {written:.80?}; {advice}");
        if written.contains(['[', ';', '@']) {
            return Err(refuse(
                "a site checks no extras, markers or URLs, so list each package by its name",
            ));
        }
        let is_of_name = |char: char| char.is_ascii_alphanumeric() || "._-".contains(char);
        let (name, versions) =
            written.split_at(written.find(|it| !is_of_name(it)).unwrap_or(written.len()));
        let is_name = name.starts_with(|char: char| char.is_ascii_alphanumeric());
        let allowed = versions.trim().parse().ok();
        let allowed = allowed.filter(|_| is_name && written.len() <= MAX_TEXT);
        let words = name.split(['.', '_', '-']).filter(|it| !it.is_empty());
        Ok(Self {
            name: Vec::from_iter(words).join("-").to_lowercase(),
            allowed: allowed.ok_or_else(|| {
                refuse(r#"write one package as pip does, such as "torch" or "torch>=2.4,<3""#)
            })?,
            written: written.into(),
        })
    }
}

impl From<Package> for String {
    fn from(package: Package) -> Self {
        package.written
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_pip_compares_them() {
        let found = [
            ("torch", "2.10.0+cu128"),
            ("scikit-survival", "0.21.0"),
            ("odd", "from git"),
        ];
        let found = Versions::from(found.map(|(name, it)| (name.into(), it.into())));
        for (written, lack) in [
            ("torch>=2.9", None),
            (" Torch == 2.10.* ", None),
            ("torch==2.10.0", None),
            ("odd", None),
            ("odd>=1", Some("odd>=1 (it has from git)")),
            ("torch>=2,<2.9", Some("torch>=2,<2.9 (it has 2.10.0+cu128)")),
            (
                "Scikit_Survival~=0.22",
                Some("Scikit_Survival~=0.22 (it has 0.21.0)"),
            ),
            ("timm", Some("timm (not installed)")),
        ] {
            let package = Package::try_from(written.to_owned()).unwrap();
            assert_eq!(package.lack(&found).as_deref(), lack);
        }
    }

    #[test]
    fn what_a_site_cannot_check_is_refused() {
        for written in [
            "",
            ">=2",
            "-r requirements.txt",
            "torch=2",
            "torch 2.4",
            "torch, numpy",
            "torch>=2, numpy",
            "monai[all]",
            "torch; python_version<'3.12'",
            "torch @ https://example.org/torch.whl",
        ] {
            assert!(Package::try_from(written.to_owned()).is_err(), "{written}");
        }
    }
}
