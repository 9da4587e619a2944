//! Three sites mask their updates, and only the mean can be read from them.

use fedferry_tensor::masks::{MaskKey, Member, Roster, Update};
use fedferry_tensor::{Average, Dtype, Error, Layout, Model, ModelWriter};

const RANGE: f64 = 16.0;

fn model(name: &str, value: f32) -> Result<Model, Error> {
    let layout = Layout::new([("w".to_owned(), Dtype::F32, vec![1])], None)?;
    let mut writer = ModelWriter::create(format!("{name}.safetensors").as_ref(), layout)?;
    writer.write(&value.to_le_bytes())?;
    writer.finish()
}

fn main() -> Result<(), Error> {
    let start = model("start", 0.0)?;
    let mut members = Vec::new();
    let mut sites = Vec::new();
    for (name, trained, weight) in [("a", 1.0, 2.0), ("b", 2.0, 1.0), ("c", 8.0, 1.0)] {
        let update = Update::new(start.clone(), model(name, trained)?, RANGE)?;
        let key = MaskKey::generate()?;
        members.push(Member::new(name, weight, key.public()));
        sites.push((name, update, key));
    }

    let roster = Roster::new(members, b"round 0")?;
    let mut masked = Vec::new();
    for (name, update, key) in sites {
        let sent = update.mask(key, &roster)?;
        println!("{name} sends {:02x?}", sent.read("w")?);
        masked.push((name, sent));
    }

    let mean =
        Average::of_masked(start, masked, RANGE)?.write("mean.safetensors".as_ref(), |_| true)?;
    assert_eq!(mean.read("w")?, 3.0f32.to_le_bytes());
    println!("the mean is 3");
    Ok(())
}
