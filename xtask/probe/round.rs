//! The least that a round must do: four bare copies, two trainers, one mean and one synced checkpoint. Every file is
//! written over in place, and nothing could survive a fault.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, bail, ensure};
use fedferry_pipe::{Event, Handler, Liveness, Outcome, Task, Trainer, UnixListener};
use fedferry_tensor::{Average, Model};

use crate::bare::{self, CHUNK, Tls};

/// Runs the rounds with two of `trainer`, and returns the final model's file.
pub(crate) fn run(model: &Path, folder: &Path, rounds: u64, trainer: &[&str]) -> Result<PathBuf> {
    let tls = bare::tls()?;
    let checkpoint = folder.join("checkpoint");
    Model::open(model)?.aligned()?.save(&checkpoint)?;
    let mut sites = [
        Site::start(folder, 1, trainer)?,
        Site::start(folder, 2, trainer)?,
    ];
    for round in 0..rounds {
        let (tls, checkpoint) = (&tls, &checkpoint);
        let results = thread::scope(|scope| {
            let working = sites
                .each_mut()
                .map(|site| scope.spawn(move || site.round(tls, checkpoint, round)));
            working.map(|site| site.join().expect("a site panicked"))
        });
        let mut average = Average::new();
        for (site, result) in sites.iter().zip(results) {
            average.add(&site.number.to_string(), result?, site.number.into());
        }
        let spare = folder.join("spare");
        fs::rename(checkpoint, &spare)?;
        average.recycle(spare);
        average.write(checkpoint, |_| true)?;
    }
    for mut site in sites {
        site.pipe.end()?;
        ensure!(site.trainer.wait()?.success(), "a trainer has failed");
    }
    Ok(checkpoint)
}

struct Site {
    number: u8,
    folder: PathBuf,
    trainer: Child,
    pipe: Handler,
    events: mpsc::Receiver<Event>,
}

impl Site {
    fn start(root: &Path, number: u8, command: &[&str]) -> Result<Self> {
        let name = format!("site-{number}");
        let folder = root.join(&name);
        fs::create_dir(&folder)?;
        let listener = UnixListener::bind(&folder.join("pipe"))?;
        let trainer = Command::new(command[0])
            .args(&command[1..])
            .env(Trainer::PIPE_VARIABLE, folder.join("pipe"))
            .env(Trainer::SITE_VARIABLE, name)
            .env(Trainer::JOB_VARIABLE, "bare")
            .spawn()?;
        let (heard, events) = mpsc::channel();
        let pipe = Handler::start(listener.accept()?, Liveness::default(), move |event| {
            _ = heard.send(event)
        });
        Ok(Self {
            number,
            folder,
            trainer,
            pipe,
            events,
        })
    }

    fn round(&mut self, tls: &Tls, checkpoint: &Path, round: u64) -> Result<Model> {
        let mut task = Task::default();
        task.id = round.to_string();
        task.name = "train".into();
        task.round = round;
        task.trainable = self.folder.join("model");
        task.result = self.folder.join("result");
        copy_file(tls, checkpoint, &task.trainable)?;
        self.pipe.send((&task).into())?;
        loop {
            match self.events.recv()? {
                Event::Message(message) if message.topic == Outcome::TOPIC => break,
                Event::Message(_) => {}
                _ => bail!("a trainer has gone"),
            }
        }
        let received = self.folder.join("received");
        copy_file(tls, &task.result, &received)?;
        fs::remove_file(&task.result)?; // the trainer has another name for it, and writes over it
        Ok(Model::open(&received)?)
    }
}

fn copy_file(tls: &Tls, from: &Path, to: &Path) -> Result<()> {
    let file = File::open(from)?;
    let size = file.metadata()?.len() as usize;
    bare::copy(tls, BufReader::with_capacity(CHUNK, file), size, to).map(drop)
}
