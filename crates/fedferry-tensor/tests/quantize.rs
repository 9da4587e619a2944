//! Changes in a few bits.

use std::path::Path;

use fedferry_tensor::{Bits, Dtype, Layout, Model, ModelWriter, Quantized, Rounding};
use half::{bf16, f16};

const FLOATS: [Dtype; 4] = [Dtype::F64, Dtype::F32, Dtype::F16, Dtype::BF16];

fn encode(dtype: Dtype, value: f64) -> Vec<u8> {
    match dtype {
        Dtype::F64 => value.to_le_bytes().into(),
        Dtype::F32 => (value as f32).to_le_bytes().into(),
        Dtype::F16 => f16::from_f64(value).to_le_bytes().into(),
        Dtype::BF16 => bf16::from_f64(value).to_le_bytes().into(),
        _ => (value as i64).to_le_bytes().into(),
    }
}

fn values(model: &Model, name: &str) -> Vec<f64> {
    let dtype = model.layout().tensor(name).unwrap().dtype;
    let decode = |bytes: &[u8]| match dtype {
        Dtype::F64 => f64::from_le_bytes(bytes.try_into().unwrap()),
        Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
    };
    model
        .read(name)
        .unwrap()
        .chunks(dtype.bits() as usize / 8)
        .map(decode)
        .collect()
}

/// `w` has the values. Before it, so that its groups do not start with it, are a vector and some integers.
fn model(path: &Path, dtype: Dtype, values: &[f64]) -> Model {
    let tensors = [
        ("count".into(), Dtype::I64, vec![1, 3]),
        ("norm".into(), dtype, vec![3]),
        ("w".into(), dtype, vec![1, values.len() as u64]),
    ];
    let mut writer = ModelWriter::create(path, Layout::new(tensors, None).unwrap()).unwrap();
    let counts = values[..3]
        .iter()
        .flat_map(|value| encode(Dtype::I64, value * 1000.0));
    let floats = values[..3]
        .iter()
        .chain(values)
        .flat_map(|value| encode(dtype, *value));
    writer
        .write(&counts.chain(floats).collect::<Vec<_>>())
        .unwrap();
    writer.finish_unsynced().unwrap()
}

#[test]
fn each_value_is_within_half_a_step_and_nothing_is_lost_over_the_rounds() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let mut dice = fastrand::Rng::with_seed(1);
    for (dtype, precision) in FLOATS.into_iter().zip([1e-15, 1e-7, 1e-3, 8e-3]) {
        for (bits, steps) in [(Bits::Four, 7.0), (Bits::Eight, 100.0)] {
            let mut start = model(&path("model"), dtype, &[0.25; 1000]);
            let (mut carried, mut sum) = (None::<Model>, vec![0.25; 1000]);
            for _ in 0..10 {
                let before = values(&start, "w");
                let moved: Vec<_> = before
                    .iter()
                    .map(|value| value + 0.1 * (dice.f64() - 0.5))
                    .collect();
                let trained = model(&path("trained"), dtype, &moved);
                for (sum, (new, old)) in sum
                    .iter_mut()
                    .zip(values(&trained, "w").iter().zip(&before))
                {
                    *sum += new - old;
                }
                let quantized = Quantized::new(&trained, &start, carried.as_ref(), bits).unwrap();
                for exact in ["count", "norm"] {
                    assert_eq!(
                        quantized.model.read(exact).unwrap(),
                        trained.read(exact).unwrap()
                    );
                }
                start = quantized.model.save_unsynced(&path("model")).unwrap();
                let error = quantized.error.save_unsynced(&path("error")).unwrap();
                let errors = values(&error, "w");
                // At 8 bits the steps are finer than a bf16.
                let is_rounded = errors.iter().any(|error| error.abs() > 0.01 / steps);
                assert!(is_rounded || (dtype, bits) == (Dtype::BF16, Bits::Eight));
                for (sum, (value, error)) in sum.iter().zip(values(&start, "w").iter().zip(errors))
                {
                    assert!(
                        error.abs() < 0.03 / steps + precision,
                        "{dtype} {bits:?}: {error}"
                    );
                    assert!((value + error - sum).abs() < 1e-8, "{dtype} {bits:?}");
                }
                carried = Some(error);
            }
        }
    }
}

#[test]
fn the_steps_are_known() {
    let folder = tempfile::tempdir().unwrap();
    let start = model(&folder.path().join("start"), Dtype::F32, &[1.0; 5]);
    let trained = model(
        &folder.path().join("trained"),
        Dtype::F32,
        &[8.0, 1.5, 2.5, -1.25, 1.0],
    );
    let quantized = Quantized::new(&trained, &start, None, Bits::Four).unwrap();
    assert_eq!(values(&quantized.model, "w"), [8.0, 1.0, 3.0, -1.0, 1.0]);
    assert_eq!(values(&quantized.error, "w"), [0.0, 0.5, -0.5, -0.25, 0.0]);
}

