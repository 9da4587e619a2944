//! A logistic regression over three sites' tables, which gives what their pooled rows would.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Write;

use fedferry_stats::{Analysis, Answers, Dataset, Family, Figures, Kind, Scratch, Site, conduct};

fn main() -> Result<(), Box<dyn Error>> {
    let mut analysis = Analysis::new(Kind::Glm, "made-up");
    analysis.family = Some(Family::Binomial);
    analysis.outcome = Some("ill".into());
    analysis.columns = vec!["age".into()];

    let mut sites = BTreeMap::new();
    for (name, youngest) in [("lyon", 30), ("oslo", 40), ("porto", 50)] {
        let mut table = String::from("age,ill\n");
        for row in 0..200 {
            let age = youngest + row % 31;
            writeln!(table, "{age},{}", u8::from(row * 37 % 100 < age))?;
        }
        let path = format!("{name}.csv");
        std::fs::write(&path, table)?;
        let site = Site::open(
            name,
            &analysis,
            &Dataset::at(path),
            &Scratch::in_folder("."),
        )?;
        sites.insert(name.to_owned(), site);
    }

    // In a federation, each question and answer would cross the network.
    let outcome = conduct(&analysis, |question| {
        let replies = sites.iter_mut();
        Answers::of_sites(replies.map(|(name, site)| (name.clone(), site.answer(question))))
    })?;
    let Figures::Glm(fit) = outcome.figures else {
        return Err("it is no regression".into());
    };
    for term in fit.coefficients {
        println!(
            "{}: {:.4}, with a standard error of {:.4}",
            term.name, term.estimate, term.se
        );
    }
    Ok(())
}
