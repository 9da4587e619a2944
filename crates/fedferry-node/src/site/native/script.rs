//! Starting the script of an app that was written for NVFlare's Client API, as NVFlare would.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, iter};

use anyhow::{Context, Result};

use super::program::Program;
use crate::app::{CUSTOM, ClientApi};
use crate::support::files;

const HOOK: &str = include_str!("sitecustomize.py");
/// Holds what `get_config()` says of the task exchange, as JSON.
const EXCHANGE_VARIABLE: &str = "FEDFERRY_EXCHANGE";
/// Holds an in-process script's arguments and its folders of modules, as JSON.
/// On a command line, other users could read their secrets.
const SCRIPT_VARIABLE: &str = "FEDFERRY_SCRIPT";
/// How `fedferry._nvflare` exits after an exception that NVFlare would answer with `TASK_ABORTED`.
pub(super) const RAISED: i32 = 70;

/// Writes the hook that serves `nvflare.client` into `scratch`, and returns the `PYTHONPATH` that has it, with `last`.
pub(super) fn hooked_path(scratch: &Path, last: &[PathBuf]) -> Result<OsString> {
    let folder = scratch.join("hook");
    files::create_folder(&folder)?;
    files::write(&folder.join("sitecustomize.py"), HOOK)?;
    let present = env::var_os("PYTHONPATH").filter(|list| !list.is_empty());
    let folders = iter::once(folder).chain(present.iter().flat_map(env::split_paths));
    env::join_paths(folders.chain(last.iter().cloned())).context("cannot set PYTHONPATH")
}

/// Turns `program`, which has the app's command, into what runs that as NVFlare does.
pub(super) fn adapt(
    program: &mut Program,
    api: &ClientApi,
    app: &Path,
    kit: &Path,
    python: &Path,
) -> Result<()> {
    let command = program
        .command
        .iter()
        .map(|word| with_secrets(word))
        .collect::<Result<Vec<_>>>()?;
    let custom = [app.join(CUSTOM), kit.join("local").join(CUSTOM)];
    // In process they come after even the standard library, so the script's runner adds them.
    let on_path = if api.is_in_process { &[] } else { &custom[..1] };
    program
        .environment
        .push(("PYTHONPATH", hooked_path(&program.scratch, on_path)?));
    program.environment.push((
        EXCHANGE_VARIABLE,
        serde_json::to_string(&api.exchange)?.into(),
    ));
    program.app = app.into();
    if api.is_in_process {
        let script = serde_json::to_string(&(command, custom))?;
        program.environment.push((SCRIPT_VARIABLE, script.into()));
        program.command = vec![
            python.display().to_string(),
            "-m".into(),
            "fedferry._nvflare".into(),
        ];
        program.folder = kit.into();
    } else {
        program.command = command;
        program.folder = app.into();
    }
    Ok(())
}

/// Fills in each `${secret:VARIABLE}` and `${secret:file:PATH}`.
fn with_secrets(word: &str) -> Result<String> {
    let mut filled = String::new();
    let mut rest = word;
    while let Some((before, after)) = rest.split_once("${secret:")
        && let Some((name, after)) = after.split_once('}')
    {
        let secret = match name.strip_prefix("file:") {
            Some(path) => files::read_text(path.as_ref())
                .map(|text| text.trim_end_matches(['\r', '\n']).into()),
            None => env::var(name)
                .ok()
                .context("the site's environment does not have it"),
        };
        filled += before;
        filled += &secret.with_context(|| format!("cannot fill in the secret {name}"))?;
        rest = after;
    }
    Ok(filled + rest)
}
