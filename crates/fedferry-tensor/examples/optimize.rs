//! Steps a model with FedAdam. Three sites pull it towards 1, 2 and 100, and the median ignores the last.

use std::path::Path;

use fedferry_tensor::{Average, Dtype, Error, Layout, Model, ModelWriter, Optimizer, Reducer};

fn model_of(value: f32, path: &Path) -> Result<Model, Error> {
    let layout = Layout::new([("w".to_owned(), Dtype::F32, vec![1])], None)?;
    let mut writer = ModelWriter::create(path, layout)?;
    writer.write(&value.to_le_bytes())?;
    writer.finish_unsynced()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let file = |name: &str| folder.path().join(name);
    let optimizer = Optimizer::adam(0.1, 0.5, 0.99, 0.001);
    let mut model = model_of(0.0, &file("model"))?;
    let mut state = None;
    for round in 0..10 {
        let mut average = Average::starting_from(model);
        average.set_reducer(Reducer::Median);
        for (site, value) in [("a", 1.0), ("b", 2.0), ("c", 100.0)] {
            average.add(site, model_of(value, &file(site))?, 1.0);
        }
        let stepped = average.write_step(
            &optimizer,
            state.as_ref(),
            &file("model"),
            &file("state"),
            |_| true,
        )?;
        model = stepped.model;
        state = Some(stepped.state);
        println!(
            "round {round}: {}",
            f32::from_le_bytes(model.read("w")?[..].try_into()?)
        );
    }
    Ok(())
}
