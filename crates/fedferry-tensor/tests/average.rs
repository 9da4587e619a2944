//! The rules of an average inside a job, and rounding.

use fedferry_tensor::{Average, Dtype, Error, Layout, Model, ModelWriter, Optimizer, Reducer};
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const INF: f32 = f32::INFINITY;

/// A model of one-dimensional tensors, whose file is gone already.
fn model(dtype: Dtype, tensors: &[(&str, Vec<u8>)]) -> Model {
    let shapes = tensors.iter().map(|(name, data)| {
        (
            name.to_string(),
            dtype,
            vec![data.len() as u64 * 8 / dtype.bits()],
        )
    });
    let (layout, folder) = (
        Layout::new(shapes, None).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let mut writer = ModelWriter::create(&folder.path().join("model"), layout).unwrap();
    tensors
        .iter()
        .for_each(|(_, data)| writer.write(data).unwrap());
    writer.finish_unsynced().unwrap()
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

fn floats(values: &[f32]) -> Model {
    model(Dtype::F32, &[("w", bytes(values))])
}

fn mean(mut average: Average, inputs: [(Model, f64); 2]) -> Result<Vec<u8>, Error> {
    ["a", "b"]
        .into_iter()
        .zip(inputs)
        .for_each(|(name, (model, weight))| average.add(name, model, weight));
    average
        .write(&tempfile::tempdir().unwrap().path().join("mean"), |_| true)?
        .read("w")
}

#[test]
fn an_infinity_passes_only_where_the_starting_model_has_it() {
    let in_job = |start, a, b| {
        mean(
            Average::starting_from(floats(&[0.0, start])),
            [(floats(&[1.0, a]), 1.0), (floats(&[3.0, b]), 1.0)],
        )
    };
    assert_eq!(in_job(-INF, -INF, -INF).unwrap(), bytes(&[2.0, -INF]));
    assert_eq!(
        in_job(0.0, INF, INF).unwrap_err().to_string(),
        r#"a is refused: value 1 of "w" is inf, which is not finite"#
    );
    assert!(matches!(in_job(-INF, -INF, 0.0), Err(Error::Refused { input, .. }) if input == "b"));
    assert_eq!(
        mean(
            Average::new(),
            [(floats(&[INF]), 1.0), (floats(&[INF]), 2.0)]
        )
        .unwrap(),
        bytes(&[INF])
    );
}

#[test]
fn a_difference_is_added_to_the_starting_model_across_blocks() {
    let ramp = |add: f32| {
        (0..50_000)
            .map(|index| index as f32 + add)
            .chain([-INF])
            .collect::<Vec<_>>()
    };
    let mut average = Average::starting_from(floats(&ramp(0.0)));
    average.add_difference("0", floats(&[vec![8.0; 50_000], vec![0.0]].concat()), 2.0);
    assert!(
        mean(
            average,
            [(floats(&ramp(1.0)), 1.0), (floats(&ramp(3.0)), 1.0)]
        )
        .unwrap()
            == bytes(&ramp(5.0))
    );
}

#[test]
fn an_extra_tensor_is_dropped_only_if_it_is_tied() {
    let with_head = |head| {
        model(
            Dtype::F32,
            &[("head", bytes(&[head])), ("w", bytes(&[3.0]))],
        )
    };
    let in_job = |b| {
        mean(
            Average::starting_from(floats(&[0.0])),
            [(floats(&[1.0]), 1.0), (b, 1.0)],
        )
    };
    assert_eq!(in_job(with_head(3.0)).unwrap(), bytes(&[2.0]));
    assert_eq!(
        in_job(with_head(4.0)).unwrap_err().to_string(),
        r#"b is refused: it has the tensor "head", which the starting model lacks (names only in the starting model: 0, only in this: 1)"#
    );
}

#[test]
fn what_cannot_be_added_must_agree_and_weights_must_make_sense() {
    let of = |dtype, a: &[u8], b: &[u8]| {
        mean(
            Average::new(),
            [a, b].map(|data| (model(dtype, &[("w", data.into())]), 1.0)),
        )
    };
    assert_eq!(of(Dtype::F8E4M3, &[1, 2], &[1, 2]).unwrap(), [1, 2]);
    assert!(
        of(Dtype::F8E4M3, &[1, 2], &[1, 3])
            .unwrap_err()
            .to_string()
            .contains("F8_E4M3 values cannot be added")
    );
    let beyond_f64 = (i64::MAX - 2).to_le_bytes();
    assert_eq!(
        of(Dtype::I64, &beyond_f64, &beyond_f64).unwrap(),
        beyond_f64
    );
    for weights in [
        [0.0, 0.0],
        [-1.0, 2.0],
        [f64::NAN, 1.0],
        [f64::MAX, f64::MAX],
    ] {
        assert!(
            mean(
                Average::new(),
                weights.map(|weight| (floats(&[1.0]), weight))
            )
            .unwrap_err()
            .to_string()
            .contains("weight")
        );
    }
}

#[test]
fn inputs_are_summed_in_the_order_of_their_names_however_they_were_added() {
    // In an f64, 1e16 + 1 is 1e16. So the 1 is lost unless it is added last.
    let mean_of = |inputs: [(&str, f64); 3]| {
        let mut average = Average::new();
        for (name, value) in inputs {
            average.add(
                name,
                model(Dtype::F64, &[("w", value.to_le_bytes().into())]),
                1.0,
            );
        }
        let mean = average
            .write(&tempfile::tempdir().unwrap().path().join("mean"), |_| true)
            .unwrap();
        f64::from_le_bytes(mean.read("w").unwrap().try_into().unwrap())
    };
    assert_eq!(mean_of([("a", 1e16), ("c", -1e16), ("b", 1.0)]), 0.0);
    assert_eq!(mean_of([("c", 1.0), ("b", -1e16), ("a", 1e16)]), 1.0 / 3.0);
    assert_eq!(mean_of([("a", 1e16), ("b", -1e16), ("c", 1.0)]), 1.0 / 3.0);
}

#[test]
fn in_a_job_the_input_that_spoils_an_average_is_refused() {
    let refusal = |dtype, [start, a, b]: [&[u8]; 3], b_is_difference| {
        let of = |data: &[u8]| model(dtype, &[("w", data.into())]);
        let mut average = Average::starting_from(of(start));
        average.add("a", of(a), 3.0);
        let add = if b_is_difference {
            Average::add_difference
        } else {
            Average::add
        };
        add(&mut average, "b", of(b), 2.0);
        average.add("c", of(a), 1.0);
        match average.write(&tempfile::tempdir().unwrap().path().join("mean"), |_| true) {
            Err(Error::Refused { input, cause, .. }) => format!("{input}: {cause}"),
            Err(Error::Invalid(cause)) => format!("nobody: {cause}"),
            other => panic!("{other:?}"),
        }
    };
    let [one, huge] = [1.0, -1e308f64].map(f64::to_le_bytes);
    assert_eq!(
        refusal(Dtype::F64, [&one, &one, &huge], false),
        r#"b: the average of value 0 of "w" is too large for F64"#
    );
    let large = f16::MAX.to_le_bytes();
    assert!(
        refusal(Dtype::F16, [&large, &large, &large], true)
            .starts_with("b: the average of value 0")
    );
    for (b, is_difference) in [([1, 3], false), ([0, 1], true)] {
        assert!(
            refusal(Dtype::F8E4M3, [&[1, 2], &[1, 2], &b], is_difference)
                .starts_with(r#"b: "w" differs"#)
        );
    }
    // Refusing one after another would leave the last as the whole average.
    assert!(refusal(Dtype::F8E4M3, [&[1, 2], &[1, 3], &[1, 4]], false).starts_with("nobody: "));
}

#[test]
fn a_prefix_on_every_name_is_named_with_its_remedy() {
    let named = |prefix: &str| {
        let names = ["a.weight", "b.weight"].map(|name| format!("{prefix}{name}"));
        model(Dtype::U8, &[(&names[0], vec![1]), (&names[1], vec![2])])
    };
    for (start, result, words) in [
        (
            "",
            "module.",
            r#"2, only in this: 2); its names have the prefix "module.", so remove"#,
        ),
        ("", "_orig_mod.module.", r#"the prefix "_orig_mod.module.""#),
        ("model.", "", r#"its names lack the prefix "model.""#),
    ] {
        let mut average = Average::starting_from(named(start));
        average.add("a", named(result), 1.0);
        let error = average
            .write(&tempfile::tempdir().unwrap().path().join("mean"), |_| true)
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_difference_is_exact_and_what_cannot_be_subtracted_is_named() {
    let less = |new: (Dtype, Vec<u8>), old: (Dtype, Vec<u8>)| {
        let [new, old] = [new, old].map(|(dtype, data)| model(dtype, &[("w", data)]));
        let difference = new.write_difference(
            &old,
            &tempfile::tempdir().unwrap().path().join("difference"),
        );
        difference
            .map(|model| model.read("w").unwrap())
            .map_err(|error| error.to_string())
    };
    let f32s = |values: &[f32]| (Dtype::F32, bytes(values));
    assert_eq!(
        less(f32s(&[3.5, -INF]), f32s(&[1.0, -INF])).unwrap(),
        bytes(&[2.5, 0.0])
    );
    let count: Vec<_> = (0..40_000).map(|value| value as f32).collect();
    let halves = (Dtype::BF16, bf16::ONE.to_le_bytes().repeat(count.len()));
    let expected: Vec<_> = count.iter().map(|value| value - 1.0).collect();
    assert_eq!(less(f32s(&count), halves).unwrap(), bytes(&expected));
    let long = |value: i64| (Dtype::I64, value.to_le_bytes().to_vec());
    assert_eq!(
        less(long(i64::MAX - 3), long(i64::MAX)).unwrap(),
        long(-3).1
    );
    assert_eq!(
        less((Dtype::Bool, vec![1]), (Dtype::Bool, vec![1])).unwrap(),
        [0]
    );
    assert!(
        less((Dtype::Bool, vec![0]), (Dtype::Bool, vec![1]))
            .unwrap_err()
            .contains("cannot be subtracted")
    );
    assert!(
        less(f32s(&[1.0]), f32s(&[1.0, 2.0]))
            .unwrap_err()
            .contains("[2] in the starting model")
    );
}

#[test]
fn of_two_differences_the_one_that_changes_what_must_stay_is_refused() {
    for (dtype, start, change) in [
        (Dtype::F32, bytes(&[-INF]), bytes(&[1.0])),
        (Dtype::F8E4M3, vec![3], vec![1]),
    ] {
        let of = |data: Vec<u8>| model(dtype, &[("w", data)]);
        let mut average = Average::starting_from(of(start));
        average.add_difference("a", of(vec![0; change.len()]), 1.0);
        average.add_difference("b", of(change), 1.0);
        let error = average
            .write(&tempfile::tempdir().unwrap().path().join("mean"), |_| true)
            .unwrap_err();
        assert!(error.to_string().starts_with("b is refused"), "{error}");
    }
}

#[test]
fn a_tie_between_booleans_is_false() {
    let inputs = [0, 1].map(|value| (model(Dtype::Bool, &[("w", vec![value])]), 1.0));
    assert_eq!(mean(Average::new(), inputs).unwrap(), [0]);
}

#[test]
fn a_large_tensor_is_tied_only_if_its_end_is_the_same_too() {
    let ones = vec![1; 100_000];
    for (last, is_tied) in [(1, true), (2, false)] {
        let extra = [&ones[1..], &[last]].concat();
        let mut average = Average::starting_from(model(Dtype::U8, &[("w", ones.clone())]));
        average.add(
            "a",
            model(Dtype::U8, &[("w", ones.clone()), ("x", extra)]),
            1.0,
        );
        let mean = average.write(&tempfile::tempdir().unwrap().path().join("mean"), |_| true);
        assert_eq!(mean.is_ok(), is_tied);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The mean of two neighbours is the nearer one, however narrowly, and at a tie the even one.
    #[test]
    fn half_precision_is_rounded_once(brain: bool, low in 0..0x7bffu16, lean in -1..=1i32) {
        let dtype = if brain { Dtype::BF16 } else { Dtype::F16 };
        let value = |bits| if brain { bf16::from_bits(bits).to_f64() } else { f16::from_bits(bits).to_f64() };
        prop_assert!(value(low) < value(low + 1));
        let weights = [(low, 1e9), (low + 1, 1e9 + f64::from(lean))];
        let found = mean(Average::new(), weights.map(|(bits, weight)| (model(dtype, &[("w", bits.to_le_bytes().into())]), weight)));
        let expected = match lean { -1 => low, 1 => low + 1, _ => low + low % 2 };
        prop_assert_eq!(found.unwrap(), expected.to_le_bytes());
    }
}

fn reduced(reducer: Reducer, start: &[f32], inputs: &[&[f32]]) -> Result<Vec<u8>, Error> {
    let mut average = Average::starting_from(floats(start));
    average.set_reducer(reducer);
    for (index, values) in inputs.iter().enumerate() {
        average.add(&index.to_string(), floats(values), index as f64);
    }
    average
        .write(&tempfile::tempdir().unwrap().path().join("out"), |_| true)?
        .read("w")
}

#[test]
fn a_median_copies_masks_and_hides_no_broken_input() {
    let start = [0.0, -INF];
    let even: [&[f32]; 4] = [&[9.0, -INF], &[1.0, -INF], &[2.0, -INF], &[-5.0, -INF]];
    assert_eq!(
        reduced(Reducer::Median, &start, &even).unwrap(),
        bytes(&[1.5, -INF])
    );
    for broken in [INF, f32::NAN] {
        let error = reduced(
            Reducer::Median,
            &start,
            &[even[0], &[broken, -INF], even[2]],
        )
        .unwrap_err();
        assert!(
            matches!(&error, Error::Refused { input, .. } if input == "1"),
            "{error}"
        );
    }
}

#[test]
fn a_median_of_many_inputs_is_right_across_its_smaller_blocks() {
    let ramp = |add: usize| {
        (0..5000)
            .map(|place| (place + add) as f32)
            .collect::<Vec<_>>()
    };
    let inputs: Vec<_> = (0..41).map(|index| ramp(index * 7 % 41)).collect();
    let inputs: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
    assert_eq!(
        reduced(Reducer::Median, &ramp(0), &inputs).unwrap(),
        bytes(&ramp(20))
    );
}

/// The model after some rounds in each of which the one site sends `difference`.
fn stepped(
    optimizer: &Optimizer,
    mut start: Model,
    difference: &Model,
    rounds: u32,
) -> Result<Vec<u8>, Error> {
    let folder = tempfile::tempdir().unwrap();
    let mut state = None;
    for _ in 0..rounds {
        let mut average = Average::starting_from(start);
        average.add_difference("a", difference.clone(), 1.0);
        let [model_path, state_path] = ["model", "state"].map(|name| folder.path().join(name));
        let stepped =
            average.write_step(optimizer, state.as_ref(), &model_path, &state_path, |_| {
                true
            })?;
        start = stepped.model;
        state = Some(stepped.state);
    }
    start.read("w")
}

#[test]
fn steps_that_a_16_bit_float_would_round_away_add_up() {
    let ones = |value: f32| bf16::from_f32(value).to_le_bytes().repeat(40_000);
    let one = model(Dtype::BF16, &[("w", ones(1.0))]);
    let optimizer = Optimizer::momentum(1.0 / 512.0, 0.0);
    assert_eq!(
        stepped(&optimizer, one.clone(), &one, 1).unwrap(),
        ones(1.0)
    );
    assert_eq!(
        stepped(&optimizer, one.clone(), &one, 4).unwrap(),
        ones(1.0 + 1.0 / 128.0)
    );
}

#[test]
fn an_optimiser_refuses_wrong_numbers_and_a_step_that_overflows() {
    let error = |optimizer, change: f32| {
        stepped(&optimizer, floats(&[0.0]), &floats(&[change]), 1)
            .unwrap_err()
            .to_string()
    };
    assert!(error(Optimizer::adam(0.1, 0.9, 0.99, 0.0), 1.0).contains("tau must be above 0"));
    assert!(
        error(Optimizer::momentum(0.1, 1.0), 1.0).contains("momentum must be from 0 to below 1")
    );
    // In the second the model would stay finite, but v would not, and the value would never move again.
    assert!(error(Optimizer::momentum(1e10, 0.0), 1e30).contains("too large"));
    assert!(error(Optimizer::adagrad(0.1, 0.0, 0.001), 1e30).contains("too large"));
}
