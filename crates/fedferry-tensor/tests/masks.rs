//! Secure aggregation.

use std::sync::atomic::{AtomicU32, Ordering};

use fedferry_tensor::masks::{MaskKey, Member, Roster, Update};
use fedferry_tensor::{Average, Dtype, Error, Layout, Model, ModelWriter, Optimizer, Reducer};

const NAMES: [&str; 16] = [
    "a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m", "n", "o", "p",
];

struct Folder(tempfile::TempDir, AtomicU32);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), AtomicU32::new(0))
    }

    fn file(&self) -> std::path::PathBuf {
        self.0
            .path()
            .join(self.1.fetch_add(1, Ordering::Relaxed).to_string())
    }

    fn model(&self, tensors: &[(&str, Dtype, Vec<u8>)]) -> Model {
        let described = tensors.iter().map(|(name, dtype, bytes)| {
            (
                name.to_string(),
                *dtype,
                vec![bytes.len() as u64 * 8 / dtype.bits()],
            )
        });
        let layout = Layout::new(described, None).unwrap();
        let mut writer = ModelWriter::create(&self.file(), layout.clone()).unwrap();
        for info in layout.tensors() {
            writer
                .write(
                    &tensors
                        .iter()
                        .find(|tensor| tensor.0 == info.name)
                        .unwrap()
                        .2,
                )
                .unwrap();
        }
        writer.finish_unsynced().unwrap()
    }

    fn floats(&self, values: &[f32]) -> Model {
        self.model(&[(
            "w",
            Dtype::F32,
            values.iter().flat_map(|it| it.to_le_bytes()).collect(),
        )])
    }

    fn write(&self, average: &Average) -> Model {
        average.write(&self.file(), |_| true).unwrap()
    }

    fn plain(start: &Model, results: &[(Model, f64)]) -> Average {
        let mut average = Average::starting_from(start.clone());
        for (name, (model, weight)) in NAMES.iter().zip(results) {
            average.add(name, model.clone(), *weight);
        }
        average
    }
}

fn data(model: &Model) -> Vec<u8> {
    let mut bytes = vec![0; model.layout().data_len() as usize];
    model.read_at(0, &mut bytes).unwrap();
    bytes
}

fn values(model: &Model) -> Vec<f32> {
    data(model)
        .as_chunks()
        .0
        .iter()
        .map(|it| f32::from_le_bytes(*it))
        .collect()
}

/// Each site's roster has the context that `context` gives for it.
fn masked_within(
    range: f64,
    start: &Model,
    results: &[(Model, f64)],
    context: impl Fn(usize) -> u8,
) -> Vec<(&'static str, Model)> {
    let mut members = Vec::new();
    let mut sites = Vec::new();
    for (name, (result, weight)) in NAMES.iter().zip(results) {
        let update = Update::new(start.clone(), result.clone(), range).unwrap();
        let key = MaskKey::generate().unwrap();
        members.push(Member::new(name, *weight, key.public()).wide_if(update.is_wide()));
        sites.push((update, key));
    }
    let mask = |(at, (update, key)): (usize, (Update, _))| {
        let roster = Roster::new(members.clone(), &[context(at)]).unwrap();
        (NAMES[at], update.mask(key, &roster).unwrap())
    };
    sites.into_iter().enumerate().map(mask).collect()
}

fn secure(start: &Model, results: &[(Model, f64)]) -> Average {
    Average::of_masked(
        start.clone(),
        masked_within(16.0, start, results, |_| 0),
        16.0,
    )
    .unwrap()
}

#[test]
fn the_mean_is_within_the_bound_and_the_same_under_any_keys() {
    let folder = Folder::new();
    for count in 3..=7 {
        let mut dice = fastrand::Rng::with_seed(count as u64);
        let mut start: Vec<_> = (0..40_000).map(|_| dice.f32() - 0.5).collect();
        start[..4].copy_from_slice(&[f32::NEG_INFINITY, f32::NAN, -0.0, 0.0]);
        let mut train = || {
            let size = 10f32.powi(dice.i32(-6..2));
            let mut trained = start.clone();
            trained[3] = -16.0;
            trained[4..]
                .iter_mut()
                .for_each(|value| *value += size * (dice.f32() - 0.5));
            (folder.floats(&trained), dice.f64() * 1000.0)
        };
        let results: Vec<_> = (0..count).map(|_| train()).collect();
        let start = folder.floats(&start);
        let mean = folder.write(&secure(&start, &results));
        assert_eq!(data(&mean), data(&folder.write(&secure(&start, &results))));
        assert_eq!(data(&mean)[..12], data(&start)[..12]);
        let plain = folder.write(&Folder::plain(&start, &results));
        for (ours, plain) in values(&mean).into_iter().zip(values(&plain)).skip(3) {
            let bound = count as f32 * 2f32.powi(-26) + plain.abs() * f32::EPSILON;
            assert!((ours - plain).abs() <= bound, "{ours} {plain}");
        }
    }
}

