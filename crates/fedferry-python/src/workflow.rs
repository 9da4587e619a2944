//! A workflow's end of the pipe. Each call releases the GIL while the coordinator works.

use std::collections::BTreeMap;

use fedferry_pipe::core::{Map, Value};
use fedferry_pipe::workflow::{self, Array, Ask, Operand, Operator, Workflow};
use fedferry_pipe::{Error, without_arrays};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};

use crate::values::{to_dict, to_map};
use crate::{ModelIsGone, TooFewAnswers, failure};

/// A tensor's name, dtype, shape and bytes.
type Tensor<T> = (String, String, Vec<u64>, T);

fn call<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    match py.detach(work) {
        Err(Error::TooFewAnswers {
            cause, failures, ..
        }) => {
            let error = TooFewAnswers::new_err(cause);
            error.value(py).setattr("failures", failures)?;
            Err(error)
        }
        Err(Error::ModelIsGone(cause)) => Err(ModelIsGone::new_err(cause)),
        other => other.map_err(failure),
    }
}

/// With each array as a list.
fn plain(map: Map) -> Map {
    without_arrays(Value::from(map))
        .into_map()
        .unwrap_or_default()
}

/// The fields of `fedferry.workflow._Inputs`.
#[derive(FromPyObject)]
struct Inputs<'py> {
    model: Option<PyRef<'py, Handle>>,
    models: BTreeMap<String, PyRef<'py, Handle>>,
    meta: Bound<'py, PyAny>,
}

impl Inputs<'_> {
    fn read(self) -> PyResult<workflow::Inputs> {
        let mut inputs = workflow::Inputs::default();
        inputs.model = self.model.map(|handle| handle.0.clone());
        for (name, handle) in self.models {
            inputs.models.insert(name, handle.0.clone());
        }
        inputs.meta = plain(to_map(&self.meta)?);
        Ok(inputs)
    }
}

#[pyclass(frozen, module = "fedferry._native")]
pub(crate) struct Job(Workflow);

#[pymethods]
impl Job {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        call(py, Workflow::connect).map(Self)
    }

    fn model(&self) -> Option<Handle> {
        self.0.model().map(Handle)
    }

    fn sites(&self) -> &[String] {
        self.0.sites()
    }

    fn rounds(&self) -> Option<u64> {
        self.0.rounds()
    }

    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.0.config())
    }

    fn seed(&self) -> i64 {
        self.0.seed()
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "they are those of the Python method"
    )]
    fn ask(
        &self,
        py: Python<'_>,
        task: &str,
        inputs: Inputs<'_>,
        each: BTreeMap<String, Inputs<'_>>,
        sites: Option<Vec<String>>,
        round: Option<u64>,
        min_sites: Option<u64>,
        deadline: Option<f64>,
        weighted: BTreeMap<String, bool>,
    ) -> PyResult<Results> {
        let mut ask = Ask::new(task, None);
        ask.inputs = inputs.read()?;
        for (site, inputs) in each {
            ask.each.insert(site, inputs.read()?);
        }
        ask.sites = sites;
        ask.round = round;
        ask.min_sites = min_sites;
        ask.deadline = deadline;
        ask.weighted = weighted;
        call(py, || self.0.ask(ask)).map(Results)
    }

    fn evaluate(
        &self,
        py: Python<'_>,
        model: &Handle,
        round: Option<u64>,
    ) -> PyResult<BTreeMap<String, f64>> {
        call(py, || self.0.evaluate(&model.0, round))
    }

    fn log(&self, py: Python<'_>, tag: &str, value: f64, round: Option<u64>) -> PyResult<()> {
        call(py, || self.0.log(tag, value, round))
    }

    fn save(&self, py: Python<'_>, model: &Handle, name: &str) -> PyResult<()> {
        call(py, || self.0.save(&model.0, name))
    }

    fn model_of(&self, py: Python<'_>, tensors: Vec<Tensor<PyBuffer<u8>>>) -> PyResult<Handle> {
        let mut arrays = Vec::new();
        for (name, dtype, shape, data) in tensors {
            arrays.push(Array::new(&name, &dtype, shape, data.to_vec(py)?));
        }
        call(py, || self.0.model_of(arrays)).map(Handle)
    }
}

