//! What only Linux has. Elsewhere a site sees no processes beyond a job's group, and no memory figures.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::process::Pid;

use super::files;

/// Where the kernel shows its processes.
pub const PROCESSES: &str = "/proc";

/// Makes this process the parent of its jobs' orphans. In a container nobody else may reap them, and a group with a
/// zombie in it never counts as gone.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::set_child_subreaper(Some(rustix::process::getpid())) {
        tracing::debug!("cannot adopt the orphans of jobs: {error}");
    }
}

/// Gives the process one heap for each core, unless the user has chosen a number. glibc would give each new thread its
/// own, up to eight for each core, and each keeps megabytes that were freed. Call it before any thread is started.
pub fn limit_heaps() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none()
        && let Ok(cores) = std::thread::available_parallelism()
        && let Ok(heaps) = libc::c_int::try_from(cores.get())
    {
        #[allow(unsafe_code, reason = "no safe crate wraps it")]
        // SAFETY: it takes no pointer, and changes only a number that glibc reads when a thread first allocates.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, heaps);
        }
    }
}

/// Returns the heap's free pages to the system. glibc keeps the holes between long-lived allocations, and over hundreds
/// of rounds those add up.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "no safe crate wraps it")]
    // SAFETY: it takes no pointer, locks each arena itself, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Whether it is certain that no process, this one included, has the file open or mapped. The kernel grants a write lease
/// only then.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "no safe crate wraps leases")]
pub(crate) fn is_unused(path: &Path) -> bool {
    use rustix::fs::{Mode, OFlags};
    use std::os::fd::AsRawFd;

    /// ext4, XFS, Btrfs and tmpfs. On others, a reader may be on another machine or in another layer.
    const LOCAL: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994];
    const F_SETSIG: libc::c_int = 10;

    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let Ok(file) = rustix::fs::open(path, flags, Mode::empty()) else {
        return false;
    };
    // SAFETY: the descriptor is open, and each of these commands takes a number and no pointer.
    let set =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) } == 0;
    rustix::fs::fstatfs(&file).is_ok_and(|system| LOCAL.contains(&(system.f_type as u32)))
        // Whoever opens the file meanwhile has us signalled. The usual signal would end the process, and this one is ignored.
        && set(F_SETSIG, libc::SIGURG)
        && set(libc::F_SETLEASE, libc::F_WRLCK)
        && set(libc::F_SETLEASE, libc::F_UNLCK)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_unused(_: &Path) -> bool {
    false
}

/// The machine's memory, in bytes.
pub struct Memory {
    pub total: u64,
    pub available: u64,
    pub free: u64,
}

pub fn memory() -> Result<Memory> {
    let text = files::read_text("/proc/meminfo".as_ref())?;
    let bytes = |name: &str| {
        let line = text.lines().find_map(|line| line.strip_prefix(name));
        let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
        anyhow::Ok(1024 * kib.with_context(|| format!("/proc/meminfo lacks {name}"))?)
    };
    Ok(Memory {
        total: bytes("MemTotal:")?,
        available: bytes("MemAvailable:")?,
        free: bytes("MemFree:")?,
    })
}

/// In a container, a process's parent, group and session may lie outside, and then have no id.
pub struct Process {
    pub pid: Pid,
    pub parent: Option<Pid>,
    pub group: Option<Pid>,
    pub session: Option<Pid>,
    pub started: u64,
    pub is_zombie: bool,
    resident_pages: u64,
}

impl Process {
    pub fn with_id(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The program's name comes first, in brackets, and may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let [state, parent, group, session, ..] = fields[..] else {
            return None;
        };
        Some(Self {
            pid,
            parent: parse_id(parent),
            group: parse_id(group),
            session: parse_id(session),
            started: fields.get(19)?.parse().ok()?,
            resident_pages: fields.get(21)?.parse().ok()?,
            // A process whose first thread has ended shows as a zombie while its others still run.
            is_zombie: state == "Z" && fields.get(17) == Some(&"1"),
        })
    }

    pub fn has_variable(&self, name: &str, value: &str) -> bool {
        let environment = fs::read(format!("/proc/{}/environ", self.pid));
        let wanted = format!("{name}={value}");
        environment
            .unwrap_or_default()
            .split(|byte| *byte == 0)
            .any(|entry| entry == wanted.as_bytes())
    }
}

fn parse_id(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|id| *id > 0)?)
}

pub fn processes() -> impl Iterator<Item = Process> {
    files::entries(PROCESSES.as_ref())
        .filter_map(|entry| parse_id(entry.file_name().to_str()?))
        .filter_map(Process::with_id)
}

/// The bytes that a process and all its descendants have in memory.
pub fn resident_bytes_from(first: Pid) -> u64 {
    let mut others: Vec<_> = processes().collect();
    let mut found: Vec<_> = others.extract_if(.., |it| it.pid == first).collect();
    let mut pages = 0;
    while let Some(process) = found.pop() {
        pages += process.resident_pages;
        found.extend(others.extract_if(.., |it| it.parent == Some(process.pid)));
    }
    pages * rustix::param::page_size() as u64
}

/// A process's arguments, or nothing if there is no such process.
pub fn command_line(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default())
        .into_owned()
}

/// Lets the calling thread have a processor only when nothing else wants it. Elsewhere this would slow the whole process.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::setpriority_process(None, 19) {
        tracing::debug!("cannot lower a thread's priority: {error}");
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_open_is_not_unused() {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = folder.path().join("model");
        assert!(!is_unused(&path));
        fs::write(&path, "data").unwrap();
        let reader = fs::File::open(&path).unwrap();
        assert!(!is_unused(&path));
        drop(reader);
        // A process that another test is starting holds a copy of the descriptor for a moment.
        assert!((0..1_000_000).any(|_| is_unused(&path)));
    }
}
