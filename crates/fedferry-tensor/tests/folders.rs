//! Folders as Hugging Face's libraries write them, and archives that are nearly `.npz` files.

use std::fs;
use std::io::{Cursor, Write};
use std::path::Path;

use fedferry_tensor::{Dtype, Layout, Model, ModelWriter};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// A safetensors file has one tensor, named by the text beside it. Any other file holds that text.
fn open(files: &[(&str, &str)]) -> Result<Model, String> {
    Model::open(write(files).path()).map_err(|error| error.to_string())
}

fn write(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if name.ends_with(".safetensors") {
            write_tensor(&path, text);
        } else if name.ends_with(".npz") {
            fs::write(path, archive(&[("w.npy", &array())])).unwrap();
        } else {
            fs::write(path, text).unwrap();
        }
    }
    folder
}

fn write_tensor(path: &Path, name: &str) {
    let layout = Layout::new([(name.into(), Dtype::U8, vec![1])], None).unwrap();
    let mut writer = ModelWriter::create(path, layout).unwrap();
    writer.write(&[7]).unwrap();
    writer.finish_unsynced().unwrap();
}

fn array() -> Vec<u8> {
    let header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (1,), }\n";
    [
        b"\x93NUMPY\x01\x00",
        &[header.len() as u8, 0][..],
        header,
        &[7],
    ]
    .concat()
}

