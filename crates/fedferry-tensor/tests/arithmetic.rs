//! Arithmetic on whole models.

use fedferry_tensor::{Dtype, Error, Layout, Model, ModelWriter, Operation};
use half::f16;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn model(dtype: Dtype, bytes: Vec<u8>) -> Model {
    let shape = vec![bytes.len() as u64 * 8 / dtype.bits()];
    let layout = Layout::new([("w".into(), dtype, shape)], None).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut writer = ModelWriter::create(&folder.path().join("model"), layout).unwrap();
    writer.write(&bytes).unwrap();
    writer.finish_unsynced().unwrap()
}

fn floats(values: &[f32]) -> Model {
    let bytes = values.iter().flat_map(|it| it.to_le_bytes());
    model(Dtype::F32, bytes.collect())
}

fn values(model: Result<Model, Error>) -> Result<Vec<f32>, Error> {
    let bytes = model?.read("w")?;
    let values = bytes.as_chunks().0.iter();
    Ok(values.map(|it| f32::from_le_bytes(*it)).collect())
}

fn divided(a: &Model, by: f64) -> Result<Model, Error> {
    Model::calculate(a, Operation::Divide, by)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// The longer ones span several blocks.
    #[test]
    fn a_formula_rounds_as_its_steps_do_one_by_one(len in 1..400_000usize, scale in -9.0..9.0f32) {
        let a: Vec<_> = (0..len).map(|i| scale * (i % 977) as f32).collect();
        let b: Vec<_> = (0..len).map(|i| 1.0 / (1 + i % 31) as f32).collect();
        let (x, y) = (floats(&a), floats(&b));
        let product = Model::calculate(&x, Operation::Multiply, &y)?;
        let formula = Model::calculate(&y.sqrt()?, Operation::Subtract, &product);
        let wanted: Vec<_> = a.iter().zip(&b).map(|(a, b)| b.sqrt() - a * b).collect();
        prop_assert!(values(formula)? == wanted);

        let dot: f64 = a.iter().zip(&b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum();
        prop_assert!((x.dot(&y)? - dot).abs() <= 1e-10 * dot.abs());
    }
}

#[test]
fn narrow_types_are_widened_and_a_value_that_a_type_cannot_hold_is_an_error() {
    let halves = model(Dtype::F16, f16::ONE.to_le_bytes().into());
    assert_eq!(values(divided(&halves, 3.0)).unwrap(), [1.0 / 3.0]);
    let count = model(Dtype::I64, ((1i64 << 40) + 1).to_le_bytes().into());
    assert_eq!(
        divided(&count, 2.0).unwrap().read("w").unwrap(),
        (2f64.powi(39) + 0.5).to_le_bytes()
    );
    assert!(values(floats(&[70_000.0]).with_types_of(halves.layout())).is_err());
}

#[test]
fn no_calculation_makes_a_nan_or_an_infinity_but_a_mask_stays() {
    assert!(values(divided(&floats(&[1.0]), 0.0)).is_err());
    assert!(values(floats(&[-1.0]).sqrt()).is_err());
    let masked = floats(&[f32::NEG_INFINITY, 4.0]);
    assert_eq!(
        values(divided(&masked, 2.0)).unwrap(),
        [f32::NEG_INFINITY, 2.0]
    );
    assert!(masked.dot(&floats(&[1.0])).is_err());
}
