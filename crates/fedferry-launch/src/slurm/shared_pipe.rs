//! A pipe between machines that share only a file system. A message that names files waits until those are whole.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fedferry_job::support::files;
use fedferry_pipe::{Error, FolderPipe, Message, Outcome, Pipe, Task};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const LOOK_EVERY: Duration = Duration::from_millis(50);
/// Lists the files of the next message.
const FILES: &str = "_FILES_";
/// Closes the pipe in its turn. The folder's own mark for that could show up before the last messages.
const LAST: &str = "_LAST_";

/// A file that has been written on the other machine.
#[derive(Serialize, Deserialize)]
pub(super) struct Announced {
    pub(super) path: PathBuf,
    pub(super) len: u64,
}

impl Announced {
    /// The file's content may be in this machine's memory alone until it is synced.
    fn synced(path: PathBuf) -> io::Result<Self> {
        let file = File::open(&path)?;
        file.sync_all()?;
        Ok(Self {
            len: file.metadata()?.len(),
            path,
        })
    }

    pub(super) fn wait(&self, patience: Duration) -> Result<(), Error> {
        let began = Instant::now();
        let about = || File::open(&self.path)?.metadata();
        while !about().is_ok_and(|about| about.len() == self.len) {
            if began.elapsed() >= patience {
                return Err(Error::Gone(format!(
                    "{} has not shown up whole on the shared file system",
                    self.path.display()
                )));
            }
            sleep(LOOK_EVERY);
            look_again(self.path.parent().unwrap_or(&self.path));
        }
        Ok(())
    }
}

/// Opening a folder has NFS ask its server what is in it now.
pub(super) fn look_again(folder: &Path) {
    _ = File::open(folder); // it may have yet to show up itself
}

/// At any depth. Links are not followed.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let of_entry = |entry: std::fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_in(&entry.path()),
        _ => vec![entry.path()],
    };
    files::entries(folder).flat_map(of_entry).collect()
}

pub(super) struct SharedPipe {
    pipe: FolderPipe,
    /// The latest that has come through, which says where its result is to be.
    task: Mutex<Option<Task>>,
}

impl SharedPipe {
    fn over(pipe: FolderPipe) -> Self {
        Self {
            pipe: pipe.poll_every(LOOK_EVERY),
            task: Mutex::default(),
        }
    }

    pub(super) fn create(folder: &Path) -> Result<Self, Error> {
        FolderPipe::create(folder).map(Self::over)
    }

    pub(super) fn connect(folder: &Path) -> Option<Self> {
        FolderPipe::connect(folder).ok().map(Self::over)
    }

    /// The other end closes the pipe once it has read all before this.
    pub(super) fn send_last(&self) -> Result<(), Error> {
        self.pipe.send(Message::new(LAST, ()))
    }

    fn files_of(&self, message: &Message) -> Result<Vec<PathBuf>, Error> {
        Ok(match message.topic.as_str() {
            Task::TOPIC => {
                let task = Task::try_from(&message.data)?;
                let state = task.previous_state_dir.iter().flat_map(|it| files_in(it));
                let models = task.frozen.into_iter().chain(task.models.into_values());
                [task.trainable]
                    .into_iter()
                    .chain(models)
                    .chain(state)
                    .collect()
            }
            Outcome::TOPIC => {
                let Some(task) = self.task.lock().take() else {
                    return Ok(Vec::new());
                };
                let outcome = Outcome::answering(&task, &message.data).unwrap_or_default();
                let mut files = files_in(&task.state_dir);
                files.extend(outcome.models.iter().map(|name| task.result_of(name)));
                files.push(task.result);
                files
            }
            _ => Vec::new(),
        })
    }
}

impl Pipe for SharedPipe {
    fn send(&self, message: Message) -> Result<(), Error> {
        // An answer with only scores has no file.
        let named = self
            .files_of(&message)?
            .into_iter()
            .filter(|path| path.is_file());
        let files = named.map(Announced::synced).collect::<io::Result<Vec<_>>>();
        let files = files.map_err(|error| {
            Error::Gone(format!(
                "a model cannot be stored on the shared file system: {error}"
            ))
        })?;
        if !files.is_empty() {
            let list = serde_json::to_string(&files)
                .map_err(|error| Error::Malformed(error.to_string()))?;
            self.pipe.send(Message::new(FILES, list))?;
        }
        self.pipe.send(message)
    }

    fn receive(&self, silence: Duration) -> Result<Message, Error> {
        loop {
            let message = self.pipe.receive(silence)?;
            match message.topic.as_str() {
                LAST => return Err(Error::Gone("it closed the pipe".into())),
                FILES => {
                    let files: Vec<Announced> =
                        serde_json::from_str(message.data.as_str().unwrap_or_default())
                            .map_err(|error| Error::Malformed(error.to_string()))?;
                    files.iter().try_for_each(|file| file.wait(silence))?;
                }
                Task::TOPIC => {
                    *self.task.lock() = Some(Task::try_from(&message.data)?);
                    return Ok(message);
                }
                _ => return Ok(message),
            }
        }
    }

    fn close(&self) {
        self.pipe.close();
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_task_is_handed_on_only_once_its_model_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let relay = SharedPipe::create(folder.path()).unwrap();
        let site = SharedPipe::connect(folder.path()).unwrap();
        let mut task = Task::default();
        task.trainable = folder.path().join("model");
        for (shown, is_handed_on) in [("whole", true), ("who", false)] {
            fs::write(&task.trainable, "whole").unwrap();
            site.send((&task).into()).unwrap();
            fs::write(&task.trainable, shown).unwrap();
            match relay.receive(Duration::ZERO) {
                Ok(message) => assert!(is_handed_on && message.topic == Task::TOPIC),
                Err(error) => {
                    assert!(!is_handed_on && error.to_string().contains("not shown up whole"))
                }
            }
        }
    }
}
