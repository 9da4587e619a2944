//! `sys.shell`: a few commands that read, run with no shell and only on files of the workspace that hold no key.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

use crate::store::workspace::Workspace;

/// Each command, its flags, and those that take a number. None of them follows links or reads further files.
const COMMANDS: [(&str, &str, &str); 6] = [
    ("pwd", "", ""),
    ("ls", "altSRu", ""),
    ("cat", "nbsT", ""),
    ("head", "", "cn"),
    ("tail", "", "cn"),
    ("grep", "nib", ""),
];
/// As in NVFlare, so that a site's data and models stay out of sight too.
const READABLE: [&str; 7] = ["txt", "log", "json", "csv", "sh", "config", "py"];
/// An `http` link of NVFlare's takes no frame of 4 MiB.
const MAX_OUTPUT: u64 = 2 << 20;
const MAX_TIME: Duration = Duration::from_secs(10);
/// How much of a file is searched for a key that goes by another name.
const SEARCHED: u64 = 16 << 20;

/// Runs one line in the kit, if its sender passes `check_right` for the program. It blocks.
pub(super) fn run(
    workspace: &Workspace,
    line: &str,
    check_right: impl FnOnce(&str) -> Result<()>,
) -> Result<String> {
    let (program, arguments) = check(workspace, line, check_right)?;
    let output = async {
        let mut child = Command::new(program)
            .args(arguments)
            .current_dir(workspace.kit())
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (printed, complaints) = tokio::try_join!(
            read_some(child.stdout.take()),
            read_some(child.stderr.take())
        )?;
        anyhow::Ok(printed + &complaints)
    };
    let output = tokio::runtime::Handle::current()
        .block_on(async { tokio::time::timeout(MAX_TIME, output).await });
    output
        .ok()
        .with_context(|| format!("{program} took longer than {MAX_TIME:?}"))?
}

async fn read_some(pipe: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut bytes = Vec::new();
    let mut pipe = pipe.context("no output")?.take(MAX_OUTPUT);
    let len = pipe.read_to_end(&mut bytes).await?;
    let mut text = String::from_utf8_lossy(&bytes).into_owned();
    if len as u64 == MAX_OUTPUT {
        text += "\n[cut at 2 MiB; use head, tail or grep]\n";
    }
    Ok(text)
}

/// The program and its arguments, if the line is allowed.
fn check(
    workspace: &Workspace,
    line: &str,
    check_right: impl FnOnce(&str) -> Result<()>,
) -> Result<(&'static str, Vec<String>)> {
    let mut words = shlex::split(line)
        .context("a quote is not closed")?
        .into_iter();
    let name = words.next().unwrap_or_default();
    let Some((program, flags, counted)) = COMMANDS.into_iter().find(|(known, ..)| *known == name)
    else {
        bail!("{name:?} is not a supported shell command; use pwd, ls, cat, head, tail or grep");
    };
    check_right(program)?;
    let mut arguments = Vec::new();
    let mut operands = Vec::new();
    while let Some(word) = words.next() {
        match word.strip_prefix('-').filter(|letters| !letters.is_empty()) {
            None => operands.push(word),
            Some(letters) if letters.chars().all(|letter| flags.contains(letter)) => {
                arguments.push(word)
            }
            Some(letters) => {
                let joined = letters.strip_prefix(|letter| counted.contains(letter));
                let joined =
                    joined.with_context(|| format!("{program} has no option {word} here"))?;
                let number = if joined.is_empty() {
                    words.next().unwrap_or_default()
                } else {
                    joined.into()
                };
                // NVFlare's admin client sends "-n 1" as one word.
                let number: u64 = number
                    .trim()
                    .parse()
                    .ok()
                    .with_context(|| format!("{} needs a number", &word[..2]))?;
                arguments.extend([word[..2].into(), number.to_string()]);
            }
        }
    }
    if program == "grep" && !operands.is_empty() {
        arguments.extend(["-e".into(), operands.remove(0)]);
    }
    match program {
        "pwd" => ensure!(operands.is_empty(), "pwd takes no file"),
        "ls" => operands
            .iter()
            .try_for_each(|name| inside(workspace, name).map(drop))?,
        _ if operands.is_empty() => bail!("{program} needs a file"),
        _ => operands
            .iter()
            .try_for_each(|name| check_readable(name, &inside(workspace, name)?))?,
    }
    arguments.push("--".into());
    arguments.extend(operands);
    Ok((program, arguments))
}

/// Where `name` leads. What is missing and what is outside read the same, so that nothing is learnt of the outside.
fn inside(workspace: &Workspace, name: &str) -> Result<PathBuf> {
    let is_plain = Path::new(name).is_relative() && !name.split('/').any(|part| part == "..");
    let is_inside =
        |path: &PathBuf| path.starts_with(workspace.kit()) && !path.starts_with(workspace.state());
    let path = workspace
        .kit()
        .join(name)
        .canonicalize()
        .ok()
        .filter(|path| is_plain && is_inside(path));
    path.with_context(|| format!("{name:?} is not in the site's workspace"))
}

fn check_readable(name: &str, path: &Path) -> Result<()> {
    let is_text = path
        .extension()
        .is_some_and(|ending| READABLE.iter().any(|readable| ending == *readable));
    ensure!(
        is_text && path.is_file(),
        "{name:?} is not shown: only files that end in .{} are",
        READABLE.join(", .")
    );
    let mut start = Vec::new();
    File::open(path)?.take(SEARCHED).read_to_end(&mut start)?;
    ensure!(
        !String::from_utf8_lossy(&start).contains("PRIVATE KEY-----"),
        "{name:?} is not shown: it holds a private key"
    );
    Ok(())
}