fn archive(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in members {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        zip.start_file(*name, options).unwrap();
        zip.write_all(content).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn names(model: &Model) -> Vec<&str> {
    model
        .layout()
        .tensors()
        .iter()
        .map(|tensor| &*tensor.name)
        .collect()
}

#[test]
fn the_modules_of_a_sentence_transformer_are_part_of_it() {
    let modules = (
        "modules.json",
        r#"[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}, {"path": "3_Normalize"}]"#,
    );
    let mut files = vec![
        modules,
        ("model.safetensors", "embeddings"),
        ("1_Pooling/config.json", "{}"),
        ("2_Dense/pytorch_model.bin", ""),
    ];
    assert!(
        open(&files)
            .unwrap_err()
            .contains("2_Dense: the folder holds only pickles")
    );
    files[3] = ("2_Dense/config.json", "{}");
    assert!(
        open(&files)
            .unwrap_err()
            .contains("its weights are missing")
    );
    files[3] = ("2_Dense/model.safetensors", "linear.weight");
    let model = open(&files).unwrap();
    assert_eq!(names(&model), ["2_Dense/linear.weight", "embeddings"]);
    assert_eq!(model.left_out(), None);
}

#[test]
fn weights_that_are_left_out_are_named() {
    let model = open(&[
        ("model.safetensors", "w"),
        ("head/model.safetensors", "v"),
        ("adapter_model.safetensors", "a"),
        ("training_args.bin", ""),
    ])
    .unwrap();
    assert_eq!(names(&model), ["w"]);
    let note = model.left_out().unwrap();
    assert!(
        note.contains(
            "any weights in adapter_model.safetensors, head/model.safetensors are left out"
        ),
        "{note}"
    );
}

#[test]
fn a_stray_file_does_not_pass_for_a_pickled_model() {
    for stray in ["stats.npz", "adapter_model.safetensors"] {
        let error = open(&[("pytorch_model.bin", ""), (stray, "w")]).unwrap_err();
        assert!(
            error.contains("its model is pytorch_model.bin") && error.contains(stray),
            "{error}"
        );
    }
}

#[test]
fn an_adapter_is_read_only_from_its_own_safetensors() {
    let pickle = ("adapter_model.bin", "");
    assert!(
        open(&[pickle, ("stats.npz", "")])
            .unwrap_err()
            .contains("its model is adapter_model.bin")
    );
    assert_eq!(
        names(&open(&[pickle, ("adapter_model.safetensors", "lora")]).unwrap()),
        ["lora"]
    );
}

#[test]
fn the_choice_among_variants_is_that_of_transformers() {
    let full = r#"{"weight_map": {"full": "a-00001-of-00001.safetensors"}}"#;
    let half = r#"{"weight_map": {"half": "a.fp16-00001-of-00001.safetensors"}}"#;
    let shards = [
        ("a-00001-of-00001.safetensors", "full"),
        ("a.fp16-00001-of-00001.safetensors", "half"),
    ];
    for (files, expected) in [
        (
            vec![
                ("model.safetensors.index.json", full),
                ("model.safetensors.index.fp16.json", half),
            ],
            "full",
        ),
        (
            vec![
                ("unet.safetensors.index.json", full),
                ("unet.fp16.safetensors.index.json", half),
            ],
            "full",
        ),
        (vec![("model.safetensors.index.fp16.json", half)], "half"),
        (
            vec![
                ("model.safetensors.index.json", full),
                ("model.safetensors", "one"),
            ],
            "one",
        ),
        (
            vec![
                (
                    "config.json",
                    r#"{"transformers_weights": "b.safetensors"}"#,
                ),
                ("b.safetensors", "b"),
                ("model.safetensors", "one"),
            ],
            "b",
        ),
    ] {
        let model = open(&[&files[..], &shards].concat()).unwrap();
        assert_eq!(names(&model), [expected]);
        assert!(model.left_out().is_some());
    }
}

#[test]
fn what_is_wrong_with_an_archive_or_a_header_is_named() {
    let mut bzip2 = archive(&[("w.npy", &array())]);
    // The method stands in a member's own header, and again in the directory.
    let directory = bzip2
        .windows(4)
        .position(|bytes| bytes == b"PK\x01\x02")
        .unwrap();
    bzip2[8] = 12;
    bzip2[directory + 10] = 12;
    let long_header = [&100_000_001u64.to_le_bytes()[..], b"{"].concat();
    for (content, words) in [
        (bzip2, "compressed with bzip2"),
        (
            archive(&[("notes.txt", b"by hand"), ("w.npy", &array())]),
            r#""notes.txt" is not an array"#,
        ),
        (
            long_header,
            "its header is past the limit of 100000000 bytes",
        ),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(file.path(), content).unwrap();
        let error = Model::open(file.path()).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_saved_folder_has_the_same_shards_and_small_files_and_no_older_weights() {
    let like = write(&[
        (
            "model.safetensors.index.json",
            r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#,
        ),
        ("1.safetensors", "a"),
        ("2.safetensors", "b"),
        (
            "modules.json",
            r#"[{"path": "1_Pooling"}, {"path": "2_Dense"}]"#,
        ),
        ("1_Pooling/config.json", "{}"),
        ("2_Dense/model.safetensors", "c"),
        ("tokenizer.json", "{}"),
        ("pytorch_model.bin", ""),
        ("pytorch_model.bin.index.json", ""),
        ("64.tflite", ""),
        ("kits/server.key", ""),
    ]);
    let out = write(&[("notes.txt", "mine"), ("1.safetensors", "stale")]);
    let layout = Model::open(like.path()).unwrap().layout().clone();
    let mut writer = ModelWriter::create(&out.path().join(".trained"), layout).unwrap();
    writer.write(&[1, 2, 3]).unwrap();
    let trained = writer.finish_unsynced().unwrap();

    assert!(
        trained
            .save_folder(out.path(), like.path())
            .unwrap()
            .is_empty()
    );
    let saved = Model::open(out.path()).unwrap();
    assert_eq!(
        ["2_Dense/c", "a", "b"].map(|name| saved.read(name).unwrap()[0]),
        [1, 2, 3]
    );
    assert_eq!(
        Model::open(&out.path().join("2.safetensors"))
            .unwrap()
            .read("b")
            .unwrap(),
        [3]
    );
    let has = |name: &str| out.path().join(name).exists();
    assert!(
        ["notes.txt", "tokenizer.json", "1_Pooling/config.json"]
            .into_iter()
            .all(has)
    );
    assert!(
        ![
            "pytorch_model.bin",
            "pytorch_model.bin.index.json",
            "64.tflite",
            "kits"
        ]
        .into_iter()
        .any(has)
    );
    assert!(trained.save_folder(like.path(), like.path()).is_err());
}

const ROUTER_FIRST: (&str, &str) = (
    "modules.json",
    r#"[{"path": "", "type": "sentence_transformers.base.modules.router.Router"}]"#,
);
const ADAPTER_CONFIG: (&str, &str) = ("adapter_config.json", "{}");
const CONFIG: (&str, &str) = ("config.json", "{}");

/// Saves the model of the folder `like` in that form, with every value changed to 9.
fn train_and_save(like: &Path) -> tempfile::TempDir {
    let out = tempfile::tempdir().unwrap();
    let layout = Model::open(like).unwrap().layout().clone();
    let values = vec![9; layout.tensors().len()];
    let mut writer = ModelWriter::create(&out.path().join(".trained"), layout).unwrap();
    writer.write(&values).unwrap();
    let trained = writer.finish_unsynced().unwrap();
    trained.save_folder(out.path(), like).unwrap();
    out
}

/// Each of the `files` is saved: one of weights with its own tensor, trained, and any other as it was.
fn assert_all_are_saved(files: &[(&str, &str)]) {
    let out = train_and_save(write(files).path());
    for (name, text) in files {
        let path = out.path().join(name);
        assert!(path.exists(), "{name} is missing");
        if name.ends_with(".safetensors") {
            let saved = Model::open(&path).unwrap();
            assert_eq!(names(&saved), [*text]);
            assert_eq!(saved.read(text).unwrap(), [9]);
        } else {
            assert_eq!(fs::read_to_string(path).unwrap(), *text);
        }
    }
}

#[test]
fn the_modules_of_a_router_are_read_and_saved() {
    let files = [
        ROUTER_FIRST,
        (
            "router_config.json",
            r#"{"types": {"query": "Transformer", "document": "Transformer", "pool": "Pooling"}}"#,
        ),
        ("query/model.safetensors", "w"),
        ("query/tokenizer.json", "{}"),
        ("query/additional_chat_templates/tools.jinja", "text"),
        ("document/model.safetensors", "w"),
        ("pool/config.json", "{}"),
    ];
    let model = open(&files).unwrap();
    assert_eq!(names(&model), ["document/w", "query/w"]);
    assert_eq!(model.left_out(), None);
    assert_all_are_saved(&files);
}

#[test]
fn a_router_may_be_of_the_older_kind_or_of_a_custom_class_or_within_another() {
    assert_all_are_saved(&[
        (
            "modules.json",
            r#"[{"path": "1_Asym", "type": "sentence_transformers.models.Asym"}]"#,
        ),
        ("model.safetensors", "w"),
        ("1_Asym/config.json", r#"{"types": {"inner": "my.Switch"}}"#),
        (
            "1_Asym/inner/router_config.json",
            r#"{"types": {"dense": "Dense"}}"#,
        ),
        ("1_Asym/inner/dense/model.safetensors", "linear.weight"),
    ]);
}

#[test]
fn what_an_earlier_model_left_in_the_folder_is_left_out() {
    let mut files = [
        ROUTER_FIRST,
        ("router_config.json", r#"{"types": {"query": "Dense"}}"#),
        ("query/model.safetensors", "v"),
        ("model.safetensors", "w"),
    ];
    let router = open(&files).unwrap();
    assert_eq!(names(&router), ["query/v"]);
    assert!(router.left_out().is_some());

    files[0].1 = r#"[{"path": "", "type": "sentence_transformers.models.Transformer"}]"#;
    let plain = open(&files).unwrap();
    assert_eq!(names(&plain), ["w"]);
    assert!(plain.left_out().is_some());
}

#[test]
fn what_is_wrong_with_a_router_is_named() {
    let many: Vec<_> = (0..1001).map(|n| format!(r#""{n}": "Pooling""#)).collect();
    let many = format!(r#"{{"types": {{{}}}}}"#, many.join(","));
    for (config, words) in [
        (r#"{"types": {"a": "Dense"}}"#, "its weights are missing"),
        (r#"{"types": {"../a": "Dense"}}"#, "lies outside its folder"),
        (r#"{"types": {".": "my.Switch"}}"#, "holds no .safetensors"),
        ("{}", "it is not a router's config"),
        (&many, "limit of 1000 modules"),
    ] {
        let error = open(&[ROUTER_FIRST, ("router_config.json", config)]).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
    let error = open(&[ROUTER_FIRST]).unwrap_err();
    assert!(error.contains("router_config.json is missing"), "{error}");
}

#[test]
fn full_weights_and_their_adapter_are_one_model() {
    let adapter = [
        CONFIG,
        ADAPTER_CONFIG,
        ("adapter_model.safetensors", "lora"),
    ];
    let single = [("model.safetensors", "w")];
    let sharded = [
        (
            "model.safetensors.index.json",
            r#"{"weight_map": {"w": "1.safetensors"}}"#,
        ),
        ("1.safetensors", "w"),
    ];
    for full in [&single[..], &sharded] {
        let files = [&adapter, full].concat();
        let model = open(&files).unwrap();
        assert_eq!(names(&model), ["lora", "w"]);
        assert!(model.left_out().unwrap().contains("AutoPeftModel"));
        assert_all_are_saved(&files);
    }
    assert_eq!(open(&adapter).unwrap().left_out(), None);
    assert_all_are_saved(&adapter);
}

#[test]
fn without_a_config_the_weights_beside_an_adapter_are_left_out() {
    let model = open(&[
        ADAPTER_CONFIG,
        ("adapter_model.safetensors", "lora"),
        ("model.safetensors", "w"),
    ])
    .unwrap();
    assert_eq!(names(&model), ["lora"]);
    let note = model.left_out().unwrap();
    assert!(note.contains("in model.safetensors are left out"), "{note}");
}

#[test]
fn neither_half_of_a_model_with_an_adapter_may_be_a_pickle() {
    for (full, adapter, words) in [
        (
            "model.safetensors",
            "adapter_model.bin",
            "its adapter is adapter_model.bin",
        ),
        (
            "pytorch_model.bin",
            "adapter_model.safetensors",
            "its model is pytorch_model.bin",
        ),
    ] {
        let error = open(&[CONFIG, ADAPTER_CONFIG, (full, "w"), (adapter, "lora")]).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}
