//! The side that asks the questions, and makes figures of the sites' sums.

mod asker;
mod curves;
mod describe;
mod grid;
mod model;
mod newton;

use crate::analysis::{Analysis, Kind};
use crate::error::Result;
use crate::messages::{Answers, Question};
use crate::outcome::{Figures, Outcome};
use asker::Asker;

/// Does an analysis. `ask` puts each question to every site, and must leave none out.
pub fn conduct(
    analysis: &Analysis,
    mut ask: impl FnMut(&Question) -> Result<Answers>,
) -> Result<Outcome> {
    analysis.check()?;
    let mut asker = Asker::begin(analysis, &mut ask)?;
    let figures = match analysis.kind {
        Kind::Describe => Figures::Describe(describe::describe(&mut asker)?),
        Kind::Glm => Figures::Glm(model::fit(&mut asker)?),
        Kind::Cox => Figures::Cox(model::fit(&mut asker)?),
        Kind::KaplanMeier => Figures::KaplanMeier(curves::estimate(&mut asker)?),
    };
    Ok(Outcome {
        format_version: Outcome::FORMAT_VERSION,
        analysis: analysis.clone(),
        site_count: asker.sites.len(),
        secure_aggregation: asker.is_masked,
        figures,
    })
}
