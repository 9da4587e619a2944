//! A model as a workflow holds it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::link::{Held, Link, unexpected};
use super::wire::{ArrayInfo, Call, Operator, PIECE, Reply, Term};
use crate::Error;

/// Tensors on the coordinator's disk, which it keeps while any clone of this lives. They never change.
#[derive(Clone)]
pub struct Handle(Arc<Held>);

/// The other side of a calculation with a [`Handle`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// It must have the same names and shapes.
    Model(&'a Handle),
    /// It goes with every value.
    Number(f64),
}

impl<'a> From<&'a Handle> for Operand<'a> {
    fn from(model: &'a Handle) -> Self {
        Self::Model(model)
    }
}

impl From<f64> for Operand<'_> {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<Operand<'_>> for Term {
    fn from(operand: Operand<'_>) -> Self {
        match operand {
            Operand::Model(model) => Self::Model(model.number()),
            Operand::Number(number) => Self::Number(number),
        }
    }
}

/// One whole tensor, in memory.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Array {
    /// Its name.
    pub name: String,
    /// What safetensors calls its type, such as `F32`.
    pub dtype: String,
    /// Its dimensions.
    pub shape: Vec<u64>,
    /// Its values, little-endian and row-major.
    pub data: Vec<u8>,
}

impl Array {
    /// One with these fields.
    pub fn new(name: &str, dtype: &str, shape: Vec<u64>, data: Vec<u8>) -> Self {
        Self {
            name: name.into(),
            dtype: dtype.into(),
            shape,
            data,
        }
    }
}

impl From<&Array> for ArrayInfo {
    fn from(array: &Array) -> Self {
        Self {
            name: array.name.clone(),
            dtype: array.dtype.clone(),
            shape: array.shape.clone(),
            bytes: array.data.len() as u64,
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({})", self.number())
    }
}

impl Handle {
    pub(super) fn new(link: &Arc<Link>, number: u64) -> Self {
        let link = link.clone();
        Self(Arc::new(Held { link, number }))
    }

    pub(super) fn in_reply(link: &Arc<Link>, reply: Reply) -> Result<Self, Error> {
        match reply {
            Reply::Handle(number) => Ok(Self::new(link, number)),
            _ => Err(unexpected()),
        }
    }

    pub(super) fn number(&self) -> u64 {
        self.0.number
    }

    fn model_from(&self, call: Call) -> Result<Self, Error> {
        Self::in_reply(&self.0.link, self.0.link.call(call)?)
    }

    fn number_from(&self, call: Call) -> Result<f64, Error> {
        match self.0.link.call(call)? {
            Reply::Number(number) => Ok(number),
            _ => Err(unexpected()),
        }
    }

    /// This and `right`, value by value, in `f32` at least.
    pub fn calculate<'a>(
        &self,
        operator: Operator,
        right: impl Into<Operand<'a>>,
    ) -> Result<Self, Error> {
        let left = Term::Model(self.number());
        self.model_from(Call::Calculate(left, operator, right.into().into()))
    }

    /// As [`calculate`](Self::calculate), with a number on the left.
    pub fn calculate_after(&self, left: f64, operator: Operator) -> Result<Self, Error> {
        let right = Term::Model(self.number());
        self.model_from(Call::Calculate(Term::Number(left), operator, right))
    }

    /// The square root of each value.
    pub fn sqrt(&self) -> Result<Self, Error> {
        self.model_from(Call::SquareRoot(self.number()))
    }

    /// Zeros with its names and shapes.
    pub fn zeros_like(&self) -> Result<Self, Error> {
        self.model_from(Call::ZerosLike(self.number()))
    }

    /// The tensors whose whole names match any of these patterns, in which `*` stands for any text.
    pub fn select(&self, patterns: Vec<String>) -> Result<Self, Error> {
        self.model_from(Call::Select(self.number(), patterns))
    }

    /// The Euclidean length of all its values together.
    pub fn norm(&self) -> Result<f64, Error> {
        self.number_from(Call::Norm(self.number()))
    }

    /// The sum of the products of its values with those of `other`.
    pub fn dot(&self, other: &Self) -> Result<f64, Error> {
        self.number_from(Call::Dot(self.number(), other.number()))
    }

    /// All its tensors. The coordinator keeps them as long as the job's output folder, to give them again when the job
    /// goes on.
    pub fn to_arrays(&self) -> Result<Vec<Array>, Error> {
        let mut turn = self.0.link.turn()?;
        let (Reply::Arrays(listed), _) = turn.call(Call::Open(self.number()), Bytes::new())? else {
            return Err(unexpected());
        };
        let mut arrays = Vec::new();
        for info in listed {
            let mut data = Vec::with_capacity(info.bytes as usize);
            for done in (0..info.bytes).step_by(PIECE as usize) {
                let call = Call::Read(PIECE.min(info.bytes - done));
                data.extend(turn.call(call, Bytes::new())?.1);
            }
            arrays.push(Array::new(&info.name, &info.dtype, info.shape, data));
        }
        Ok(arrays)
    }
}
