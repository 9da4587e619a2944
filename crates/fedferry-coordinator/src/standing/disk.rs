//! The room on the disk of a standing server's jobs.

use std::path::Path;

/// The disk is nearly full with less than this free, or than a twentieth of its size.
const RESERVE: u64 = 1 << 30;

pub(super) struct Disk {
    pub(super) free: u64,
    reserve: u64,
}

impl Disk {
    /// `None` where the file system reports no size.
    pub(super) fn of(folder: &Path) -> Option<Self> {
        let disk = rustix::fs::statvfs(folder)
            .ok()
            .filter(|it| it.f_blocks > 0)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let reserve = RESERVE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 20);
        Some(Self { free, reserve })
    }

    pub(super) fn has_room_for(&self, bytes: u64) -> bool {
        self.free >= self.reserve.saturating_add(bytes)
    }
}
