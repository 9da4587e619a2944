//! Where a Python app has failed, from what it printed. An exception's message may hold private data, so of that
//! only a missing module's name is read.

use std::fmt;
use std::path::Path;

const MAX_TYPE: usize = 100;
/// Any line may follow a frame, so only what is plainly the name of a type is taken for one.
const TYPE_ENDINGS: [&str; 8] = [
    "TooFewAnswers",
    "Error",
    "Exception",
    "Exit",
    "Interrupt",
    "Iteration",
    "Warning",
    "Timeout",
];

/// An exception's type, and the last place in the app that it passed.
#[derive(Debug, Clone)]
pub struct Exception {
    kind: String,
    /// A file within the app, and a line of it.
    place: String,
    missing_module: Option<String>,
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.kind, self.place)?;
        match &self.missing_module {
            Some(name) => write!(f, ", for the module {name}"),
            None => Ok(()),
        }
    }
}

impl Exception {
    pub fn place(&self) -> &str {
        &self.place
    }

    /// The last one in `printed` that passed a file in the folder `app`. A launcher's own comes later, and passes none.
    pub fn last_in(printed: &str, app: &Path) -> Option<Self> {
        let mut place = None;
        let mut last = None;
        let lines = printed.lines().map(without_prefixes);
        for line in lines.filter(|line| !starts_with_time(line)) {
            if line.starts_with(' ') {
                place = place_in(line, app).or(place);
            } else if let Some((place, kind)) = place.take().zip(type_in(line)) {
                last = Some(Self {
                    kind: kind.into(),
                    place,
                    missing_module: module_in(line).map(String::from),
                });
            }
        }
        last
    }
}

/// NVFlare logs each line of an external trainer, and torch starts each line of a traceback like `[rank0]: `.
fn without_prefixes(line: &str) -> &str {
    let line = line
        .split_once(" - ExternalProcessBackend - INFO - ")
        .map_or(line, |(_, rest)| rest);
    let rest = line
        .strip_prefix("[rank")
        .and_then(|rest| rest.split_once("]: "));
    rest.map_or(line, |(_, rest)| rest)
}

/// Another thread may log between any two lines of a traceback, none of which starts with a digit.
fn starts_with_time(line: &str) -> bool {
    line.starts_with(|char: char| char.is_ascii_digit())
}

fn place_in(line: &str, app: &Path) -> Option<String> {
    let (path, rest) = line
        .trim_start()
        .strip_prefix("File \"")?
        .split_once("\", line ")?;
    let app = app.canonicalize().ok()?;
    let path = app.join(path).canonicalize().ok()?;
    let file = path.strip_prefix(&app).ok()?;
    // Only a script's name is the app's own. The job may have written data there too.
    let is_script = file.extension()? == "py";
    let line: u32 = rest.split(',').next()?.parse().ok()?;
    is_script.then(|| format!("{}, line {line}", file.display()))
}

fn type_in(line: &str) -> Option<&str> {
    let kind = line.split(':').next()?;
    let is_name = kind
        .chars()
        .all(|char| char.is_alphanumeric() || "_.<>".contains(char));
    if !is_name || !(1..=MAX_TYPE).contains(&kind.len()) {
        return None;
    }
    let is_plain = TYPE_ENDINGS.iter().any(|ending| kind.ends_with(ending));
    Some(if is_plain { kind } else { "an exception" })
}

/// Only from Python's own words, and only what can be a module's name.
fn module_in(line: &str) -> Option<&str> {
    let rest = line.strip_prefix("ModuleNotFoundError: No module named '")?;
    let (name, _) = rest.split_once('\'')?;
    let is_part = |part: &str| {
        part.starts_with(|char: char| !char.is_ascii_digit())
            && part
                .chars()
                .all(|char| char.is_ascii_alphanumeric() || char == '_')
    };
    (name.len() <= MAX_TYPE && name.split('.').all(is_part)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_type_and_the_last_place_in_the_app_are_found() {
        let app = tempfile::tempdir().unwrap();
        std::fs::write(app.path().join("train.py"), "").unwrap();
        let found = |printed: &str| {
            let printed = printed.replace("APP", app.path().to_str().unwrap());
            Exception::last_in(&printed, app.path()).map(|exception| exception.to_string())
        };
        let in_library = "Traceback (most recent call last):\n  File \"APP/train.py\", line 3, in <module>\n    main()\n  File \"APP/train.py\", line 9, in main\n    load()\n  File \"/lib/io.py\", line 70, in load\npandas.ParserError: patient 17\nsecond: line\n";
        let launcher = "Traceback (most recent call last):\n  File \"/bin/torchrun\", line 8, in <module>\nChildFailedError:\n";
        let ranked: String = in_library
            .lines()
            .map(|line| format!("[rank1]: {line}\n"))
            .collect();
        for printed in [in_library.into(), ranked + launcher] {
            assert_eq!(
                found(&printed).unwrap(),
                "pandas.ParserError at train.py, line 9"
            );
        }
        let syntax =
            "  File \"train.py\", line 2\n    x = (\n        ^\nSyntaxError: '(' was never closed";
        assert_eq!(found(syntax).unwrap(), "SyntaxError at train.py, line 2");
        assert_eq!(found(launcher), None);
        for (message, ending) in [
            (
                "No module named 'a.b'; 'a' is not a package",
                ", for the module a.b",
            ),
            ("No module named 'John Smith'", ""),
            ("patient 'a' has no module", ""),
        ] {
            let printed = format!("  File \"train.py\", line 1\nModuleNotFoundError: {message}");
            let told = format!("ModuleNotFoundError at train.py, line 1{ending}");
            assert_eq!(found(&printed).unwrap(), told);
        }
        let private = "  File \"train.py\", line 4\nSmith_John: no label";
        assert_eq!(found(private).unwrap(), "an exception at train.py, line 4");
    }

    #[test]
    fn log_lines_amid_a_traceback_do_not_hide_it() {
        let app = tempfile::tempdir().unwrap();
        std::fs::write(app.path().join("train.py"), "").unwrap();
        let printed = "\
2026-01-01 09:00:00,001 - ExternalProcessBackend - INFO -   File \"train.py\", line 7, in <module>
2026-01-01 09:00:00,002 - ClientAPIExecutor - INFO - waiting for a result
2026-01-01 09:00:00,003 - ExternalProcessBackend - INFO -     raise KeyError(name)
09:00:00 the trainer's own log
2026-01-01 09:00:00,004 - ExternalProcessBackend - INFO - KeyError: 'name'";
        let found = Exception::last_in(printed, app.path()).unwrap();
        assert_eq!(found.to_string(), "KeyError at train.py, line 7");
    }
}