#[test]
fn every_dtype_and_an_optimiser_give_what_the_plain_average_does() {
    let folder = Folder::new();
    let model = |step: u8| {
        let float = f32::from(step) * 3.0;
        folder.model(&[
            (
                "bf16",
                Dtype::BF16,
                half::bf16::from_f32(float).to_le_bytes().repeat(3),
            ),
            (
                "f16",
                Dtype::F16,
                half::f16::from_f32(float).to_le_bytes().into(),
            ),
            ("f64", Dtype::F64, f64::from(float).to_le_bytes().into()),
            (
                "c64",
                Dtype::C64,
                [float, -float].map(f32::to_le_bytes).concat(),
            ),
            ("u8", Dtype::U8, vec![step, step + 1, 255 - step]),
            (
                "i64",
                Dtype::I64,
                [i64::from(step) << 29, i64::MAX]
                    .map(i64::to_le_bytes)
                    .concat(),
            ),
            (
                "bool",
                Dtype::Bool,
                vec![(step > 1).into(), (step > 0).into()],
            ),
            ("f8", Dtype::F8E4M3, vec![7; 5]),
            ("empty", Dtype::F32, Vec::new()),
        ])
    };
    let start = model(0);
    // The mean step is 1.5.
    let results = [
        (model(1), 5.0),
        (model(2), 2.0),
        (model(3), 1.0),
        (model(4), 0.0),
    ];
    let both = [secure(&start, &results), Folder::plain(&start, &results)];
    assert_eq!(data(&folder.write(&both[0])), data(&folder.write(&both[1])));
    let stepped = both.map(|average| {
        let adam = Optimizer::adam(0.1, 0.9, 0.99, 0.001);
        data(
            &average
                .write_step(&adam, None, &folder.file(), &folder.file(), |_| true)
                .unwrap()
                .model,
        )
    });
    assert_eq!(stepped[0], stepped[1]);

    // Sixths are not exact in fixed point, and these means are halfway.
    let integers = |values: [i32; 2]| {
        folder.model(&[("n", Dtype::I32, values.map(i32::to_le_bytes).concat())])
    };
    let results = [
        (integers([1, 2]), 1.0),
        (integers([1, 2]), 2.0),
        (integers([0, 1]), 3.0),
    ];
    assert_eq!(
        data(&folder.write(&secure(&integers([0, 1]), &results))),
        data(&integers([0, 2]))
    );
}

#[test]
fn a_masked_update_is_noise_and_any_part_can_be_made_alone() {
    let folder = Folder::new();
    let ramp: Vec<_> = (0..100_000).map(|at| at as f32 / 1e4).collect();
    let start = folder.floats(&vec![0.0; ramp.len()]);
    let results = [1.0; 3].map(|weight| (folder.floats(&ramp), weight));
    let masked = &masked_within(16.0, &start, &results, |_| 0)[1].1;
    let all = data(masked);
    assert_eq!(all.len(), 4 * ramp.len());
    let mut counts = [0u32; 256];
    all.iter().for_each(|byte| counts[usize::from(*byte)] += 1);
    assert!(
        counts.iter().all(|count| count.abs_diff(1562) < 300),
        "{counts:?}"
    );
    for (offset, len) in [(0, 1), (3, 70_001), (65_532, 8), (399_999, 1)] {
        let mut part = vec![0; len];
        masked.read_at(offset as u64, &mut part).unwrap();
        assert_eq!(part, all[offset..][..len]);
    }
}

#[test]
fn masks_that_do_not_cancel_are_an_error() {
    let folder = Folder::new();
    let start = folder.floats(&[0.0]);
    let results = [1.0; 4].map(|weight| (folder.floats(&[1.0]), weight));
    let cause = |updates: &[(&str, Model)], range| {
        Average::of_masked(start.clone(), updates.to_vec(), range)
            .unwrap_err()
            .to_string()
    };
    let good = masked_within(16.0, &start, &results, |_| 0);
    assert!(cause(&good[1..], 16.0).contains("do not cancel"));
    assert!(
        cause(
            &masked_within(16.0, &start, &results, |at| (at == 2).into()),
            16.0
        )
        .contains("do not cancel")
    );
    assert!(cause(&good, 32.0).contains("with this range"));
    let mut median = Average::of_masked(start.clone(), good, 16.0).unwrap();
    median.set_reducer(Reducer::Median);
    assert!(median.write(&folder.file(), |_| true).is_err());
}