#[test]
fn values_that_are_not_finite_and_those_that_would_overflow_stay_exact() {
    let folder = tempfile::tempdir().unwrap();
    let infinity = f64::INFINITY;
    for (start, trained, expected) in [
        (
            [-infinity, -0.0, 0.0, 0.0],
            [-infinity, -0.0, 7.0, 0.25],
            Some([-infinity, -0.0, 7.0, 0.0]),
        ),
        ([0.0; 4], [infinity, 0.0, 7.0, 0.25], None),
        ([0.0; 4], [f64::NAN, 0.0, 7.0, 0.25], None),
        ([infinity, 0.0, 0.0, 0.0], [1.0, 0.0, 7.0, 0.25], None),
        (
            [65_000.0, 0.0, 0.0, 0.0],
            [65_504.0, 0.0, 7000.0, 0.25],
            None,
        ),
    ] {
        let write =
            |name: &str, values: &[f64]| model(&folder.path().join(name), Dtype::F16, values);
        let quantized = Quantized::new(
            &write("trained", &trained),
            &write("start", &start),
            None,
            Bits::Four,
        )
        .unwrap();
        let wanted = write("expected", &expected.unwrap_or(trained));
        assert_eq!(
            quantized.model.read("w").unwrap(),
            wanted.read("w").unwrap(),
            "{trained:?}"
        );
        assert!(
            values(&quantized.error, "w")
                .iter()
                .all(|error| error.is_finite())
        );
    }
}

#[test]
fn only_the_largest_changes_move_each_by_one_of_two_sizes() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let large = |name, dtype, first: &[f64]| {
        let mut values = first.to_vec();
        values.resize(3 * 4096, 0.0);
        model(&path(name), dtype, &values)
    };
    let [one, four] = [1.0, 4.0].map(|count| Rounding::Largest(count / 4096.0));
    for dtype in FLOATS {
        let start = large("start", dtype, &[]);
        let changes = [0.5, -9.0, 1.0, 7.0, -3.0, 0.0, 1.0, -1.0];
        let trained = large("trained", dtype, &changes);
        let first = Quantized::new(&trained, &start, None, four).unwrap();
        let moved = [0.0, -8.0, 2.0, 8.0, -2.0, 0.0, 0.0, 0.0];
        assert_eq!(values(&first.model, "w")[..8], moved);
        let left = [0.5, -1.0, -1.0, -1.0, -1.0, 0.0, 1.0, -1.0];
        assert_eq!(values(&first.error, "w")[..8], left);
        assert_eq!(values(&first.model, "norm"), changes[..3]);

        let second = Quantized::new(&start, &start, Some(&first.error), one).unwrap();
        assert_eq!(
            values(&second.model, "w")[..8],
            [0.0, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]
        );

        let broken = large("trained", dtype, &[0.5, 1.0, 2.0, f64::INFINITY, 3.0]);
        let exact = Quantized::new(&broken, &start, None, one).unwrap();
        assert_eq!(values(&exact.model, "w"), values(&broken, "w"));

        let zeros = model(&path("zeros"), dtype, &[0.0; 8]);
        let small = model(&path("small"), dtype, &changes);
        let exact = Quantized::new(&small, &zeros, None, one).unwrap();
        assert_eq!(values(&exact.model, "w"), changes);
        for share in [0.0, 1.5, f64::NAN] {
            assert!(Quantized::new(&start, &start, None, Rounding::Largest(share)).is_err());
        }
    }
}

#[test]
fn any_range_of_bytes_reads_as_in_the_whole() {
    let folder = tempfile::tempdir().unwrap();
    let mut dice = fastrand::Rng::with_seed(2);
    let roundings = [Bits::Four.into(), Rounding::Largest(0.03)].into_iter();
    for (dtype, rounding) in roundings.flat_map(|it| FLOATS.map(|dtype| (dtype, it))) {
        let [start, trained] = ["start", "trained"].map(|name| {
            let values: Vec<_> = (0..9000).map(|_| dice.f64()).collect();
            model(&folder.path().join(name), dtype, &values)
        });
        let quantized = Quantized::new(&trained, &start, None, rounding).unwrap();
        for model in [quantized.model, quantized.error] {
            let mut whole = vec![0; model.layout().data_len() as usize];
            model.read_at(0, &mut whole).unwrap();
            for _ in 0..20 {
                let from = dice.usize(..whole.len());
                let mut part = vec![0; dice.usize(..=whole.len() - from)];
                model.read_at(from as u64, &mut part).unwrap();
                assert_eq!(part, whole[from..][..part.len()]);
            }
        }
    }
}

#[test]
fn another_models_tensors_or_error_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [short, long] = [3, 4].map(|len| {
        model(
            &folder.path().join(len.to_string()),
            Dtype::F32,
            &vec![0.0; len],
        )
    });
    let error = Quantized::new(&long, &long, None, Bits::Eight)
        .unwrap()
        .error;
    assert!(Quantized::new(&long, &short, None, Bits::Eight).is_err());
    assert!(Quantized::new(&short, &short, Some(&error), Bits::Eight).is_err());
}
