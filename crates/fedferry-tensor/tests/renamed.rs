//! Results whose tensors are those of the starting model under other names.

use fedferry_tensor::{Average, Dtype, Layout, Model, ModelWriter};

/// Tensors of one dimension, each a name and a length.
fn layout(dtype: Dtype, tensors: &[(&str, u64)]) -> Layout {
    let described = tensors
        .iter()
        .map(|(name, len)| (name.to_string(), dtype, vec![*len]));
    Layout::new(described, None).unwrap()
}

fn floats(tensors: &[(&str, u64)]) -> Layout {
    layout(Dtype::F32, tensors)
}

/// No two of its tensors have the same values, so none looks tied to another.
fn counting(layout: Layout) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let values = (0..layout.data_len() / 4).map(|value| value as f32);
    let data: Vec<_> = values.flat_map(f32::to_le_bytes).collect();
    let mut writer = ModelWriter::create(&folder.path().join("model"), layout).unwrap();
    writer.write(&data).unwrap();
    writer.finish_unsynced().unwrap()
}

fn refusal(start: &[(&str, u64)], result: &[(&str, u64)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut average = Average::starting_from(counting(floats(start)));
    average.add("site", counting(floats(result)), 1.0);
    let written = average.write(&folder.path().join("average"), |_| true);
    written.unwrap_err().to_string()
}

#[test]
fn a_refusal_shows_a_renamed_pair_and_the_remedy() {
    let error = refusal(
        &[
            ("encoder.layer.0.attention.key.weight", 2),
            ("encoder.layer.0.output.dense.weight", 2),
            ("classifier.weight", 2),
        ],
        &[
            ("layers.0.a_mlp.weight", 2),
            ("layers.0.attention.k_proj.weight", 2),
            ("classifier.weight", 2),
        ],
    );
    for words in [
        "look renamed",
        r#""encoder.layer.0.attention.key.weight" in the starting model"#,
        r#""layers.0.attention.k_proj.weight" in this"#,
        "save_original_format=False",
    ] {
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn the_pair_is_of_the_shape_that_leaves_the_least_doubt() {
    let error = refusal(
        &[("a", 2), ("b", 2), ("c", 3)],
        &[("x", 2), ("y", 3), ("z", 2)],
    );
    let pair = r#""c" in the starting model may be "y" in this"#;
    assert!(error.contains(pair), "{error}");
}

#[test]
fn a_prefix_is_a_renaming_that_keeps_its_own_remedy() {
    let start = [("a", 2)];
    let wrapped = [("module.a", 2)];
    assert!(floats(&wrapped).looks_renamed_from(&floats(&start)));
    assert!(floats(&start).looks_renamed_from(&floats(&wrapped)));
    let error = refusal(&start, &wrapped);
    assert!(error.contains("have the prefix"), "{error}");
    assert!(!error.contains("renamed"), "{error}");
}

#[test]
fn tied_tensors_may_be_on_either_side() {
    let plain = floats(&[("embedding", 5), ("old", 2)]);
    let tied = floats(&[("embedding", 5), ("head", 5), ("new", 2)]);
    assert!(tied.looks_renamed_from(&plain));
    assert!(plain.looks_renamed_from(&tied));
}

#[test]
fn one_float_type_stands_for_another_but_not_for_integers() {
    let start = floats(&[("old", 2)]);
    assert!(layout(Dtype::BF16, &[("new", 2)]).looks_renamed_from(&start));
    assert!(!layout(Dtype::I32, &[("new", 2)]).looks_renamed_from(&start));
}

#[test]
fn other_differences_are_no_renaming() {
    let start = [("a", 2), ("b", 2), ("c", 2), ("d", 2), ("e", 3)];
    for result in [
        &start[..],
        &[],
        // Only the trained part, without and with a tied tensor.
        &[("a", 2), ("e", 3)],
        &[("a", 2), ("tied", 2), ("e", 3)],
        // Another head.
        &[("a", 2), ("b", 2), ("c", 2), ("d", 2), ("head", 4)],
        &[("a", 2), ("b", 2), ("c", 2), ("bias", 2), ("head", 4)],
    ] {
        let is_renamed = floats(result).looks_renamed_from(&floats(&start));
        assert!(!is_renamed, "{result:?}");
    }
}

#[test]
fn many_tensors_and_a_name_of_many_parts_take_little_time() {
    let many = |word: &str| {
        let names = (0..50_000).map(|number| format!("{word}{number}"));
        let names = names.chain([format!("{}{word}", "a.".repeat(50_000))]);
        Layout::new(names.map(|name| (name, Dtype::F32, vec![1])), None).unwrap()
    };
    assert!(many("new").looks_renamed_from(&many("old")));
}
