//! Other machines than this one: the root folder of another Linux, made from conda-forge, and another processor.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use xtask::run;

/// Where its programs are, as seen from within.
pub(crate) const BIN: &str = "/opt/env/bin";

pub(crate) fn install_from_conda_forge(folder: &Path, packages: &[&str]) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--quiet", "--yes", "--channel", "conda-forge"]);
    run(micromamba.arg("--prefix").arg(folder).args(packages))
        .context("this task needs micromamba on the PATH")
}

pub(crate) fn with_glibc(version: &str, wheel: &Path) -> Result<TempDir> {
    let root = tempfile::tempdir()?;
    let path = |name: &str| root.path().join(name.trim_start_matches('/'));
    let glibc = format!("sysroot_linux-64={version}");
    let packages = [
        "python=3.11",
        "numpy",
        "pip",
        "bash",
        "coreutils",
        "grep",
        &glibc,
    ];
    install_from_conda_forge(&path("opt/env"), &packages)?;
    for folder in ["bin", "usr/bin", "dev", "proc", "tmp"] {
        fs::create_dir_all(path(folder))?;
    }
    symlink(
        "opt/env/x86_64-conda-linux-gnu/sysroot/lib64",
        path("lib64"),
    )?;
    symlink("../opt/env/bin/bash", path("bin/sh"))?;
    symlink("../../opt/env/bin/env", path("usr/bin/env"))?;
    let mut pip = Command::new(path(BIN).join("python3"));
    pip.args([
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--root-user-action=ignore",
    ]);
    run(pip.arg(wheel))?;
    Ok(root)
}

/// Runs a `program` of that Linux. Of this machine it has only the folder for temporary files.
pub(crate) fn command_in(root: &Path, program: &str) -> Command {
    let temporary = std::env::temp_dir();
    let mut bwrap = Command::new("bwrap");
    bwrap.args(["--unshare-all", "--bind"]).arg(root).arg("/");
    bwrap.args(["--proc", "/proc", "--dev", "/dev", "--bind"]);
    bwrap.args([&temporary, &temporary]);
    bwrap.args(["--setenv", "PATH", BIN, program]);
    bwrap
}

/// Runs a `program` for aarch64 under qemu-user, and so all such programs that it starts. It needs Linux 6.7, since which
/// a user namespace can have its own table of interpreters.
pub(crate) fn emulating_aarch64(program: &Path) -> Command {
    // The two bytes at 18 in an ELF file name its processor.
    const SCRIPT: &str = r#"table=/proc/sys/fs/binfmt_misc
        mount -t binfmt_misc none $table &&
        printf '%s' ':aarch64:M:18:\xb7\x00::/usr/bin/qemu-aarch64:' > $table/register &&
        exec "$@""#;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", SCRIPT, "sh"]);
    unshare.arg(program);
    unshare
}
