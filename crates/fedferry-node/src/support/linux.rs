//! What only Linux has. Elsewhere a site sees no processes beyond a job's group, and no memory figures.

use std::fs;

use anyhow::{Context, Result};
use rustix::process::Pid;

/// Where the kernel shows its processes.
pub(crate) const PROCESSES: &str = "/proc";

/// Makes this process the parent of its jobs' orphans. In a container nobody else may reap them, and a group with a
/// zombie in it never counts as gone.
pub(crate) fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::set_child_subreaper(Some(rustix::process::getpid())) {
        tracing::debug!("cannot adopt the orphans of jobs: {error}");
    }
}

/// Returns the heap's free pages to the system. glibc keeps the holes between long-lived allocations, and over hundreds
/// of rounds those add up.
pub(crate) fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "no safe crate wraps it")]
    // SAFETY: it takes no pointer, locks each arena itself, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The machine's memory, in bytes.
pub(crate) struct Memory {
    pub(crate) total: u64,
    pub(crate) available: u64,
    pub(crate) free: u64,
}

pub(crate) fn memory() -> Result<Memory> {
    let text = super::files::read_text("/proc/meminfo".as_ref())?;
    let bytes = |name: &str| {
        let kib = text.lines().find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        });
        kib.map(|kib| kib * 1024)
            .with_context(|| format!("/proc/meminfo lacks {name}"))
    };
    Ok(Memory {
        total: bytes("MemTotal:")?,
        available: bytes("MemAvailable:")?,
        free: bytes("MemFree:")?,
    })
}

pub(crate) struct Process {
    pub(crate) pid: Pid,
    pub(crate) parent: Option<Pid>,
    pub(crate) group: Pid,
    pub(crate) session: Option<Pid>,
    pub(crate) started: u64,
    pub(crate) is_zombie: bool,
}

impl Process {
    pub(crate) fn has_variable(&self, name: &str, value: &str) -> bool {
        let environment = fs::read(format!("/proc/{}/environ", self.pid));
        let wanted = format!("{name}={value}");
        environment
            .unwrap_or_default()
            .split(|byte| *byte == 0)
            .any(|entry| entry == wanted.as_bytes())
    }
}

pub(crate) fn processes() -> impl Iterator<Item = Process> {
    let id = |text: &str| Pid::from_raw(text.parse().ok().filter(|id| *id > 0)?);
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(move |entry| {
            let pid = id(entry.file_name().to_str()?)?;
            let stat = fs::read(entry.path().join("stat")).ok()?;
            // The program's name comes first, in brackets, and may hold anything.
            let stat = String::from_utf8_lossy(&stat);
            let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
            let ([state, parent, group, session, ..], started) =
                (&fields[..], fields.get(19)?.parse().ok()?)
            else {
                return None;
            };
            // A process whose first thread has ended shows as a zombie while its others still run.
            let is_zombie = *state == "Z" && fields.get(17) == Some(&"1");
            Some(Process {
                pid,
                parent: id(parent),
                group: id(group)?,
                session: id(session),
                started,
                is_zombie,
            })
        })
}

/// A process's arguments, or nothing if there is no such process.
pub(crate) fn command_line(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default())
        .into_owned()
}

/// Lets the calling thread have a processor only when nothing else wants it. Elsewhere this would slow the whole process.
pub(crate) fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::setpriority_process(None, 19) {
        tracing::debug!("cannot lower a thread's priority: {error}");
    }
}
