//! `fedferry._native`: the pipe and the model files, under the Python package that gives them NVFlare's names.

mod files;
mod trainer;
mod values;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(
    fedferry,
    Error,
    PyRuntimeError,
    "The site is gone or has aborted the job, a file has failed, or a call came out of turn."
);

fn failure(error: impl ToString) -> PyErr {
    Error::new_err(error.to_string())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_class::<trainer::Link>()?;
    module.add_class::<files::Writer>()?;
    module.add_function(wrap_pyfunction!(files::read_layout, module)?)
}
