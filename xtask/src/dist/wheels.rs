//! The wheels and programs that run on any Linux since RHEL 8, and the source distribution.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use xtask::{output, root, run, target, without_package_variables};

use crate::wheel;

pub(super) const GLIBC: &str = "2.28";
const NAME: &str = concat!("fedferry-", env!("CARGO_PKG_VERSION"));

/// The programs of an environment that has `requirements.txt`.
pub(super) struct Tools(PathBuf);

pub(super) struct Built {
    pub(super) wheel: PathBuf,
    pub(super) program: PathBuf,
}

impl Tools {
    pub(super) fn install() -> Result<Self> {
        let folder = target().join("dist-tools");
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
        let tools = Self(folder.join("bin"));
        let requirements = root().join("xtask/src/dist/requirements.txt");
        run(tools
            .command("pip")?
            .args(["install", "--quiet", "--requirement"])
            .arg(requirements))?;
        Ok(tools)
    }

    fn command(&self, tool: &str) -> Result<Command> {
        let path = env::var_os("PATH").unwrap_or_default();
        let path = [self.0.clone()].into_iter().chain(env::split_paths(&path));
        let mut command = Command::new(self.0.join(tool));
        without_package_variables(&mut command).env("PATH", env::join_paths(path)?);
        Ok(command)
    }

    /// Puts both into `dist`.
    pub(super) fn build(&self, processor: &str, dist: &Path) -> Result<Built> {
        eprintln!("building the wheel for {processor}");
        let triple = format!("{processor}-unknown-linux-gnu");
        run(Command::new("rustup").args(["target", "add", &triple]))?;
        run(self
            .command("pip")?
            .args(["wheel", "--quiet", "--no-deps", "--no-build-isolation"])
            .args([
                "--config-settings",
                &format!("target={triple}"),
                "--wheel-dir",
            ])
            .args([dist, &wheel::package()]))?;
        let platform = format!("manylinux_{}_{processor}", GLIBC.replace('.', "_"));
        let built = Built {
            wheel: dist.join(format!("{NAME}-cp311-abi3-{platform}.whl")),
            program: dist.join(format!("fedferry-{processor}")),
        };
        // It looks at the symbols of the module and of the program.
        let verdict = output(self.command("auditwheel")?.arg("show").arg(&built.wheel))?;
        let words = Vec::from_iter(verdict.split_whitespace()).join(" ");
        ensure!(
            words.contains(&format!(
                r#"consistent with the following platform tag: "{platform}""#
            )),
            "auditwheel does not take the wheel for {platform}:\n{verdict}"
        );
        let unpacked = unpack(&built.wheel)?;
        let program = unpacked
            .path()
            .join(format!("{NAME}.data/scripts/fedferry"));
        run(Command::new("install").args([&program, &built.program]))?;
        Ok(built)
    }
}

fn unpack(wheel: &Path) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    run(Command::new("python3")
        .args(["-m", "zipfile", "--extract"])
        .args([wheel, folder.path()]))?;
    Ok(folder)
}

/// The whole workspace, since the wheel holds the program. It describes itself as the `wheel` does.
pub(super) fn source_distribution(wheel: &Path, dist: &Path) -> Result<PathBuf> {
    let added = unpack(wheel)?;
    let (about, project) = (
        added.path().join("PKG-INFO"),
        added.path().join("pyproject.toml"),
    );
    fs::copy(
        added.path().join(format!("{NAME}.dist-info/METADATA")),
        &about,
    )?;
    let of_package = fs::read_to_string(wheel::package().join("pyproject.toml"))?;
    let (build_system, _) = of_package
        .split_once("\n\n")
        .context("it has only one table")?;
    fs::write(
        &project,
        build_system.replace(r#"["build"]"#, r#"["crates/fedferry-python/build"]"#),
    )?;

    let archive = dist.join(format!("{NAME}.tar.gz"));
    let mut git = Command::new("git");
    git.args(["archive", &format!("--prefix={NAME}/")])
        .current_dir(root());
    git.arg("--add-file")
        .arg(about)
        .arg("--add-file")
        .arg(project);
    run(git.arg("--output").arg(&archive).arg("HEAD"))?;
    Ok(archive)
}
