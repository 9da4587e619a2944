//! One dataset's count on disk.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Budget, Charge, renyi};
use crate::store_error::{At, StoreError};

const FORMAT_VERSION: u32 = 1;
const DAMAGED: &str =
    "the ledger is damaged or lost, so its dataset cannot be used; restore it from a backup";

/// What has been spent of one dataset, as Rényi differential privacy. Threads and processes may share its file.
///
/// ```
/// use fedferry_admin::{Budget, Charge, Charged, Ledger};
///
/// # let folder = tempfile::tempdir()?;
/// let ledger = Ledger::new(folder.path().join("heart.ledger"));
/// let budget = Budget::new(8.0, 1e-5)?;
/// ledger.charge(Charge::new(1.5, 0.04, 2250)?, budget)?;
/// assert_eq!(format!("{:.3}", ledger.spent(budget)?), "7.329");
///
/// let more = ledger.charge(Charge::new(1.5, 0.04, 500)?, budget)?;
/// assert!(matches!(more, Charged::Refused { .. }));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct Ledger {
    file: PathBuf,
}

/// How a charge has fared.
#[derive(Debug, Clone, Copy, PartialEq)]
#[expect(clippy::exhaustive_enums, reason = "a caller must tell the two apart")]
pub enum Charged {
    /// It is on disk.
    Booked {
        /// The ε so far, with it.
        spent: f64,
    },
    /// It would pass the budget, and nothing is charged.
    Refused {
        /// The ε so far.
        spent: f64,
        /// What that would have become.
        needed: f64,
    },
}

/// The file's first line. The second is the hash of that.
#[derive(Serialize, Deserialize)]
struct Count {
    format_version: u32,
    steps: u64,
    first_weight: Option<f64>,
    /// At each order.
    costs: Vec<f64>,
}

impl Count {
    fn epsilon(&self, budget: Budget) -> f64 {
        match self.steps {
            0 => 0.0,
            _ => renyi::epsilon(&self.costs, budget.delta),
        }
    }
}

impl Ledger {
    /// The first charge makes the file and its folder, and beside it a file whose name has `.lock` added.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        Self { file: file.into() }
    }

    /// The ε so far, at the budget's δ. It fails if the ledger is damaged, as do the other methods.
    pub fn spent(&self, budget: Budget) -> Result<f64, StoreError> {
        Ok(self.read()?.epsilon(budget))
    }

    /// Books `charge` unless that would pass the budget, and returns once it is on disk.
    pub fn charge(&self, charge: Charge, budget: Budget) -> Result<Charged, StoreError> {
        let costs: Vec<_> = renyi::orders().map(|it| renyi::cost(charge, it)).collect();
        let lock = self.lock()?;
        let mut count = self.read()?;
        let spent = count.epsilon(budget);
        count.steps = count.steps.saturating_add(charge.steps);
        for (total, cost) in count.costs.iter_mut().zip(costs) {
            *total += cost;
        }
        let needed = count.epsilon(budget);
        if needed > budget.epsilon {
            return Ok(Charged::Refused { spent, needed });
        }
        self.write(&count, &lock)?;
        Ok(Charged::Booked { spent: needed })
    }

    /// The weight that results from its dataset have, once one [is kept](Self::keep_first_weight).
    pub fn first_weight(&self) -> Result<Option<f64>, StoreError> {
        Ok(self.read()?.first_weight)
    }

    /// Keeps `weight` unless it has one, and returns that which it then has. A weight has no noise, so a dataset
    /// should give away only one.
    pub fn keep_first_weight(&self, weight: f64) -> Result<f64, StoreError> {
        if !weight.is_finite() {
            return Err("a weight must be a finite number").at(&self.file);
        }
        let lock = self.lock()?;
        let mut count = self.read()?;
        if let Some(first) = count.first_weight {
            return Ok(first);
        }
        count.first_weight = Some(weight);
        self.write(&count, &lock).map(|()| weight)
    }

    fn folder(&self) -> &Path {
        let parent = self.file.parent().filter(|it| *it != Path::new(""));
        parent.unwrap_or(Path::new("."))
    }

    /// It has content once the ledger has been written, so that a lost ledger does not pass for a new one.
    fn lock_file(&self) -> PathBuf {
        self.file.with_added_extension("lock")
    }

    fn lock(&self) -> Result<File, StoreError> {
        let (folder, path) = (self.folder(), self.lock_file());
        if !folder.try_exists().at(folder)? {
            fs::create_dir_all(folder).at(folder)?;
            sync_names_above(folder)?;
        }
        let file = File::options().append(true).create(true).open(&path);
        let file = file.at(&path)?;
        file.lock().at(&path)?;
        Ok(file)
    }

    fn read(&self) -> Result<Count, StoreError> {
        // First, since the mark is made only after the ledger.
        let was_written = match self.lock_file().metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            about => about.at(&self.file)?.len() > 0,
        };
        let bytes = match fs::read(&self.file) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error).at(&self.file),
            Err(_) if was_written || self.file.is_symlink() => Vec::new(),
            Err(_) => {
                return Ok(Count {
                    format_version: FORMAT_VERSION,
                    steps: 0,
                    first_weight: None,
                    costs: renyi::orders().map(|_| 0.0).collect(),
                });
            }
            Ok(bytes) => bytes,
        };
        parse(&bytes).at(&self.file)
    }

    fn write(&self, count: &Count, mut lock: &File) -> Result<(), StoreError> {
        let line = serde_json::to_string(count).at(&self.file)?;
        let mut write = || {
            let mut draft = tempfile::NamedTempFile::new_in(self.folder())?;
            draft.write_all(with_hash(&line).as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(&self.file)?;
            File::open(self.folder())?.sync_all()?;
            if lock.metadata()?.len() == 0 {
                lock.write_all(b"The ledger beside this file has been written.\n")?;
                lock.sync_all()?;
            }
            std::io::Result::Ok(())
        };
        write().at(&self.file)
    }
}

fn with_hash(line: &str) -> String {
    format!("{line}\n{}\n", blake3::hash(line.as_bytes()))
}

fn parse(bytes: &[u8]) -> Result<Count, &'static str> {
    let text = str::from_utf8(bytes).map_err(|_| DAMAGED)?;
    let line = text.lines().next().filter(|it| with_hash(it) == text);
    let json: serde_json::Value =
        serde_json::from_str(line.ok_or(DAMAGED)?).map_err(|_| DAMAGED)?;
    if json["format_version"].as_u64() > Some(FORMAT_VERSION.into()) {
        return Err("a later fedferry has written it");
    }
    let count = Count::deserialize(json).ok();
    let is_whole = |count: &Count| count.costs.len() == renyi::orders().count();
    count.filter(is_whole).ok_or(DAMAGED)
}

/// Makes the names of new folders durable, as far up as their file system goes and they can be read.
fn sync_names_above(folder: &Path) -> Result<(), StoreError> {
    let folder = fs::canonicalize(folder).at(folder)?;
    let device = folder.metadata().at(&folder)?.dev();
    for above in folder.ancestors().skip(1) {
        match File::open(above) {
            Ok(file) if file.metadata().at(above)?.dev() == device => file.sync_all().at(above)?,
            _ => break,
        }
    }
    Ok(())
}
