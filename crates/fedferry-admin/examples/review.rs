//! An app waits for its approval, and an audit record shows that.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;

use fedferry_admin::{App, Approvals, AuditLog, Decision};

fn main() -> Result<(), Box<dyn Error>> {
    let site = std::env::temp_dir().join(format!("fedferry-review-{}", std::process::id()));
    let folder = site.join("app");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("train.py"), "print('training')")?;
    let approvals = Approvals::new(site.join("apps"));
    let record = AuditLog::new(site.join("audit.jsonl"));

    let mut app = App::read(&folder)?;
    app.settings.insert("data".into(), "/data/heart".into());
    assert_eq!(approvals.submit(&app, &folder)?, Decision::Waiting);
    record.append(&BTreeMap::from([("approved", app.hash())]))?;
    approvals.approve(&app.hash())?;
    assert_eq!(approvals.submit(&app, &folder)?, Decision::Approved);

    // The same code is another app once it is aimed at other data.
    app.settings.insert("data".into(), "/data/oncology".into());
    assert_eq!(approvals.submit(&app, &folder)?, Decision::Waiting);

    let chain = record.verify(|line| println!("{line}"))?;
    println!("the record ends with {}", chain.last_hash);
    Ok(fs::remove_dir_all(site)?)
}
