//! The outputs that a workflow's job file lists, and the checks that each must pass to leave.

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::spec::Outputs;
use fedferry_job::support::size;
use fedferry_tensor::{Layout, Model};

pub(super) fn check_is_listed(outputs: &Outputs, name: &str) -> Result<()> {
    if outputs.names().any(|listed| listed == name) {
        return Ok(());
    }
    let name = format!("{name:.64}");
    bail!(
        "it has the further model {name:?}, which the job file does not list; add outputs = [{name:?}] if it is shaped like the model, or else free_outputs = {{{name:?} = \"10MiB\"}}"
    )
}

/// The output `name` as it may leave. `given` is the task's model.
pub(super) fn checked(
    outputs: &Outputs,
    name: &str,
    model: &Model,
    given: &Layout,
) -> Result<Model> {
    // A file's metadata can hold any text.
    let model = model.renamed(|tensor| Some(tensor.name.clone()))?;
    let Some(most) = outputs.free.get(name) else {
        return model.fitting(given).with_context(|| {
            format!("its output {name} is not shaped like the task's model, and the job file does not list it under free_outputs")
        });
    };
    // Names and shapes leave too, so they count.
    let bytes = model.layout().data_start() + model.layout().data_len();
    ensure!(
        bytes <= *most,
        "its output {name} is past the {} that free_outputs allows, with the names of its tensors; raise that",
        size(*most)
    );
    Ok(model)
}
