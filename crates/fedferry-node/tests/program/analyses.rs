//! Named datasets, and analyses as jobs. The figures themselves are tested in `fedferry-stats` and beside the peers.

use serde_json::{Value as Json, json};

use crate::harness::Place;
use crate::standing::{Standing, provision};
use crate::studies::RUN;

const DESCRIBE: &str =
    "[analysis]\nkind = 'describe'\ndataset = 'heart'\ncolumns = ['age']\ncategories = ['ward']";
const LOGISTIC: &str =
    "--set analysis.kind=glm --set analysis.family=binomial --set analysis.outcome=ill";

/// Forty rows whose mean age is 19.5 more than the `youngest`.
fn table(youngest: usize) -> String {
    let row = |row: usize| {
        format!(
            "{},{},{}\n",
            youngest + row,
            ["=Süd", "1-2"][row % 2],
            row % 3 / 2
        )
    };
    format!("age,ward,ill\n{}", (0..40).map(row).collect::<String>())
}

/// Each site's table is ten years older than the one before.
fn analysis(place: &Place, sites: &[&str], more: &str) {
    let mut job = format!("name = 'table'\nsites = {sites:?}\n{more}\n{DESCRIBE}\n");
    for (index, site) in sites.iter().enumerate() {
        place.write(&format!("secret/{site}.csv"), table(30 + 10 * index));
        job += &format!("[site_datasets.{site}]\nheart = 'secret/{site}.csv'\n");
    }
    place.write("job.toml", job);
}

fn name_dataset(place: &Place, site: &str, keys: &str) {
    let path = place.path(&format!("secret/{site}.csv"));
    let entry = format!("[heart]\npath = {path:?}\ndescription = 'Angiography'\n{keys}");
    place.write(&format!("kits/{site}/local/datasets.toml"), entry);
}

fn mean_age(result: &Json) -> &Json {
    &result["result"]["pooled"]["age"]["mean"]
}

fn holds(place: &Place, folder: &str, words: &str) -> bool {
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rqF", words]).arg(place.path(folder));
    grep.status().unwrap().success()
}

#[test]
fn a_listed_analysis_runs_at_once_and_any_other_waits_for_approval() {
    let (place, port) = provision("tcp");
    analysis(&place, &["site-1", "site-3"], "");
    name_dataset(&place, "site-1", "analyses = ['describe']");
    place.write("kits/site-1/local/policy.toml", "");
    place.edit(
        "kits/site-1/local/authorization.json",
        r#""byoc": "any""#,
        r#""byoc": "none""#,
    );
    let it = Standing::of((place, port), "");
    it.fails(
        "submit kits/ana job.toml --out none",
        &["site-3", "no dataset \"heart\""],
    );
    assert_eq!(it.ok("audit kits/site-1")["jobs"][0]["sums"], 0);

    it.write("kits/site-3/local/datasets.toml", "heart = '/nowhere.csv'");
    it.fails("doctor kits/site-3", &["cannot find its dataset"]);
    name_dataset(&it, "site-3", "");
    let listed = it.ok("datasets kits/ana");
    let [open, closed] = [0, 1].map(|site| &listed["sites"][site]["datasets"][0]);
    assert_eq!(open["columns"], json!(["age", "ward", "ill"]));
    assert_eq!(
        json!([closed["description"], closed["columns"]]),
        json!(["Angiography", null])
    );
    assert_eq!(
        mean_age(&it.ok("submit kits/ana job.toml --out table")),
        54.5
    );
    let csv = it.read("table/result.csv");
    assert!(
        csv.starts_with('\u{feff}') && csv.contains("all rows,site-3,ward==Süd,false,20,"),
        "{csv}"
    );

    let id = it.submit("ana", LOGISTIC);
    it.until_waiting(&id, "approval");
    let waiting = &it.ok("review kits/site-1")["waiting"];
    assert_eq!(
        waiting[0]["protections"]["analysis"],
        r#"a logistic regression of the dataset "heart", with the outcome "ill"; the numbers "age"; the categories "ward""#
    );
    it.ok(&format!(
        "approve kits/site-1 {}",
        waiting[0]["hash"].as_str().unwrap()
    ));
    it.ok(&format!("watch kits/ana {id}"));
    assert_eq!(
        it.ok(&format!("fetch kits/ana {id} --out model"))["result"]["n"],
        80
    );
    assert!(it.read("model/report.html").contains("Odds ratio"));
    let job = &it.ok("audit kits/site-1")["jobs"][2];
    assert_eq!(
        json!([job["datasets"], job["analysis"]["columns"]]),
        json!([["heart"], ["age", "ill", "ward"]])
    );
    assert!(job["sums"].as_u64() > Some(0));

    it.write("secret/site-3.csv", table(40).replace("\n45,", "\nSmith,"));
    it.fails(
        "submit kits/ana job.toml --out bad",
        &["site-3", "line 7, column \"age\""],
    );
    assert!(holds(&it, "kits/server", "line 7"));
    assert!(!holds(&it, "kits/server", "secret") && !holds(&it, "kits/server", "Smith"));
}

