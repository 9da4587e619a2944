//! The packages that a job requires, and `check`.

use std::process::Command;

use serde_json::{Value as Json, json};

use crate::federation::SERVE;
use crate::harness::{Place, Running, until};
use crate::policy::POLICY;
use crate::standing::{ADD, Standing};

/// A real Python with nothing installed. Returns the folder of its packages.
pub(crate) fn make_python(place: &Place, folder: &str) -> String {
    let mut python = Command::new("python3");
    xtask::run(
        python
            .args(["-m", "venv", "--without-pip"])
            .arg(place.path(folder)),
    )
    .unwrap();
    let version = &place.list(&format!("{folder}/lib"))[0];
    format!("{folder}/lib/{version}/site-packages")
}

/// As pip leaves a package.
pub(crate) fn install(place: &Place, packages: &str, name: &str, version: &str) {
    let about = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
    place.write(&format!("{packages}/{name}.dist-info/METADATA"), about);
}

fn start_site(place: &Place, site: &str) -> Running {
    place.start(&format!("site kits/{site} --python ./{site}/bin/python"))
}

#[test]
fn all_that_is_missing_is_named_at_once_and_the_report_has_the_versions() {
    let place = Place::new();
    place.provision("tcp");
    let [first, third] = ["site-1", "site-3"].map(|site| make_python(&place, site));
    install(&place, &first, "scikit_survival", "0.21.0");
    install(&place, &third, "scikit_survival", "0.25.0");
    // One site sees an app before it holds anything, and the other only afterwards.
    place.write(POLICY, "approve = true");
    let _sites = ["site-1", "site-3"].map(|site| start_site(&place, site));
    let trainer = format!(r#"touch "$PLACE/started"; {ADD}"#);
    place.job(
        1,
        &trainer,
        "requires = ['Scikit-Survival >= 0.22', 'timm']",
    );
    place.fails(
        SERVE,
        &[
            "site-1: the site's Python lacks Scikit-Survival >= 0.22 (it has 0.21.0), timm (not installed)",
            "site-3: the site's Python lacks timm (not installed)",
        ],
    );
    assert!(!place.path("started").exists());

    place.write(POLICY, "approve = false");
    install(&place, &first, "scikit_survival", "0.22.2");
    install(&place, &first, "timm", "1.0.9");
    install(&place, &third, "timm", "1.0.15");
    place.ok(SERVE);
    install(&place, &first, "timm", "1.0.20");
    let software = place.ok(&format!("{SERVE} --set rounds=2"))["software"].take();
    assert_eq!(software["site-1"]["timm"], "1.0.20");
    assert_eq!(software["site-3"]["scikit-survival"], "0.25.0");
    assert!(
        software["site-3"]["python"]
            .as_str()
            .unwrap()
            .starts_with("3.")
    );
    let report = place.read("out/report.html");
    assert!(report.contains("timm 1.0.9, then 1.0.20") && report.contains("timm 1.0.15<"));
}

#[test]
fn of_a_missing_module_only_the_name_leaves() {
    let place = Place::new();
    place.provision("tcp");
    let _site = place.start("site kits/site-1");
    place.write("app/train.py", "import not_installed_here.models");
    place.job_at_site_1(1, "exec python3 train.py", "app = 'app'");
    let error = place.start(SERVE).ends_with(1)["error"].to_string();
    assert!(
        error.contains("train.py, line 1, for the module not_installed_here;"),
        "{error}"
    );
    assert!(!error.contains("No module named"), "{error}");
}

fn problems(checked: &Json, site: &str) -> Vec<String> {
    let mut sites = checked["sites"].as_array().unwrap().iter();
    let site = sites.find(|it| it["name"] == site).unwrap();
    let problems: Vec<String> = serde_json::from_value(site["problems"].clone()).unwrap();
    assert_eq!(site["ready"], problems.is_empty());
    problems
}

#[test]
fn check_names_every_obstacle_and_changes_nothing() {
    let standing = Standing::new("");
    let check = |status| standing.start("check kits/ana job.toml").ends_with(status);
    let trainer = format!(r#"touch "$PLACE/started"; {ADD}"#);
    standing.job(1, &trainer, "requires = ['python>=3']");
    until("both sites are up", || {
        let sites = standing.ok("sites kits/ana")["sites"].take();
        sites
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["connected"] == true)
    });
    assert!(check(0)["sites"][0]["software"]["python"].is_string());

    standing.write(
        POLICY,
        "approve = true\nsecure_aggregation = true\nmetrics = ['auc']",
    );
    let wants = "requires = ['no-such-package']\ndatasets = ['heart']\n[resources]\nnum_of_gpus = 2\n[evaluate]\nmetric = 'loss'\nmode = 'min'";
    standing.job(1, &trainer, wants);
    standing.edit("job.toml", "'site-3'", "'site-3', 'site-4'");
    let checked = check(1);
    let expected = [
        "only jobs with secure aggregation",
        "the metric \"loss\"",
        "heart",
        "no-such-package (not installed)",
        "more than this site has",
        "needs the approval",
    ];
    let found = problems(&checked, "site-1");
    assert_eq!(found.len(), expected.len(), "{found:?}");
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(it, words)| it.contains(words)),
        "{found:?}"
    );
    assert_eq!(problems(&checked, "site-3"), found[2..5]);
    assert!(problems(&checked, "site-4")[0].contains("no such site"));

    standing.job(1, &trainer, "image = 'torch'");
    assert!(problems(&check(1), "site-3")[0].contains("has no images"));
    standing.job(1, &trainer, "min_sites = 1");
    assert!(!problems(&check(0), "site-1").is_empty());
    standing.write(POLICY, "approve = false\nresearchers = ['ben']");
    standing.job(1, &trainer, "requires = ['python']");
    let checked = check(1);
    assert!(problems(&checked, "site-1")[0].contains("not under researchers"));
    assert_eq!(checked["sites"][0]["software"], json!({}));

    assert!(!standing.path("started").exists());
    assert_eq!(standing.ok("jobs kits/ana")["jobs"], json!([]));
    assert_eq!(standing.ok("review kits/site-1")["waiting"], json!([]));
    assert!(standing.list("kits/server/jobs/.files").is_empty());
}

#[test]
fn check_knows_an_app_that_has_been_approved() {
    let standing = Standing::new("");
    standing.write(POLICY, "approve = true");
    standing.job_at_site_1(1, ADD, "");
    let id = standing.submit("ana", "");
    standing.until_waiting(&id, "approv");
    let checked = standing.start("check kits/ana job.toml").ends_with(1);
    let hash = standing.ok("review kits/site-1")["waiting"][0]["hash"].take();
    let hash = hash.as_str().unwrap();
    assert!(problems(&checked, "site-1")[0].contains(hash));
    standing.ok(&format!("approve kits/site-1 {hash}"));
    standing.ok("check kits/ana job.toml");
}
