//! Arithmetic on models. A result has no file: its values are made as they are read, so a whole expression takes one
//! pass over its operands, a few thousand values at a time.

mod elementwise;
mod reduce;
mod types;

use std::fmt;

use crate::{Dtype, Error, Layout, Model, TensorInfo};
use elementwise::Rule;

/// What [`Model::calculate`] does with each pair of values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// `+`
    Add,
    /// `-`. Equal values give 0, even infinities, which masks hold.
    Subtract,
    /// `*`
    Multiply,
    /// `/`
    Divide,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Add => "an addition",
            Self::Subtract => "a subtraction",
            Self::Multiply => "a multiplication",
            Self::Divide => "a division",
        })
    }
}

/// One side of an [`Operation`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Operand {
    /// Its tensors are matched with those of the other side by name.
    Model(Model),
    /// It goes with every value of the other side.
    Number(f64),
}

impl From<&Model> for Operand {
    fn from(model: &Model) -> Self {
        Self::Model(model.clone())
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl Model {
    /// `left` and `right`, value by value. Two models must have the same names and shapes.
    ///
    /// Each value is worked out in `f64` and rounded once, to the type that [`promoted`](Self::promoted) gives. So
    /// saving a result never changes it. Reading fails at a NaN or an infinity that was in no operand.
    pub fn calculate(
        left: impl Into<Operand>,
        operation: Operation,
        right: impl Into<Operand>,
    ) -> Result<Self, Error> {
        let (rule, operands) = match (left.into(), right.into()) {
            (Operand::Model(left), Operand::Model(right)) => {
                (Rule::Pair(operation), vec![left, right])
            }
            (Operand::Model(left), Operand::Number(right)) => {
                (Rule::NumberAfter(operation, finite(right)?), vec![left])
            }
            (Operand::Number(left), Operand::Model(right)) => {
                (Rule::NumberBefore(finite(left)?, operation), vec![right])
            }
            (Operand::Number(_), Operand::Number(_)) => {
                return Err(Error::Invalid("one operand must be a model".into()));
            }
        };
        if matches!(rule, Rule::NumberAfter(Operation::Divide, 0.0)) {
            return Err(Error::Invalid("a model cannot be divided by 0".into()));
        }
        Ok(rule.apply(types::common_layout(&operands)?, operands))
    }

    /// The square root of each value, as [`calculate`](Self::calculate) would give it.
    pub fn sqrt(&self) -> Result<Self, Error> {
        let operands = vec![self.clone()];
        Ok(Rule::SquareRoot.apply(types::common_layout(&operands)?, operands))
    }

    /// The sum of the models, each times its number, added in this order and rounded once.
    pub fn weighted_sum(terms: impl IntoIterator<Item = (Self, f64)>) -> Result<Self, Error> {
        let (operands, weights): (Vec<_>, Vec<_>) = terms.into_iter().unzip();
        let weights = weights.into_iter().map(finite).collect::<Result<_, _>>()?;
        Ok(Rule::Sum(weights).apply(types::common_layout(&operands)?, operands))
    }

    /// A model with this layout, whose bytes are all 0.
    pub fn zeros(layout: Layout) -> Self {
        elementwise::zeros(layout)
    }

    /// Zeros with its names and shapes, in the types that arithmetic on it would give.
    pub fn zeros_like(&self) -> Result<Self, Error> {
        types::common_layout(std::slice::from_ref(self)).map(Self::zeros)
    }

    /// Models with the same names and shapes, in the types that arithmetic on them all would give: `f64` where any has
    /// that or integers of more than 16 bits, and otherwise `f32`.
    pub fn promoted(models: &[Self]) -> Result<Vec<Self>, Error> {
        let common = types::common_layout(models)?;
        let promote = |model: &Self| model.with_types_of(&common);
        models.iter().map(promote).collect()
    }

    /// Its values in the types that `other` has under the same names, rounded to the nearest. Other tensors stay as they
    /// are. Reading fails at a value that its new type cannot hold.
    pub fn with_types_of(&self, other: &Layout) -> Result<Self, Error> {
        self.converted(|tensor| other.tensor(&tensor.name).map(|theirs| theirs.dtype))
    }

    /// The same values, with each `f16` and `bf16` tensor as `f32`.
    pub fn widened(&self) -> Result<Self, Error> {
        self.converted(|tensor| tensor.dtype.is_half().then_some(Dtype::F32))?
            .aligned()
    }

    /// This, which was trained from `rounded`, plus what the 16-bit tensors of that had left out of `exact`. Without
    /// it, steps that are too small for 16 bits would never add up.
    pub fn with_remainder(&self, exact: &Self, rounded: &Self) -> Result<Self, Error> {
        let has_lost = |tensor: &TensorInfo| {
            let dtype = |model: &Self| Some(model.layout().tensor(&tensor.name)?.dtype);
            dtype(rounded).is_some_and(Dtype::is_half) && dtype(exact) != dtype(rounded)
        };
        if !self.layout().tensors().iter().any(has_lost) {
            return Ok(self.clone());
        }
        let operands = [self, exact, rounded].map(|model| model.select(has_lost));
        let operands = operands.into_iter().collect::<Result<Vec<_>, _>>()?;
        self.overlay(&Rule::Remainder.apply(types::common_layout(&operands)?, operands))
    }

    /// `new_type` gives `None` for a tensor that is to stay.
    fn converted(&self, new_type: impl Fn(&TensorInfo) -> Option<Dtype>) -> Result<Self, Error> {
        let mut described = Vec::new();
        for tensor in self.layout().tensors() {
            if let Some(dtype) = new_type(tensor).filter(|dtype| *dtype != tensor.dtype) {
                types::check_is_number(&tensor.name, tensor.dtype)?;
                types::check_is_number(&tensor.name, dtype)?;
                described.push((tensor.name.clone(), dtype, tensor.shape.clone()));
            }
        }
        if described.is_empty() {
            return Ok(self.clone());
        }
        self.overlay(&Rule::Conversion.apply(Layout::new(described, None)?, vec![self.clone()]))
    }
}

fn finite(number: f64) -> Result<f64, Error> {
    if number.is_finite() {
        return Ok(number);
    }
    Err(Error::Invalid(format!(
        "a model can be combined only with a finite number, not with {number}"
    )))
}
