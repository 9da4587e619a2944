//! How `review` shows a job's wish for a second sum, with other sites.

use std::collections::BTreeSet;

use fedferry_admin::App;
use fedferry_site::OtherSum;
use itertools::Itertools;
use serde_json::{Value as Json, json};

pub(super) fn describe(app: &App, sum: &OtherSum) -> Vec<String> {
    let mut lines = vec![
        format!("The job {:?} asks for a second masked sum.", app.name),
        format!("  hash:      {}", app.hash()),
        format!("  for:       {}", sum.subject),
    ];
    for sites in sum.earlier.values().unique() {
        lines.push(format!("  earlier:   {}", sites.iter().join(", ")));
    }
    lines.push(format!("  now:       {}", sum.sites.iter().join(", ")));
    lines.push(format!("  {}", risk(sum)));
    lines.push("  An approval holds for one sum. The job must then be run again.".into());
    lines
}

pub(super) fn as_json(sum: &OtherSum) -> Json {
    json!({"for": sum.subject, "earlier": sum.earlier, "sites": sum.sites, "risk": risk(sum)})
}

fn risk(sum: &OtherSum) -> String {
    let difference = |earlier: &BTreeSet<String>| {
        let others = earlier.symmetric_difference(&sum.sites).collect_vec();
        match others[..] {
            [] => {
                "the update of a site that has a new key, or has gained or lost its weight".into()
            }
            [site] => format!("the whole update of {site}"),
            _ => format!("what {} add together", others.iter().join(", ")),
        }
    };
    let learnt = sum.earlier.values().map(difference).unique().join(", and ");
    format!(
        "By taking one sum from the other, the server could learn {learnt}. It may also leave sites out of the new sum, and so choose whose update it learns. That may be this site's."
    )
}
