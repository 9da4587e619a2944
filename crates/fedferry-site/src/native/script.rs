//! Starting the script of an app that was written for NVFlare's Client API, as NVFlare would.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use fedferry_job::app::{CUSTOM, ClientApi};
use fedferry_job::datasets::DatasetPaths;
use fedferry_job::support::files;
use fedferry_launch::{Image, Modules, Program};

use crate::site::Site;

const HOOK: &str = include_str!("sitecustomize.py");
/// Holds what `get_config()` says of the task exchange, as JSON.
const EXCHANGE_VARIABLE: &str = "FEDFERRY_EXCHANGE";
/// Holds an in-process script's arguments and its folders of modules, as JSON.
/// On a command line, other users could read their secrets.
const SCRIPT_VARIABLE: &str = "FEDFERRY_SCRIPT";
/// How `fedferry._nvflare` exits after an exception that NVFlare would answer with `TASK_ABORTED`.
pub(super) const RAISED: i32 = 70;

/// Writes the hook that serves `nvflare.client` into `scratch`, and returns the search path that has it, and `last`.
pub(super) fn hooked_modules(scratch: &Path, last: Option<PathBuf>) -> Result<Modules> {
    let first = scratch.join("hook");
    env::join_paths([&first]).context("cannot set PYTHONPATH")?;
    files::create_folder(&first)?;
    files::write(&first.join("sitecustomize.py"), HOOK)?;
    Ok(Modules { first, last })
}

/// Turns `program`, which has the app's command, into what runs that as NVFlare does.
pub(super) fn adapt(program: &mut Program, api: &ClientApi, site: &Site) -> Result<()> {
    let command = program
        .command
        .iter()
        .map(|word| with_secrets(word, site, &program.datasets))
        .collect::<Result<Vec<_>>>()?;
    let custom = [
        program.app.join(CUSTOM),
        site.kit.folder.join("local").join(CUSTOM),
    ];
    // In process they come after even the standard library, so the script's runner adds them.
    let on_path = (!api.is_in_process).then(|| program.app.join(CUSTOM));
    program.modules = Some(hooked_modules(&program.scratch, on_path)?);
    let exchange = serde_json::to_string(&api.exchange)?;
    program.set_variable(EXCHANGE_VARIABLE, exchange);
    if api.is_in_process {
        let script = serde_json::to_string(&(command, custom))?;
        program.set_variable(SCRIPT_VARIABLE, script);
        let python = match site.images.is_empty() {
            true => site.options.python.display().to_string(),
            false => Image::PYTHON.into(),
        };
        program.command = vec![python, "-m".into(), "fedferry._nvflare".into()];
        program.folder = site.kit.folder.clone();
    } else {
        program.command = command;
        program.folder = program.app.clone();
    }
    Ok(())
}

/// Fills in each `${secret:VARIABLE}` and `${secret:file:PATH}`.
fn with_secrets(word: &str, site: &Site, datasets: &DatasetPaths) -> Result<String> {
    let launcher = &site.local.first_policy.launcher;
    let mut filled = String::new();
    let mut rest = word;
    while let Some((before, after)) = rest.split_once("${secret:")
        && let Some((name, after)) = after.split_once('}')
    {
        let secret = match name.strip_prefix("file:") {
            Some(path) if !launcher.shows(path.as_ref(), &site.kit.folder, datasets) => {
                Err(anyhow!("the site's sandbox has no such file"))
            }
            Some(path) => files::read_text(path.as_ref())
                .map(|text| text.trim_end_matches(['\r', '\n']).into()),
            None => launcher
                .variable(name)
                .and_then(|value| value.into_string().ok())
                .context("the site's environment does not have it, or not for its trainers"),
        };
        filled += before;
        filled += &secret.with_context(|| format!("cannot fill in the secret {name}"))?;
        rest = after;
    }
    Ok(filled + rest)
}
