//! `fedferry._native`: the pipe and the model files, under the Python package that gives them NVFlare's names.

mod files;
mod metrics;
mod trainer;
mod values;
mod workflow;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(
    fedferry,
    Error,
    PyRuntimeError,
    "A job or a file has failed, the other end is gone, or a call has been refused."
);

pyo3::create_exception!(
    fedferry.workflow,
    TooFewAnswers,
    Error,
    "A step has closed without enough answers. `failures` has the cause for each site that gave none."
);

pyo3::create_exception!(
    fedferry.workflow,
    ModelIsGone,
    Error,
    "A finished step's model is no longer on disk."
);

pyo3::create_exception!(
    fedferry,
    BudgetSpent,
    Error,
    "A charge would pass the privacy budget of its dataset at this site, so nothing was charged."
);
// Only an exception's name reaches the researcher, so this one's says what to do.
pyo3::create_exception!(
    fedferry,
    DatasetNotListedInJobError,
    Error,
    "The job file lacks that name under `datasets`."
);

fn failure(error: impl ToString) -> PyErr {
    Error::new_err(error.to_string())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("BudgetSpent", module.py().get_type::<BudgetSpent>())?;
    module.add_class::<trainer::Link>()?;
    module.add("TooFewAnswers", module.py().get_type::<TooFewAnswers>())?;
    module.add("ModelIsGone", module.py().get_type::<ModelIsGone>())?;
    module.add_class::<workflow::Job>()?;
    module.add_class::<workflow::Handle>()?;
    module.add_class::<workflow::Results>()?;
    module.add_class::<files::Writer>()?;
    module.add_function(wrap_pyfunction!(metrics::auc, module)?)?;
    module.add_function(wrap_pyfunction!(metrics::pooled, module)?)?;
    module.add_function(wrap_pyfunction!(files::can_map, module)?)?;
    module.add_function(wrap_pyfunction!(files::read_layout, module)?)
}
