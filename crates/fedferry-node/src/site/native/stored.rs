//! The update that a site has announced. It outlives the job, since a repeated round must have the same one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_core::{Limits, Map, Value, msgpack};
use fedferry_pipe::{Outcome, Params};
use fedferry_tensor::Model;

use crate::support::files;

const FORMAT_VERSION: u32 = 1;
const TENSORS: &str = "update.safetensors";
const RECORD: &str = "update.msgpack";

/// Its folder.
#[derive(Clone)]
pub(super) struct StoredUpdate(pub(super) PathBuf);

/// All of a trainer's answer but its tensors.
pub(super) struct Answer {
    pub(super) outcome: Outcome,
    /// The batches of metrics that it has logged for the task, as msgpack.
    pub(super) logged: Vec<Value>,
}

impl StoredUpdate {
    /// Returns once it is on disk, since the site may mask no other in its place. `model` is the hash of what it was
    /// trained from.
    pub(super) fn store(&self, id: &str, model: &str, result: &Path, answer: Answer) -> Result<()> {
        self.discard();
        files::create_durable_folder(&self.0)?;
        let tensors = self.0.join(TENSORS);
        fs::hard_link(result, &tensors)
            .and_then(|()| File::open(&tensors)?.sync_all())
            .with_context(|| format!("cannot write {}", tensors.display()))?;
        let Answer { outcome, logged } = answer;
        let record = Map::new()
            .with("format_version", u64::from(FORMAT_VERSION))
            .with("id", id)
            .with("model", model)
            .with("hash", Model::open(&tensors)?.fingerprint()?)
            .with("is_difference", outcome.params == Some(Params::Difference))
            .with("scores", outcome.metrics)
            .with("meta", outcome.meta)
            .with("logged", Value::from_iter(logged));
        files::write_durably(&self.0.join(RECORD), &msgpack::encode(&record.into())?)
    }

    /// `None` if there is none or it is damaged. One that cannot be read now may be whole, so that is an error.
    fn record(&self) -> Result<Option<Map>> {
        let path = self.0.join(RECORD);
        if !files::is_there(&path)? {
            return Ok(None);
        }
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let record = msgpack::decode(bytes.into(), Limits::default()).ok();
        let is_known = |record: &Map| record.u64("format_version") == Some(FORMAT_VERSION.into());
        Ok(record.and_then(Value::into_map).filter(is_known))
    }

    /// If it is an update with one of these `ids`, its tensors get the name `result` too.
    pub(super) fn recall(&self, ids: &[String], result: &Path) -> Result<Option<Answer>> {
        let is_wanted = |record: &Map| ids.iter().any(|id| record.str("id") == Some(id));
        let Some(record) = self.record()?.filter(is_wanted) else {
            return Ok(None);
        };
        let tensors = self.0.join(TENSORS);
        let hash = Model::open(&tensors)?.fingerprint()?;
        ensure!(
            record.str("hash") == Some(&hash),
            "{} is damaged",
            tensors.display()
        );
        files::discard(result);
        fs::hard_link(&tensors, result)?;
        let mut outcome = Outcome::scores(record.map("scores").cloned().unwrap_or_default());
        outcome.meta = record.map("meta").cloned().unwrap_or_default();
        outcome.params = Some(if record.is_set("is_difference") {
            Params::Difference
        } else {
            Params::Full
        });
        Ok(Some(Answer {
            outcome,
            logged: record.list("logged").into(),
        }))
    }

    /// A task with another model shows that its round has counted.
    pub(super) fn discard_unless_of(&self, model: &str) -> Result<()> {
        if self
            .record()?
            .is_none_or(|record| record.str("model") != Some(model))
        {
            self.discard();
        }
        Ok(())
    }

    pub(super) fn discard(&self) {
        files::discard_folder(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_of_format_1_is_recalled_unless_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/secure-v1/update");
        for name in [TENSORS, RECORD] {
            fs::copy(golden.join(name), folder.path().join(name)).unwrap();
        }
        let stored = StoredUpdate(folder.path().into());
        let id = [stored
            .record()
            .unwrap()
            .unwrap()
            .str("id")
            .unwrap()
            .to_owned()];
        let result = folder.path().join("result");
        assert!(
            stored
                .recall(&["another".into()], &result)
                .unwrap()
                .is_none()
        );
        let answer = stored.recall(&id, &result).unwrap().unwrap();
        assert_eq!(
            (answer.outcome, answer.logged.len()),
            (Outcome::weights(1.0), 1)
        );

        let mut bytes = fs::read(&result).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&result, bytes).unwrap();
        assert!(stored.recall(&id, &result).is_err());
    }
}
