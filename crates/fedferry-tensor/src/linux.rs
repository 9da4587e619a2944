//! What only Linux has.

use std::path::Path;

/// Whether only this machine can remove or replace the file. Where another can, as on NFS, that ends with SIGBUS any
/// process here which has it mapped.
#[cfg(target_os = "linux")]
pub(crate) fn is_local(path: &Path) -> bool {
    const LOCAL: [u32; 9] = [
        0xef53,      // ext4
        0x5846_5342, // XFS
        0x9123_683e, // Btrfs
        0x0102_1994, // tmpfs
        0x794c_7630, // overlayfs
        0x2fc1_2fc1, // ZFS
        0xf2f5_2010, // F2FS
        0xca45_1a4e, // bcachefs
        0x7371_7368, // SquashFS
    ];
    rustix::fs::statfs(path).is_ok_and(|system| LOCAL.contains(&(system.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_local(_: &Path) -> bool {
    true
}
