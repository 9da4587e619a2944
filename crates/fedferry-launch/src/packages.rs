//! Asking the Python of a site's trainers for its version, and for those of some packages. Nothing of a job is run.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use fedferry_job::software::{MAX_PACKAGES, PYTHON, Package, Versions};
use tokio::process::Command;
use tokio::time::timeout;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
/// Its first argument is its own name in the answer. It imports no package, and needs only the standard library.
const QUESTION: &str = "
import importlib.metadata, json, platform, sys
found = {}
for name in sys.argv[2:]:
    try:
        found[name] = str(importlib.metadata.version(name))[:64]
    except importlib.metadata.PackageNotFoundError:
        pass
found[sys.argv[1]] = platform.python_version()
print(json.dumps(found))";

/// `python` is from a [`Launcher`](crate::Launcher). An error is fit for the server.
pub async fn installed_versions(mut python: Command, packages: &[Package]) -> Result<Versions> {
    ensure!(
        packages.len() <= MAX_PACKAGES,
        "requires is past the limit of {MAX_PACKAGES} packages"
    );
    python
        .args(["-c", QUESTION, PYTHON])
        .args(packages.iter().map(Package::name))
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let ask = async {
        let output = timeout(ANSWER_WITHIN, python.output()).await??;
        let printed = String::from_utf8_lossy(&output.stdout);
        serde_json::from_str(printed.lines().last().unwrap_or_default()).with_context(|| {
            format!(
                "it says {:?}",
                String::from_utf8_lossy(&output.stderr).trim()
            )
        })
    };
    ask.await.map_err(|error| {
        tracing::warn!("cannot ask Python for its packages: {error:#}");
        anyhow!("the site cannot check requires, since its trainers have no Python that answers; its log says why, and an image needs python3 on its PATH, or else its operator can name one with --python")
    })
}
