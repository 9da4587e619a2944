//! Between Python's objects and the values that cross the pipe.

use fedferry_pipe::core::{Map, Value, view};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

const MAX_DEPTH: usize = 32;
const ARRAYS: &str = "fedferry._arrays";

/// NumPy's and torch's numbers count as the plain ones that they hold, and their arrays stay arrays.
pub(crate) fn to_value(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    convert(object, 0)
}

/// The bytes of an image file, or an array of pixels.
pub(crate) fn to_image(tag: &str, object: &Bound<'_, PyAny>) -> PyResult<Value> {
    if object.is_instance_of::<PyBytes>() {
        return to_value(object);
    }
    let png = object
        .py()
        .import(ARRAYS)?
        .call_method1("png", (tag, object))?;
    as_array(object, to_value(&png)?)
}

fn as_array(object: &Bound<'_, PyAny>, plain: Value) -> PyResult<Value> {
    let npy = object.py().import(ARRAYS)?.call_method1("npy", (object,))?;
    Ok(match npy.cast::<PyBytes>() {
        Ok(npy) => fedferry_pipe::array(npy.as_bytes().into(), plain),
        Err(_) => plain,
    })
}

pub(crate) fn to_map(object: &Bound<'_, PyAny>) -> PyResult<Map> {
    to_value(object)?
        .into_map()
        .ok_or_else(|| PyTypeError::new_err("it must be a dict"))
}

fn convert(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    if depth > MAX_DEPTH {
        return Err(PyValueError::new_err(format!(
            "it nests deeper than {MAX_DEPTH}; does it contain itself?"
        )));
    }
    let inner = |item: PyResult<Bound<'_, PyAny>>| convert(&item?, depth + 1);
    Ok(if object.is_instance_of::<PyFloat>() {
        object.extract::<f64>()?.into()
    } else if object.is_none() {
        Value::Nil
    } else if object.is_instance_of::<PyBool>() {
        object.is_truthy()?.into()
    } else if object.is_instance_of::<PyInt>() {
        let unsigned = || object.extract::<u64>().map(Value::from);
        let whole = object
            .extract::<i64>()
            .map(Value::from)
            .or_else(|_| unsigned());
        whole.map_err(|_| {
            PyValueError::new_err("it has an integer of more than 64 bits; pass a float or a text")
        })?
    } else if let Ok(text) = object.cast::<PyString>() {
        text.to_string_lossy().into_owned().into()
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        view(bytes.as_bytes().to_vec()).into()
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let pairs = dict
            .copy()?
            .into_iter()
            .map(|(key, value)| Ok((inner(Ok(key))?, inner(Ok(value))?)));
        pairs.collect::<PyResult<Map>>()?.into()
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        object.try_iter()?.map(inner).collect::<PyResult<Value>>()?
    } else if object.hasattr("tolist")? {
        match inner(object.call_method0("tolist"))? {
            list @ Value::List(_) => as_array(object, list)?,
            number => number,
        }
    } else {
        let name = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "a {name} cannot be sent; use numbers, text, bytes, lists and dicts"
        )));
    })
}

pub(crate) fn to_dict<'py>(py: Python<'py>, map: &Map) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (key, value) in map.iter() {
        match key.as_i64() {
            Some(number) => dict.set_item(number, to_object(py, value)?)?,
            None => dict.set_item(key.to_key(), to_object(py, value)?)?,
        }
    }
    Ok(dict)
}

pub(crate) fn to_object<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Bool(value) => value.into_bound_py_any(py),
        Value::Int(value) => value.into_bound_py_any(py),
        Value::LargeInt(value) => value.into_bound_py_any(py),
        Value::Float(value) => value.into_bound_py_any(py),
        Value::Str(text) => text.into_bound_py_any(py),
        Value::Bin(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Value::List(items) => items
            .iter()
            .map(|item| to_object(py, item))
            .collect::<PyResult<Vec<_>>>()?
            .into_bound_py_any(py),
        Value::Map(map) => Ok(to_dict(py, map)?.into_any()),
        Value::Object(object) => match value.clone().into_map() {
            Some(map) => Ok(to_dict(py, &map)?.into_any()),
            None => to_object(py, &object.data),
        },
        _ => Ok(py.None().into_bound(py)),
    }
}
