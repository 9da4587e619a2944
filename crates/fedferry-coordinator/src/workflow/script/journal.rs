//! `journal.jsonl`: all that a script has been told, so that it can be told the same again.
//!
//! Its steps must come in the recorded order. What the script learns between two steps, such as a norm or an
//! evaluation, is found by its id, so it may be asked for in any order or no longer at all.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader, Lines, Read, Seek, Take};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fedferry_core::{Limits, Map, msgpack};
use serde::{Deserialize, Serialize};

use super::failure::Refusal;
use super::node::Id;
use super::question::Question;
use crate::workflow::study::checkpoint::{AFRESH, JournalMark, append_records};

/// Of the lines that wait for the next finished step.
const MAX_WAITING: usize = 1_000_000;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Learnt(Id, Learnt),
    Step(Box<StepRecord>),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Learnt {
    /// The bits of an `f64`, here and in `Means`. JSON has no infinity.
    Number(u64),
    Means(BTreeMap<String, u64>),
    /// The fingerprint of a model that it has read whole.
    Arrays(String),
    Refused(Refusal),
    /// A point of a curve has been written.
    Logged,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StepRecord {
    pub(super) asked: Question,
    pub(super) outcome: Result<Answered, Refusal>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Answered {
    pub(super) sites: BTreeMap<String, SiteAnswer>,
    pub(super) failures: BTreeMap<String, String>,
    /// Whether each site has one masked model, in which all its outputs are.
    pub(super) is_masked: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SiteAnswer {
    pub(super) weight: f64,
    pub(super) is_difference: bool,
    /// Whether its main model can be used as it has come, with nothing added from the one that was sent.
    pub(super) is_whole: bool,
    /// Their names, with that of the main model.
    pub(super) outputs: Vec<String>,
    pub(super) metrics: Values,
    pub(super) meta: Values,
    /// Under masks: what takes the site's own off its file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) seed: Option<[u8; 32]>,
}

/// A map as msgpack in Base64, which keeps every value exactly.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Values(String);

impl Values {
    pub(super) fn of(map: Map) -> Result<Self> {
        Ok(Self(BASE64_STANDARD.encode(msgpack::encode(&map.into())?)))
    }

    pub(super) fn to_map(&self) -> Result<Map> {
        let value = msgpack::decode(BASE64_STANDARD.decode(&self.0)?.into(), Limits::default())?;
        value.into_map().context("the journal has no map there")
    }
}

pub(super) struct Journal {
    path: PathBuf,
    /// Of the bytes that count.
    len: u64,
    hasher: blake3::Hasher,
    unread: Lines<BufReader<Take<File>>>,
    /// What was learnt between the last step and the next.
    learnt: HashMap<Id, VecDeque<Learnt>>,
    /// The step that the script is to ask for next, until all have been replayed.
    next: Option<Box<StepRecord>>,
    /// These count from the next finished step on. So a step that has failed counts only if the script goes on.
    waiting: Vec<Line>,
    steps: u64,
}

impl Journal {
    pub(super) fn open(path: PathBuf, mark: &JournalMark) -> Result<Self> {
        let open = || {
            let mut options = File::options();
            let mut file = options.read(true).append(true).create(true).open(&path)?;
            let mut hasher = blake3::Hasher::new();
            hasher.update_reader((&file).take(mark.bytes))?;
            ensure!(
                mark.bytes == 0 || hasher.finalize().to_string() == mark.hash,
                "it is damaged or has been edited; restore it, or {AFRESH}"
            );
            file.rewind()?;
            let mut journal = Self {
                path: path.clone(),
                len: mark.bytes,
                hasher,
                unread: BufReader::new(file.take(mark.bytes)).lines(),
                learnt: HashMap::new(),
                next: None,
                waiting: Vec::new(),
                steps: 0,
            };
            journal.read_on()?;
            Ok(journal)
        };
        open().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Reads up to the next step.
    fn read_on(&mut self) -> Result<()> {
        self.learnt.clear();
        for line in &mut self.unread {
            match serde_json::from_str(&line?)? {
                Line::Learnt(id, learnt) => self.learnt.entry(id).or_default().push_back(learnt),
                Line::Step(step) => {
                    self.next = Some(step);
                    break;
                }
            }
        }
        Ok(())
    }

    /// How many steps the script has asked for so far.
    pub(super) fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether a finished step is still to be asked for.
    pub(super) fn is_replaying(&self) -> bool {
        self.next.is_some()
    }

    /// Fails if a finished step is still to be asked for, and the script `does` something else instead.
    pub(super) fn check_is_replayed(&self, does: &str) -> Result<()> {
        match &self.next {
            None => Ok(()),
            Some(next) => Err(self.differs(&next.asked, &format!("now it {does}"))),
        }
    }

    fn differs(&self, recorded: &Question, difference: &str) -> anyhow::Error {
        anyhow::anyhow!(
            "the workflow does not repeat what it has done before. Its step {} was {recorded}, and {difference}. Up to its last finished step it must ask for the same, so change that back, also if more rounds now come before that step, and take no value from the clock or from unseeded randomness; {AFRESH}",
            self.steps
        )
    }

    /// The outcome that `question` has had, unless all steps have been replayed.
    pub(super) fn replay(
        &mut self,
        question: &Question,
    ) -> Result<Option<Result<Answered, Refusal>>> {
        let Some(recorded) = self.next.take() else {
            return Ok(None);
        };
        if let Some(difference) = question.difference_from(&recorded.asked) {
            bail!(self.differs(&recorded.asked, &difference));
        }
        self.steps += 1;
        self.read_on()?;
        Ok(Some(recorded.outcome))
    }

    /// For what is the same whenever it is asked for.
    pub(super) fn recall(&self, id: &Id) -> Option<&Learnt> {
        self.learnt.get(id)?.front()
    }

    pub(super) fn learn(&mut self, id: Id, learnt: Learnt) -> Result<()> {
        self.learnt.insert(id.clone(), [learnt.clone()].into());
        self.note(id, learnt)
    }

    /// For what is done anew each time that it is asked for. Each record is given once.
    pub(super) fn take(&mut self, id: &Id) -> Option<Learnt> {
        self.learnt.get_mut(id)?.pop_front()
    }

    pub(super) fn note(&mut self, id: Id, learnt: Learnt) -> Result<()> {
        if self.is_replaying() {
            return Ok(()); // its place in the file is past
        }
        self.add(Line::Learnt(id, learnt))
    }

    pub(super) fn note_step(&mut self, step: StepRecord) -> Result<()> {
        // While steps are being replayed, no point is logged anyway.
        let is_point = |line: &Line| matches!(line, Line::Learnt(_, Learnt::Logged));
        self.waiting.retain(|line| !is_point(line));
        self.learnt.clear();
        self.steps += 1;
        self.add(Line::Step(Box::new(step)))
    }

    fn add(&mut self, line: Line) -> Result<()> {
        ensure!(
            self.waiting.len() < MAX_WAITING,
            "the workflow is past the limit of {MAX_WAITING} values and points between two finished steps"
        );
        self.waiting.push(line);
        Ok(())
    }

    /// At the script's end. No later step hangs on the failures that wait, so the next run asks the sites again.
    pub(super) fn forget_failures(&mut self) {
        let is_failure = |line: &Line| {
            matches!(
                line,
                Line::Step(_) | Line::Learnt(_, Learnt::Refused(Refusal::TooFew { .. }))
            )
        };
        if let Some(first) = self.waiting.iter().position(is_failure) {
            self.waiting.truncate(first);
        }
    }

    /// Returns once the waiting lines are on disk. They count once the folder's state has the changed `mark`.
    pub(super) fn write(&mut self, mark: &mut JournalMark) -> Result<()> {
        let lines = std::mem::take(&mut self.waiting);
        self.len = append_records(&self.path, self.len, &lines)?;
        for line in &lines {
            serde_json::to_writer(&mut self.hasher, line)?;
            self.hasher.update(b"\n");
        }
        mark.bytes = self.len;
        mark.hash = self.hasher.finalize().to_string();
        Ok(())
    }
}
