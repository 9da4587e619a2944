//! The pipe through a folder. Each message is a numbered file, which is renamed into place and removed once read.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::BACKLOG;
use crate::message::{MAX_MESSAGE, check_length};
use crate::{Error, Message, Pipe, lock};

/// Within the user's folder, so that making a pipe removes nothing else.
const OWN_FOLDER: &str = "fedferry-pipe";
const SIDES: [&str; 2] = ["from-creator", "from-connector"];
const CLOSED: &str = "closed";

/// One end of a pipe between programs that share only a folder, such as two containers. It is the one that polls.
#[derive(Debug)]
pub struct FolderPipe {
    folder: PathBuf,
    /// Each a side's name and the number of its next message.
    outgoing: Mutex<(&'static str, usize)>,
    incoming: Mutex<(&'static str, usize)>,
    poll: Duration,
    closed_here: AtomicBool,
}

impl FolderPipe {
    /// Makes a pipe in `folder`, in place of any earlier one. The folder's permissions decide who can use it.
    pub fn create(folder: &Path) -> Result<Self, Error> {
        _ = fs::remove_dir_all(folder.join(OWN_FOLDER)); // if one is left, making it fails
        let made =
            fs::create_dir_all(folder).and_then(|()| fs::create_dir(folder.join(OWN_FOLDER)));
        Self::open(folder, made, SIDES)
    }

    /// Takes the other end of a pipe that has been created. Only one program can.
    pub fn connect(folder: &Path) -> Result<Self, Error> {
        let claimed = File::create_new(folder.join(OWN_FOLDER).join("connected")).map(drop);
        Self::open(folder, claimed, [SIDES[1], SIDES[0]])
    }

    fn open(
        folder: &Path,
        ready: io::Result<()>,
        [ours, theirs]: [&'static str; 2],
    ) -> Result<Self, Error> {
        let own = ready.and_then(|()| std::path::absolute(folder.join(OWN_FOLDER)));
        let folder = own.map_err(|cause| Error::Open {
            path: folder.into(),
            cause,
        })?;
        let (outgoing, incoming) = (Mutex::new((ours, 0)), Mutex::new((theirs, 0)));
        Ok(Self {
            folder,
            outgoing,
            incoming,
            poll: Duration::from_millis(100),
            closed_here: AtomicBool::new(false),
        })
    }

    /// How long to wait after a look that finds nothing. The default is 0.1 s, and the least 1 ms.
    pub fn poll_every(mut self, poll: Duration) -> Self {
        self.poll = poll.max(Duration::from_millis(1));
        self
    }

    fn file(&self, side: &str, number: usize) -> PathBuf {
        self.folder.join(format!("{side}-{number}"))
    }

    fn is_closed(&self) -> bool {
        self.closed_here.load(Ordering::Relaxed)
            || self.folder.join(CLOSED).exists()
            || !self.folder.exists()
    }

    fn failed(&self, error: io::Error) -> Error {
        Error::Gone(format!("{} cannot be used: {error}", self.folder.display()))
    }
}

impl Pipe for FolderPipe {
    fn send(&self, message: Message) -> Result<(), Error> {
        let (bytes, (side, next)) = (message.encode()?, &mut *lock(&self.outgoing));
        while !self.is_closed() {
            if next
                .checked_sub(BACKLOG)
                .is_some_and(|oldest| self.file(side, oldest).exists())
            {
                sleep(self.poll);
                continue;
            }
            let draft = self.folder.join(format!("{side}-draft"));
            let written =
                fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, self.file(side, *next)));
            return written
                .map(|()| *next += 1)
                .map_err(|error| self.failed(error));
        }
        Err(Error::closed())
    }

    fn receive(&self, silence: Duration) -> Result<Message, Error> {
        let (began, (side, next)) = (Instant::now(), &mut *lock(&self.incoming));
        let (path, mut bytes) = (self.file(side, *next), Vec::new());
        loop {
            let was_closed = self.is_closed(); // asked first, so that the last message is not missed
            match File::open(&path)
                .and_then(|file| file.take(MAX_MESSAGE as u64 + 1).read_to_end(&mut bytes))
            {
                Ok(length) => break check_length(length).map(drop)?,
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(self.failed(error)),
                Err(_) if was_closed => return Err(Error::closed()),
                Err(_) if began.elapsed() >= silence => return Err(Error::silent(silence)),
                Err(_) => {
                    sleep(self.poll.min(silence));
                    _ = File::open(&self.folder); // this has NFS forget that the file was missing
                }
            }
        }
        fs::remove_file(path).map_err(|error| self.failed(error))?;
        *next += 1;
        Message::decode(bytes.into())
    }

    fn close(&self) {
        if !self.closed_here.swap(true, Ordering::Relaxed) {
            _ = fs::write(self.folder.join(CLOSED), ""); // otherwise the other end notices the silence
        }
    }
}

impl Drop for FolderPipe {
    fn drop(&mut self) {
        self.close();
    }
}
