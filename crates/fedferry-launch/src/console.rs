//! What a job's processes have for their standard input and output. Their errors always go into their log.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use tokio::process::Command;

/// For how long someone may step through a program.
const DEBUGGING: Duration = Duration::from_hours(365 * 24);

#[derive(Clone, Default)]
pub enum Console {
    /// No input, and their output goes into their log.
    #[default]
    None,
    /// No input, and their output goes here.
    Output(Arc<OwnedFd>),
    /// The user's own, for a debugger. Their errors show there too.
    Terminal {
        input: Arc<OwnedFd>,
        output: Arc<OwnedFd>,
    },
}

impl Console {
    pub fn terminal(input: OwnedFd, output: OwnedFd) -> Self {
        Self::Terminal {
            input: input.into(),
            output: output.into(),
        }
    }

    /// How much longer than usual they may be silent, or take to end.
    pub fn slack(&self) -> Duration {
        match self {
            Self::Terminal { .. } => DEBUGGING,
            _ => Duration::ZERO,
        }
    }

    /// Has `command` lead a group of its own, with this console. Returns where its errors are to show as well.
    pub(super) fn attach(&self, command: &mut Command) -> io::Result<Option<File>> {
        match self {
            Self::None => _ = command.process_group(0),
            Self::Output(output) => _ = command.process_group(0).stdout(output.try_clone()?),
            Self::Terminal { input, output } => {
                command
                    .stdin(input.try_clone()?)
                    .stdout(output.try_clone()?);
                lead_a_session(command);
                return Ok(Some(output.try_clone()?.into()));
            }
        }
        Ok(None)
    }
}

/// A group in the background of the terminal's own session would be stopped when it reads.
#[allow(unsafe_code, reason = "the standard library has no stable call for it")]
fn lead_a_session(command: &mut Command) {
    // SAFETY: between fork and exec this makes one system call, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?));
    }
}

/// Takes the site's terminal from `command`, which could type into that. A new session would do so too, but the site takes
/// a child with a session of its own for an orphan.
#[allow(unsafe_code, reason = "no safe crate wraps it")]
pub(super) fn leave_terminal(command: &mut Command) {
    let leave = || {
        let flags = OFlags::RDONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let Ok(terminal) = rustix::fs::open(c"/dev/tty", flags, Mode::empty()) else {
            return Ok(()); // it has none
        };
        // SAFETY: the descriptor is open, and this request takes no argument.
        match unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY as _) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: between fork and exec this makes three system calls, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(leave);
    }
}
