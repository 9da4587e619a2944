//! Whole models on their way to and from a script's own memory, a piece at a time.

use bytes::Bytes;
use fedferry_job::support::files;
use fedferry_pipe::workflow::wire::{ArrayInfo, PIECE, Reply};
use fedferry_tensor::{Dtype, Layout, Model, ModelWriter};

use super::Session;
use crate::workflow::script::failure::{Failure, Outcome, require};
use crate::workflow::script::journal::Learnt;
use crate::workflow::script::node::{Id, Node};
use crate::workflow::study::checkpoint::open_checked;

pub(super) enum Transfer {
    None,
    Writing(ModelWriter),
    Reading { model: Model, offset: u64 },
}

fn out_of_turn() -> Failure {
    Failure::invalid("no model is being written or read")
}

impl Transfer {
    pub(super) fn write(&mut self, data: &[u8]) -> Outcome<Reply> {
        let Self::Writing(writer) = self else {
            return Err(out_of_turn());
        };
        writer.write(data)?;
        Ok(Reply::Done)
    }

    pub(super) fn read(&mut self, len: u64) -> Outcome<Bytes> {
        let Self::Reading { model, offset } = self else {
            return Err(out_of_turn());
        };
        let mut piece = vec![0; len.min(PIECE) as usize];
        model.read_at(*offset, &mut piece)?;
        *offset += piece.len() as u64;
        Ok(piece.into())
    }
}

fn listed(layout: &Layout) -> Vec<ArrayInfo> {
    let tensors = layout.tensors().iter();
    let info = tensors.map(|tensor| ArrayInfo {
        name: tensor.name.clone(),
        dtype: tensor.dtype.name().into(),
        shape: tensor.shape.clone(),
        bytes: tensor.bytes,
    });
    info.collect()
}

impl Session {
    /// Returns the tensors in the order in which their data must come.
    pub(super) fn create(&mut self, arrays: Vec<ArrayInfo>) -> Outcome<Vec<ArrayInfo>> {
        let mut described = Vec::new();
        for array in &arrays {
            let unknown = || Failure::invalid(format!("{:?} is no dtype", array.dtype));
            let dtype = Dtype::from_name(&array.dtype).ok_or_else(unknown)?;
            described.push((array.name.clone(), dtype, array.shape.clone()));
        }
        let layout = Layout::new(described, None)?;
        for ArrayInfo { name, bytes, .. } in &arrays {
            require(
                layout.tensor(name).is_some_and(|it| it.bytes == *bytes),
                || format!("the {bytes} bytes of {name:?} do not fit its dtype and shape"),
            )?;
        }
        self.store.sweep(&self.held_nodes());
        self.transfer =
            Transfer::Writing(ModelWriter::create(&self.store.draft(), layout.clone())?);
        Ok(listed(&layout))
    }

    pub(super) fn finish_creating(&mut self) -> Outcome<Node> {
        let Transfer::Writing(writer) = std::mem::replace(&mut self.transfer, Transfer::None)
        else {
            return Err(out_of_turn());
        };
        let model = writer.finish_unsynced()?;
        let id = Id::of(["arrays", &model.fingerprint()?]);
        Ok(self.store.adopt(id, model, &self.store.draft())?)
    }

    /// What a script has read may decide anything that it does later. So that stays on disk, to be read again.
    pub(super) fn open_arrays(&mut self, node: Node) -> Outcome<Vec<ArrayInfo>> {
        let id = Id::made_by("read", std::slice::from_ref(&node));
        let folder = self.recorder.output.files().read_models();
        let file = folder.join(format!("{id}.safetensors"));
        let model = match self.journal.recall(&id) {
            Some(Learnt::Arrays(fingerprint)) => open_checked(&file, Some(fingerprint))?,
            recalled => {
                if recalled.is_none() && node.is_gone() {
                    let does = "first reads another model, which is no longer on disk";
                    self.journal.check_is_replayed(does)?;
                }
                let model = self.unless_refused(&id, |_| {
                    files::create_durable_folder(&folder)?;
                    Ok(node.model()?.save(&file)?)
                })?;
                self.journal
                    .learn(id, Learnt::Arrays(model.fingerprint()?))?;
                model
            }
        };
        let arrays = listed(model.layout());
        self.transfer = Transfer::Reading { model, offset: 0 };
        Ok(arrays)
    }
}
