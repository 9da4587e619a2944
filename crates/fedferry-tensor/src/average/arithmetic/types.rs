//! Which tensors go together, and the type of what they give.

use crate::{Dtype, Error, Layout, Model, mismatch};

const FIRST: &str = "the first model";

/// The narrowest float of at least 32 bits that holds the values of `dtype`.
fn promoted(dtype: Dtype) -> Option<Dtype> {
    use Dtype::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    match dtype {
        Bool | I8 | U8 | I16 | U16 | F16 | BF16 | F32 => Some(F32),
        I32 | U32 | I64 | U64 | F64 => Some(F64),
        _ => None,
    }
}

/// Returns its promoted type.
pub(super) fn check_is_number(name: &str, dtype: Dtype) -> Result<Dtype, Error> {
    promoted(dtype).ok_or_else(|| {
        Error::Invalid(format!(
            "{name:?} has {dtype} values, which arithmetic cannot use; select the other tensors"
        ))
    })
}

/// The layout of a result of these operands, with the metadata of the first.
pub(super) fn common_layout(operands: &[Model]) -> Result<Layout, Error> {
    let layouts: Vec<_> = operands.iter().map(Model::layout).collect();
    let first = *layouts
        .first()
        .ok_or_else(|| Error::Invalid("there is no model to work on".into()))?;
    for other in &layouts[1..] {
        check_same_tensors(first, other)?;
    }
    let mut described = Vec::new();
    for tensor in first.tensors() {
        let mut dtype = Dtype::F32;
        for layout in &layouts {
            let theirs = layout.known_tensor(&tensor.name)?.dtype;
            if check_is_number(&tensor.name, theirs)? == Dtype::F64 {
                dtype = Dtype::F64;
            }
        }
        described.push((tensor.name.clone(), dtype, tensor.shape.clone()));
    }
    Layout::new(described, first.metadata().cloned())
}

fn check_same_tensors(first: &Layout, other: &Layout) -> Result<(), Error> {
    for (these, those) in [(first, other), (other, first)] {
        let mut tensors = these.tensors().iter();
        if let Some(alone) = tensors.find(|tensor| those.tensor(&tensor.name).is_none()) {
            return Err(Error::Invalid(format!(
                "the models must have the same tensors, and not all have {:?} {}",
                alone.name,
                mismatch::describe(other, first, FIRST)
            )));
        }
    }
    for has in other.tensors() {
        let want = first.known_tensor(&has.name)?;
        if has.shape != want.shape {
            return Err(Error::Invalid(mismatch::of_tensor(has, want, FIRST)));
        }
    }
    Ok(())
}