#[pyclass(frozen, module = "fedferry._native")]
pub(crate) struct Handle(workflow::Handle);

fn operator(sign: char) -> PyResult<Operator> {
    match sign {
        '+' => Ok(Operator::Add),
        '-' => Ok(Operator::Subtract),
        '*' => Ok(Operator::Multiply),
        '/' => Ok(Operator::Divide),
        _ => Err(PyValueError::new_err(format!("{sign} is no operator"))),
    }
}

#[pymethods]
impl Handle {
    fn with_model(&self, py: Python<'_>, sign: char, right: &Self) -> PyResult<Self> {
        let operator = operator(sign)?;
        call(py, || self.0.calculate(operator, &right.0)).map(Self)
    }

    fn with_number(&self, py: Python<'_>, sign: char, right: f64) -> PyResult<Self> {
        let operator = operator(sign)?;
        call(py, || self.0.calculate(operator, Operand::Number(right))).map(Self)
    }

    fn after_number(&self, py: Python<'_>, left: f64, sign: char) -> PyResult<Self> {
        let operator = operator(sign)?;
        call(py, || self.0.calculate_after(left, operator)).map(Self)
    }

    fn sqrt(&self, py: Python<'_>) -> PyResult<Self> {
        call(py, || self.0.sqrt()).map(Self)
    }

    fn zeros_like(&self, py: Python<'_>) -> PyResult<Self> {
        call(py, || self.0.zeros_like()).map(Self)
    }

    fn select(&self, py: Python<'_>, patterns: Vec<String>) -> PyResult<Self> {
        call(py, || self.0.select(patterns)).map(Self)
    }

    fn norm(&self, py: Python<'_>) -> PyResult<f64> {
        call(py, || self.0.norm())
    }

    fn dot(&self, py: Python<'_>, other: &Self) -> PyResult<f64> {
        call(py, || self.0.dot(&other.0))
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Vec<Tensor<Bound<'py, PyByteArray>>>> {
        let arrays = call(py, || self.0.to_arrays())?.into_iter();
        let tensor = |it: Array| (it.name, it.dtype, it.shape, PyByteArray::new(py, &it.data));
        Ok(arrays.map(tensor).collect())
    }
}

#[pyclass(frozen, module = "fedferry._native")]
pub(crate) struct Results(workflow::Results);

#[pymethods]
impl Results {
    fn sites<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let fields_of = |result: &workflow::SiteResult| {
            let fields = PyDict::new(py);
            fields.set_item("site", &result.site)?;
            fields.set_item("weight", result.weight)?;
            fields.set_item("metrics", to_dict(py, &plain(result.metrics.clone()))?)?;
            fields.set_item("meta", to_dict(py, &plain(result.meta.clone()))?)?;
            fields.set_item("_has_model", result.has_model)?;
            fields.set_item("_outputs", &result.models)?;
            Ok(fields)
        };
        self.0.sites.iter().map(fields_of).collect()
    }

    fn failures(&self) -> BTreeMap<String, String> {
        self.0.failures.clone()
    }

    fn model(&self, py: Python<'_>, site: &str, name: Option<&str>) -> PyResult<Handle> {
        call(py, || self.0.model(site, name)).map(Handle)
    }

    fn mean(&self, py: Python<'_>, name: Option<&str>, weighted: bool) -> PyResult<Handle> {
        call(py, || self.0.mean(name, weighted)).map(Handle)
    }

    fn sum(&self, py: Python<'_>, name: Option<&str>, weighted: bool) -> PyResult<Handle> {
        call(py, || self.0.sum(name, weighted)).map(Handle)
    }

    fn median(&self, py: Python<'_>, name: Option<&str>) -> PyResult<Handle> {
        call(py, || self.0.median(name)).map(Handle)
    }
}
