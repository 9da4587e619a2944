//! Scores that pool rightly. Each function returns the site's own value, and what is sent in its place.

use fedferry_pipe::Pooled;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::values::to_object;

type Score<'py> = PyResult<(f64, Bound<'py, PyAny>)>;

fn score(py: Python<'_>, pooled: Pooled) -> Score<'_> {
    Ok((pooled.value(), to_object(py, &pooled.into())?))
}

#[pyfunction]
pub(crate) fn auc(py: Python<'_>, labels: Vec<bool>, scores: Vec<f64>) -> Score<'_> {
    score(py, Pooled::auc(labels.into_iter().zip(scores)))
}

#[pyfunction]
pub(crate) fn pooled<'py>(py: Python<'py>, kind: &str, numbers: Vec<f64>) -> Score<'py> {
    match (kind, &numbers[..]) {
        ("sum", &[value]) => score(py, Pooled::Sum(value)),
        ("max", &[value]) => score(py, Pooled::Max(value)),
        ("ratio", &[numerator, denominator]) => score(py, Pooled::Ratio(numerator, denominator)),
        _ => Err(PyValueError::new_err(format!("there is no such {kind}"))),
    }
}