#[test]
fn what_does_not_fit_is_refused_by_its_tensor_and_never_by_its_value() {
    let folder = Folder::new();
    let integer = |value: i64| folder.model(&[("w", Dtype::I64, value.to_le_bytes().into())]);
    for (start, trained, words) in [
        (
            folder.floats(&[0.0]),
            folder.floats(&[16.125]),
            "more than the range of 16",
        ),
        (
            folder.floats(&[0.0]),
            folder.floats(&[f32::NAN]),
            "not finite",
        ),
        (
            folder.floats(&[f32::INFINITY]),
            folder.floats(&[1.0]),
            "not finite",
        ),
        (
            folder.floats(&[0.0]),
            folder.floats(&[0.0, 0.0]),
            "has the shape",
        ),
        (integer(0), integer((1 << 31) + 1), "2^31"),
        (integer(1 << 60), integer((1 << 60) + 1), "2^52"),
    ] {
        let error = Update::new(start, trained, 16.0).unwrap_err().to_string();
        assert!(
            error.starts_with(r#""w" "#) && error.contains(words) && !error.contains("125"),
            "{error}"
        );
    }
    assert!(Update::of_difference(folder.floats(&[100.0]), folder.floats(&[16.0]), 16.0).is_ok());
    assert!(Update::of_difference(folder.floats(&[100.0]), folder.floats(&[100.0]), 16.0).is_err());
}

#[test]
fn a_roster_needs_three_different_sites_with_weight_and_usable_keys() {
    let roster = |members: [(&str, f64, u8); 3]| {
        Roster::new(
            members
                .map(|(name, weight, key)| Member::new(name, weight, [key; 32]))
                .into(),
            b"",
        )
    };
    for (third, words) in [
        (("c", 0.0, 3), "has 2"),
        (("b", 1.0, 3), "twice"),
        (("c", 1.0, 2), "twice"),
        (("c", f64::INFINITY, 3), "not a number"),
    ] {
        let error = roster([("a", 1.0, 1), ("b", 1.0, 2), third])
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }

    // With a key of all zeros, anyone could work out the pair's secret.
    let folder = Folder::new();
    let key = MaskKey::generate().unwrap();
    let members = [("a", key.public()), ("b", [0; 32]), ("c", [9; 32])]
        .map(|(name, key)| Member::new(name, 1.0, key));
    let update = Update::new(folder.floats(&[0.0]), folder.floats(&[1.0]), 16.0).unwrap();
    let error = update
        .mask(key, &Roster::new(members.into(), b"").unwrap())
        .unwrap_err();
    assert!(error.to_string().contains("not usable"), "{error}");
}

#[test]
fn an_update_whose_file_has_changed_is_not_masked_again() {
    let folder = Folder::new();
    let start = folder.floats(&[0.0]);
    let file = folder.file();
    let results = [1.0; 3].map(|weight| (folder.floats(&[1.0]).save(&file).unwrap(), weight));
    let masked = &masked_within(16.0, &start, &results, |_| 0)[2].1;
    assert!(masked.read("w").is_ok());
    std::fs::File::open(file)
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    assert!(matches!(masked.read("w"), Err(Error::Read { .. })));
}

#[test]
fn small_steps_move_a_tensor_of_any_size_as_far_as_in_the_plain_mean() {
    let folder = Folder::new();
    let small_sites = [(0.0, 100_000.0), (1e-5, 50.0), (1e-5, 50.0), (1e-5, 50.0)];
    for (steps, range) in [
        (&[(1e-7, 1.0); 16][..], 16.0),
        (&small_sites, 16.0),
        (&small_sites, 1e7),
        (&[(1e-5, 1.0); 3], 1e4),
        (&[(1e-9, 1.0); 3], 16.0),
    ] {
        for size in [1, 8192, 8193, 50_000] {
            let start = folder.floats(&vec![0.0; size]);
            let train = |(step, weight): &(f32, f64)| (folder.floats(&vec![*step; size]), *weight);
            let results: Vec<_> = steps.iter().map(train).collect();
            let moved = |average: Average| {
                let values = values(&folder.write(&average)).into_iter();
                values.map(f64::from).sum::<f64>()
            };
            let masked = masked_within(range, &start, &results, |_| 0);
            let secure = moved(Average::of_masked(start.clone(), masked, range).unwrap());
            let plain = moved(Folder::plain(&start, &results));
            assert!(
                (secure / plain - 1.0).abs() < 0.01,
                "{steps:?} {range} {size}: {secure} {plain}"
            );
        }
    }
}

#[test]
fn one_large_change_makes_every_update_wide() {
    let folder = Folder::new();
    let model = |value| folder.floats(&[value; 10_000]);
    let results = [900.0, 0.0, 0.0].map(|value| (model(value), 1.0));
    let masked = masked_within(1e4, &model(0.0), &results, |_| 0);
    assert_eq!(masked[2].1.layout().data_len(), 80_000);
    let mean = folder.write(&Average::of_masked(model(0.0), masked, 1e4).unwrap());
    assert_eq!(values(&mean), [300.0; 10_000]);

    let keys = [(); 3].map(|()| MaskKey::generate().unwrap());
    let members = (0..3).map(|at| Member::new(NAMES[at], 1.0, keys[at].public()));
    let unaware = Roster::new(members.collect(), b"").unwrap();
    let [key, ..] = keys;
    let update = Update::new(model(0.0), model(900.0), 1e4).unwrap();
    assert!(update.mask(key, &unaware).is_err());
}
