//! The trainer's end of the pipe. Whatever waits here releases the GIL and notices Ctrl-C.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use fedferry_pipe::core::Value;
use fedferry_pipe::{
    DataType, Error, Metric, MetricsSender, Outcome, Params, Task, Tracker, Trainer, without_arrays,
};
use pyo3::exceptions::{PyTimeoutError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::values::{to_dict, to_image, to_map, to_value};
use crate::{BudgetSpent, DatasetNotListedInJobError, failure};

/// How long Ctrl-C may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

fn fields_of<'py>(py: Python<'py>, task: Task) -> PyResult<Bound<'py, PyDict>> {
    let outline = task.outline.map(|outline| to_dict(py, &outline));
    let fields = PyDict::new(py);
    fields.set_item("id", task.id)?;
    fields.set_item("name", task.name)?;
    fields.set_item("round", task.round)?;
    fields.set_item("start_round", task.start_round)?;
    fields.set_item("total_rounds", task.total_rounds)?;
    fields.set_item("model", task.trainable)?;
    fields.set_item("frozen", task.frozen)?;
    fields.set_item("models", task.models)?;
    fields.set_item("result", task.result)?;
    fields.set_item("state_dir", task.state_dir)?;
    fields.set_item("previous_state_dir", task.previous_state_dir)?;
    fields.set_item("meta", to_dict(py, &task.meta)?)?;
    fields.set_item("outline", outline.transpose()?)?;
    Ok(fields)
}

#[pyclass(frozen, module = "fedferry._native")]
pub(crate) struct Link {
    trainer: Arc<Trainer>,
    owner: u32,
}

/// Runs `work` on another thread, and waits for it.
fn patiently<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (done, mut outcome) = mpsc::channel();
    thread::spawn(move || done.send(work()));
    loop {
        let waiting = &mut outcome;
        match py.detach(move || waiting.recv_timeout(SLICE)) {
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            ended => return ended.map_err(failure),
        }
    }
}

#[pymethods]
impl Link {
    #[new]
    fn new() -> PyResult<Self> {
        let trainer = Trainer::connect().map_err(failure)?;
        Ok(Self {
            trainer: Arc::new(trainer),
            owner: process::id(),
        })
    }

    fn next_task<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let began = Instant::now();
        let task = loop {
            match py.detach(|| self.trainer.next_task_within(SLICE)) {
                Err(Error::TimedOut(_))
                    if timeout.is_some_and(|limit| began.elapsed().as_secs_f64() >= limit) =>
                {
                    return Err(PyTimeoutError::new_err(()));
                }
                Err(Error::TimedOut(_)) => py.check_signals()?,
                other => break other.map_err(failure)?,
            }
        };
        task.map(|task| fields_of(py, task)).transpose()
    }

    /// Where the further model `name` is written, for the task whose main one is written to `result`.
    #[staticmethod]
    fn result_of(result: PathBuf, name: &str) -> PathBuf {
        let mut task = Task::default();
        task.result = result;
        task.result_of(name)
    }

    #[pyo3(signature = (id, is_difference, metrics, meta, outline, models))]
    fn submit(
        &self,
        id: String,
        is_difference: Option<bool>,
        metrics: &Bound<'_, PyAny>,
        meta: &Bound<'_, PyAny>,
        outline: Option<&Bound<'_, PyAny>>,
        models: Vec<String>,
    ) -> PyResult<()> {
        let py = meta.py();
        let (trainer, mut task, mut outcome) = (
            self.trainer.clone(),
            Task::default(),
            Outcome::scores(to_map(metrics)?),
        );
        outcome.params = is_difference.map(|is_it| {
            if is_it {
                Params::Difference
            } else {
                Params::Full
            }
        });
        outcome.models = models.into_iter().collect();
        outcome.outline = outline.map(to_map).transpose()?;
        (task.id, outcome.meta) = (id, to_map(meta)?);
        patiently(py, move || trainer.submit(&task, outcome))?.map_err(failure)
    }

    #[staticmethod]
    fn is_first_rank() -> bool {
        Trainer::is_first_rank()
    }

    #[staticmethod]
    fn job_config(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
        to_dict(py, &Trainer::job_config().map_err(failure)?)
    }

    #[staticmethod]
    fn dataset(name: &str) -> PyResult<std::ffi::OsString> {
        match Trainer::dataset(name) {
            Ok(path) => Ok(path.into()),
            Err(error @ Error::UnlistedDataset(_)) => {
                Err(DatasetNotListedInJobError::new_err(error.to_string()))
            }
            Err(other) => Err(failure(other)),
        }
    }

    fn spend_privacy(
        &self,
        py: Python<'_>,
        dataset: String,
        noise_multiplier: f64,
        sample_rate: f64,
        steps: u64,
    ) -> PyResult<f64> {
        let trainer = self.trainer.clone();
        let spend = move || trainer.spend_privacy(&dataset, noise_multiplier, sample_rate, steps);
        patiently(py, spend)?.map_err(|error| match error {
            Error::BudgetSpent(cause) => BudgetSpent::new_err(cause),
            other => failure(other),
        })
    }

    fn explain(&self, cause: &str) {
        _ = self.trainer.explain(cause); // a site that is gone needs no cause
    }

    /// `extra` is a tracker's name, a path and further options.
    #[pyo3(signature = (tag, value, data_type, step, extra=None))]
    fn log(
        &self,
        tag: &str,
        value: &Bound<'_, PyAny>,
        data_type: &str,
        step: Option<i64>,
        extra: Option<(String, Option<String>, Bound<'_, PyAny>)>,
    ) -> PyResult<()> {
        let unknown = |what| PyValueError::new_err(format!("cannot log {tag:?}: {what}"));
        let data_type =
            DataType::from_name(data_type).ok_or_else(|| unknown("its data type is unknown"))?;
        let step = step
            .map(u64::try_from)
            .transpose()
            .map_err(|_| unknown("its step is negative"))?;
        let mut value = match data_type {
            DataType::Image => to_image(tag, value)?,
            DataType::Scalar | DataType::Metric => without_arrays(to_value(value)?),
            _ => to_value(value)?,
        };
        // A loss often comes as a tensor of one value.
        while let (DataType::Scalar | DataType::Metric, Value::List(items)) =
            (data_type, &mut value)
            && items.len() == 1
        {
            value = items.remove(0);
        }
        let metric = Metric::new(tag, value, data_type, step);
        let mut metric = metric.map_err(|error| PyTypeError::new_err(error.to_string()))?;
        if let Some((tracker, path, options)) = extra {
            metric.tracker =
                Tracker::from_name(&tracker).ok_or_else(|| unknown("its writer is unknown"))?;
            (metric.path, metric.options) = (path, to_map(&options)?);
        }
        MetricsSender::check_size(&metric)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        self.trainer.log(metric);
        Ok(())
    }

    /// Returns whether the queue was emptied in time, and how many metrics have been dropped.
    fn flush(&self, py: Python<'_>) -> PyResult<(bool, u64)> {
        let trainer = self.trainer.clone();
        patiently(py, move || {
            (
                trainer.metrics().flush(Duration::from_secs(10)),
                trainer.metrics().dropped(),
            )
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A forked child has none of the trainer's threads, and closing the socket would close its parent's too.
        if process::id() != self.owner {
            mem::forget(self.trainer.clone());
        }
    }
}
