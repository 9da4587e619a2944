//! Masks beside those of `xtask/peers/masks.py`, which made the golden file.

use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::Value as Json;

use super::{MaskKey, Member, Roster, Update};
use crate::{Dtype, Layout, Model, ModelWriter};

const KNOWN: &str = include_str!("../../../tests/golden/masks-v2.json");

fn bytes(hex: &Json) -> Vec<u8> {
    let pairs = hex.as_str().unwrap().as_bytes().chunks(2);
    pairs
        .map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap())
        .collect()
}

fn data_of(tensor: &Json) -> Vec<u8> {
    bytes(&tensor["bytes"]).repeat(tensor["repeated"].as_u64().unwrap() as usize)
}

fn key_of(site: &Json) -> MaskKey {
    MaskKey::from_secret(&bytes(&site["secret"]).try_into().unwrap()).unwrap()
}

fn write_model(path: &Path, dtypes: &Json, tensors: &Json) -> Model {
    let described = tensors.as_object().unwrap().iter().map(|(name, tensor)| {
        let dtype = Dtype::from_name(dtypes[name].as_str().unwrap()).unwrap();
        let count = data_of(tensor).len() as u64 * 8 / dtype.bits();
        (name.clone(), dtype, vec![count])
    });
    let layout = Layout::new(described, None).unwrap();
    let mut writer = ModelWriter::create(path, layout.clone()).unwrap();
    for tensor in layout.tensors() {
        writer.write(&data_of(&tensors[&tensor.name])).unwrap();
    }
    writer.finish_unsynced().unwrap()
}

#[test]
fn the_masks_are_the_known_answers() {
    let known: Json = serde_json::from_str(KNOWN).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let model =
        |name: &str, tensors| write_model(&folder.path().join(name), &known["dtypes"], tensors);
    let sites = known["sites"].as_object().unwrap();
    let members = sites.iter().map(|(name, site)| {
        let weight = site["weight"].as_f64().unwrap();
        Member::new(name, weight, key_of(site).public())
    });
    let context = known["context"].as_str().unwrap().as_bytes();
    let roster = Roster::new(members.collect(), context).unwrap();
    let start = model("start", &known["start"]);
    let range = known["range"].as_f64().unwrap();

    for (name, site) in sites {
        let update = Update::new(start.clone(), model(name, &site["trained"]), range).unwrap();
        let masked = update.mask(key_of(site), &roster).unwrap();
        let mut data = vec![0; masked.layout().data_len() as usize];
        masked.read_at(0, &mut data).unwrap();
        assert_eq!(
            digest(&SHA256, &data).as_ref(),
            bytes(&site["masked_sha256"])
        );
        let metadata = masked.layout().metadata().unwrap();
        assert_eq!(metadata["fedferry_check"], site["check"]);
    }
}
