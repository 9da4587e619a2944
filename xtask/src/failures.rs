//! Repeats why tests failed at the end of a run, since a CI service may show only the end of a long log.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Of each panic: its place, and the start of its message.
const LINES_REPEATED: usize = 4;

/// Runs `cargo test`, and passes on what it prints as it comes.
pub(crate) fn run_tests(command: &mut Command) -> Result<()> {
    let mut tests = command
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start the tests")?;
    let printed = tests.stdout.take().context("the tests have no output")?;
    let mut lines = Vec::new();
    for line in BufReader::new(printed).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        lines.push(line);
    }
    let status = tests.wait()?;
    ensure!(
        status.success(),
        "the tests failed ({status}):\n{}",
        panics_in(&lines).join("\n")
    );
    Ok(())
}

fn panics_in(lines: &[String]) -> Vec<&str> {
    let starts = (0..lines.len()).filter(|index| lines[*index].contains(" panicked at "));
    let first_lines = |start: usize| {
        lines[start..]
            .iter()
            .map(String::as_str)
            .take_while(|line| !line.is_empty() && *line != "stack backtrace:")
            .take(LINES_REPEATED)
    };
    starts.flat_map(first_lines).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_run_ends_with_the_place_and_the_message_of_each_panic() {
        let log = "test a ... ok\nthread 'b' panicked at b.rs:1:\nno model\nstack backtrace:\n 0: main\n\
            thread 'c' panicked at c.rs:2:\nno site\n\nfailures:";
        let printing = |then: &str| {
            let script = format!(r#"echo "$0"; {then}"#);
            run_tests(Command::new("sh").args(["-c", &script, log]))
        };
        printing("exit 0").unwrap();
        assert_eq!(
            printing("exit 101").unwrap_err().to_string(),
            "the tests failed (exit status: 101):\n\
            thread 'b' panicked at b.rs:1:\nno model\nthread 'c' panicked at c.rs:2:\nno site"
        );
    }
}
