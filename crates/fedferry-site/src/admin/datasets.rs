//! What researchers may know of the site's datasets.

use std::path::Path;

use anyhow::Result;
use fedferry_job::datasets::Datasets;
use fedferry_job::proto::analysis::ListedDataset;

/// It reads the start of each table that is open to analyses.
pub(super) fn list(kit: &Path) -> Result<Vec<ListedDataset>> {
    let datasets = Datasets::read_for_command(kit)?;
    let mut listed = Vec::new();
    for (name, dataset) in datasets.iter() {
        let is_open = !dataset.analyses.is_empty();
        let columns = datasets
            .get(name)
            .and_then(|it| Ok(is_open.then(|| it.column_names()).transpose()?));
        listed.push(ListedDataset {
            name: name.clone(),
            description: dataset.description.clone(),
            analyses: dataset.analyses.clone(),
            min_count: dataset.min_count,
            error: columns.as_ref().err().map(|error| format!("{error:#}")),
            columns: columns.unwrap_or_default(),
        });
    }
    Ok(listed)
}
