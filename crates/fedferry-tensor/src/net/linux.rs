//! What only Linux has, and what stands in for it elsewhere.

use std::fs::File;
use std::io;

/// A file with no name, which is on no disk.
pub(super) fn in_memory() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::fs::memfd_create("fedferry", rustix::fs::MemfdFlags::CLOEXEC)?.into());
    #[cfg(not(target_os = "linux"))]
    tempfile::tempfile()
}
