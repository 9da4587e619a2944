//! The signals that ask the program to stop.

use std::io;

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// All that a terminal, a service manager or a batch system sends, and that would otherwise end a process at once.
const STOPPING: [Stop; 8] = [
    Stop::INTERRUPT,
    Stop::TERMINATE,
    Stop::HANG_UP,
    Stop::new(libc::SIGQUIT, "SIGQUIT"),
    Stop::new(libc::SIGUSR1, "SIGUSR1"),
    Stop::new(libc::SIGUSR2, "SIGUSR2"),
    Stop::new(libc::SIGALRM, "SIGALRM"),
    Stop::new(libc::SIGXCPU, "SIGXCPU, for the limit on processor time"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stop {
    pub(crate) number: i32,
    pub(crate) name: &'static str,
}

impl Stop {
    pub(crate) const INTERRUPT: Self = Self::new(libc::SIGINT, "SIGINT");
    pub(crate) const TERMINATE: Self = Self::new(libc::SIGTERM, "SIGTERM");
    const HANG_UP: Self = Self::new(libc::SIGHUP, "SIGHUP");

    const fn new(number: i32, name: &'static str) -> Self {
        Self { number, name }
    }
}

pub(crate) struct Signals(Vec<(Stop, Signal)>);

impl Signals {
    pub(crate) fn listen() -> io::Result<Self> {
        // Once this is caught, a write past the limit on a file's size is an error that names the file.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        let wanted = STOPPING
            .into_iter()
            .filter(|stop| *stop != Stop::HANG_UP || !is_under_nohup());
        let streams = wanted.map(|stop| Ok((stop, signal(SignalKind::from_raw(stop.number))?)));
        streams.collect::<io::Result<_>>().map(Self)
    }

    /// Cancel-safe.
    pub(crate) async fn next(&mut self) -> Stop {
        let waits = self.0.iter_mut().map(|(stop, stream)| {
            Box::pin(async {
                stream.recv().await;
                *stop
            })
        });
        select_all(waits).await.0
    }

    /// Waits for Ctrl-C alone.
    pub(crate) async fn interrupt(&mut self) {
        while self.next().await != Stop::INTERRUPT {}
    }
}

#[allow(unsafe_code, reason = "no safe crate asks how a signal is handled")]
fn is_under_nohup() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only writes the present one there.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut present) == 0
            && present.sa_sigaction == libc::SIG_IGN
    }
}
