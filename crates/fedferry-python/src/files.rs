//! Model files. Python maps them, and hands over each tensor's bytes to write.

use std::path::{Path, PathBuf};

use fedferry_tensor::{Dtype, Layout, MappedModel, Metadata, Model, ModelWriter};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::failure;

/// Bytes written between two looks for Ctrl-C.
const PIECE: usize = 16 << 20;

/// A second name of the latest result of the same output. The site removes the first when it is done with the file.
fn spare_of(result: &Path) -> PathBuf {
    let output = Path::new(result.file_stem().unwrap_or_default()).extension();
    result
        .with_file_name("spare")
        .with_extension(output.unwrap_or_default())
}

/// A name, dtype and shape, and the first byte's place in the file and the count of bytes.
type Tensor = (String, &'static str, Vec<u64>, u64, u64);

/// The tensors and the metadata of one safetensors file.
#[pyfunction]
pub(crate) fn read_layout(
    py: Python<'_>,
    path: PathBuf,
) -> PyResult<(Vec<Tensor>, Option<Metadata>)> {
    let model = py.detach(|| Model::open(&path)).map_err(failure)?;
    let (layout, start) = (model.layout(), model.layout().data_start());
    let tensors = layout.tensors().iter();
    let tensors = tensors.map(|it| {
        (
            it.name.clone(),
            it.dtype.name(),
            it.shape.clone(),
            start + it.offset,
            it.bytes,
        )
    });
    Ok((tensors.collect(), layout.metadata().cloned()))
}

#[pyfunction]
pub(crate) fn can_map(path: PathBuf) -> bool {
    MappedModel::can_map(&path)
}

/// Writes one safetensors file. It wants the tensors' bytes in the order of `names`.
#[pyclass(module = "fedferry._native")]
pub(crate) struct Writer {
    writer: Option<ModelWriter>,
    path: PathBuf,
    #[pyo3(get)]
    names: Vec<String>,
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        tensors: Vec<(String, String, Vec<u64>)>,
        metadata: Option<Metadata>,
    ) -> PyResult<Self> {
        let known =
            |(name, dtype, shape): (_, String, _)| Some((name, Dtype::from_name(&dtype)?, shape));
        let tensors: Vec<_> = tensors
            .into_iter()
            .map(known)
            .collect::<Option<_>>()
            .ok_or_else(|| failure("unknown dtype"))?;
        let layout = Layout::new(tensors, metadata)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let names = layout
            .tensors()
            .iter()
            .map(|tensor| tensor.name.clone())
            .collect();
        let writer = py
            .detach(|| ModelWriter::recycle(&spare_of(&path), &path, layout))
            .map_err(failure)?;
        Ok(Self {
            writer: Some(writer),
            path,
            names,
        })
    }

    fn write(&mut self, py: Python<'_>, data: PyBuffer<u8>) -> PyResult<()> {
        let writer = self
            .writer
            .as_mut()
            .ok_or_else(|| failure("the file is finished"))?;
        let bytes = data
            .as_slice_ptr()
            .ok_or_else(|| PyValueError::new_err("the bytes are not in one piece"))?;
        #[allow(
            unsafe_code,
            reason = "copying each tensor first would cost a third of the time of sending"
        )]
        // SAFETY: `data` keeps the memory alive and in place. We only pass it to the kernel, as Python's own `write`
        // does with the GIL released, so another thread that changes it can do no more than tear the values.
        let bytes = unsafe { bytes.as_ref() };
        for piece in bytes.chunks(PIECE) {
            py.detach(|| writer.write(piece)).map_err(failure)?;
            py.check_signals()?;
        }
        Ok(())
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        let writer = self
            .writer
            .take()
            .ok_or_else(|| failure("the file is finished"))?;
        py.detach(|| writer.finish_unsynced()).map_err(failure)?;
        // Without it, the next result merely takes longer to write.
        _ = std::fs::hard_link(&self.path, spare_of(&self.path));
        Ok(())
    }
}