#[test]
fn under_masks_a_dataset_is_bound_to_the_sites_of_its_first_sum() {
    let place = Place::new();
    let port = xtask::free_port();
    place.ok(&format!(
        "provision kits --server 127.0.0.1:{port} --sites a,b,c,d --no-approval"
    ));
    analysis(&place, &["a", "b", "c", "d"], "secure_aggregation = {}");
    let _sites = ["a", "b", "c", "d"].map(|site| {
        name_dataset(&place, site, "");
        place.start(&format!("site kits/{site}"))
    });
    let serve = "serve kits/server job.toml --out out";
    assert_eq!(mean_age(&place.ok(serve)), 64.5);
    let job = &place.ok("audit kits/a")["jobs"][0];
    assert!(job["sums"].as_u64() > Some(0) && job["sums"] == job["sums_masked"]);
    let without_d =
        format!(r#"{serve} --set sites=["a","b","c"] --set analysis.categories=["ill"]"#);
    place.fails(&without_d, &["the dataset heart", "a, b, c, d"]);
    assert!(
        !place.path("out/result.json").exists() && place.path("out/result-earlier.json").exists()
    );
    let with_sites = format!("{serve} {LOGISTIC} --set analysis.site_effects=true");
    place.fails(&with_sites, &["site_effects", "[secure_aggregation] hides"]);
}

#[test]
fn a_stored_result_and_a_stored_entry_open() {
    let place = Place::new();
    place.copy_golden("analysis-v1", "");
    for (kind, words) in [
        ("describe", "held back"),
        ("glm", "Odds ratio"),
        ("cox", "Hazard ratio"),
        ("kaplan_meier", "log-rank"),
    ] {
        place.write("out/result.json", place.read(&format!("{kind}.json")));
        place.ok("report out");
        assert!(place.read("out/report.html").contains(words), "{kind}");
    }
    place.fails("report out --csv scores.csv", &["result.csv"]);

    place.provision("tcp");
    place.write(
        "kits/site-1/local/datasets.toml",
        place.read("datasets.toml"),
    );
    place.write(
        "kits/site-1/local/heart.csv",
        b"Export\nA;B;C\n61;0;2\n47;5,5;0\n",
    );
    let columns = &place.ok("datasets kits/site-1")["datasets"][0]["columns"];
    assert_eq!(
        json!([columns[1]["missing"], columns[2]["levels"]]),
        json!([1, ["0", "1"]])
    );
    place.edit("kits/site-1/local/datasets.toml", "min_count", "min_cuont");
    for command in ["datasets", "site"] {
        place.fails(
            &format!("{command} kits/site-1"),
            &["min_cuont", "nearest is min_count"],
        );
    }
}

#[test]
fn a_job_file_s_mistakes_are_named_before_anything_starts() {
    let place = Place::new();
    analysis(&place, &["a", "b"], "");
    for (flags, words) in [
        ("--set min_sites=1", &["needs every site", "min_sites"][..]),
        ("--set analysis.colums=1", &["nearest is columns"]),
        (
            "--set analysis.time=t",
            &["--set analysis.time=t", "no use for time"],
        ),
        ("--set analysis.dataset=lung", &["a has no dataset lung"]),
        (
            "--set site_datasets.b.heart=gone.csv",
            &["cannot find", "gone.csv"],
        ),
        ("--set site_datasets.c.heart=a.csv", &["for no site"]),
        ("--evaluate job.toml", &["no model to score"]),
    ] {
        place.fails(&format!("{RUN} {flags}"), words);
        assert!(!place.path("out").exists());
    }
    place.write("out/result.csv", "mine");
    place.fails(RUN, &["result.csv that this job did not write"]);
}

#[test]
fn a_trainer_has_the_job_s_datasets_and_in_a_sandbox_no_other() {
    let place = Place::new();
    place.provision("tcp");
    crate::sandbox::sandbox(&place, &["data"]);
    place.write("app/heart.csv", "hearts\n");
    place.write("data/lung.csv", "lungs\n");
    place.write("data/scans/1", "scans\n");
    place.write("data/notice", "notice\n");
    let [heart, lung, scans] =
        ["app/heart.csv", "data/lung.csv", "data/scans"].map(|it| place.path(it));
    let entries = format!("heart = {heart:?}\nlung = {lung:?}\nscans = {scans:?}");
    place.write("kits/site-1/local/datasets.toml", entries);
    let script = r#"path=$(echo "$FEDFERRY_DATASETS" | sed -n s/^heart=//p); ls > "$PLACE/notes/app"
        cat "$path" "$PLACE"/data/* "$PLACE"/data/scans/* > "$PLACE/notes/read" 2>/dev/null; exec "$ADD""#;
    let keys = "app = 'app'\ndatasets = ['heart']\n[site_datasets.site-1]\nheart = 'app/heart.csv'";
    place.job_at_site_1(1, script, keys);
    let _site = place.start("site kits/site-1");
    place.ok(crate::federation::SERVE);
    assert_eq!(
        [place.read("notes/read"), place.read("notes/app")],
        ["hearts\nnotice\n", ""]
    );
    assert_eq!(
        place.ok("audit kits/site-1")["jobs"][0]["datasets"],
        json!(["heart"])
    );
}
