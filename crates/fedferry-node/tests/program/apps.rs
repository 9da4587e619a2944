//! Which files go into a job's app.

use serde_json::Value as Json;

use crate::harness::{Place, Running};

/// It notes the files that its site has got.
const LIST_FILES: &str = r#"find . -type f | cut -c3- | LC_ALL=C sort > "$PLACE/got"; exec "$ADD""#;

fn write_all(place: &Place, names: &str) {
    names.split(' ').for_each(|name| place.write(name, "x"));
}

fn inspected(place: &Place) -> [String; 2] {
    let listed = place.ok("inspect job.toml");
    let joined = |list: &Json, path: fn(&Json) -> &Json| {
        let paths = list
            .as_array()
            .unwrap()
            .iter()
            .map(|it| path(it).as_str().unwrap());
        paths.collect::<Vec<_>>().join(" ")
    };
    [
        joined(&listed["files"], |it| it),
        joined(&listed["left_out"], |it| &it["path"]),
    ]
}

/// A job whose app is the folder `app`, with this `app_include`.
fn job_with(place: &Place, include: &str) {
    place.job_at_site_1(
        1,
        LIST_FILES,
        &format!("app = 'app'\napp_include = {include}"),
    );
}

#[test]
fn an_app_carries_only_what_was_meant() {
    let place = Place::new();
    place.job_at_site_1(1, LIST_FILES, "app = '.'");
    let other = place.read("job.toml") + "\n[site_config.site-3]\ndata = 'half an edit";
    write_all(
        &place,
        ".env patients.csv labels.csv train.py train.py~ #train.py# lib/a.py lib/a.PY.bak lib/notes.txt",
    );
    place.write(".gitignore", "\u{feff}*.csv\r\n!labels.csv\r\ngot\r\n");
    place.write("lib/.gitignore", "notes.txt");
    place.write("Other.TOML", other.replace('\n', "\r\n"));
    place.write("pyproject.toml", "[project]\nname = 'study'");
    place.link("alias.txt", "patients.csv");
    place.link("main.py", "train.py");
    let sent = "labels.csv lib/a.py main.py pyproject.toml start.safetensors train.py";
    let left_out = "#train.py# .env .gitignore Other.TOML alias.txt job.toml lib/.gitignore lib/a.PY.bak lib/notes.txt patients.csv train.py~";
    assert_eq!(inspected(&place), [sent, left_out]);
    place.says(
        "run job.toml --out out",
        &["the app has 6 files, and leaves out 11"],
    );
    assert_eq!(place.read("got").trim().replace('\n', " "), sent);
}

#[test]
fn a_gitignore_above_the_app_counts_unless_it_is_the_user_s_own_or_outside_the_repository() {
    let place = Place::new();
    job_with(&place, "[]");
    write_all(&place, "app/patients.csv");
    place.write(".gitignore", "*.csv");
    assert_eq!(inspected(&place)[0], "");
    let at_home = Running::start(
        place
            .command("inspect job.toml")
            .env("HOME", place.path("")),
    )
    .ends_with(0);
    assert_eq!(at_home["files"][0], "patients.csv");
    write_all(&place, "app/.git/config");
    assert_eq!(inspected(&place), ["patients.csv", ".git"]);
}

#[test]
fn app_include_sends_what_it_names_and_no_more() {
    let place = Place::new();
    write_all(
        &place,
        "app/.env app/a.csv app/data/b.csv app/data/c.json app/data/.secret",
    );
    place.write("app/.gitignore", "*.csv\ndata/");
    for (include, sent) in [
        ("['.env']", ".env"),
        ("['*.csv']", "a.csv"),
        (r"['.\data\c.json']", "data/c.json"),
        ("['data/*.csv', 'a.csv']", "a.csv data/b.csv"),
        ("['data/']", "data/b.csv data/c.json"),
    ] {
        job_with(&place, include);
        assert_eq!(inspected(&place)[0], sent, "{include}");
    }
    place.write(
        "app/other.toml",
        place.read("job.toml") + "\n[site_config.site-3]",
    );
    for (include, words) in [
        ("['*.json']", "must begin with that folder's path"),
        ("['other.toml']", "never go"),
        ("['../a.csv']", "within the app"),
        ("'a.csv'", "app_include"),
    ] {
        job_with(&place, include);
        place.fails("inspect job.toml", &[words]);
    }
}

#[test]
fn a_link_that_leads_outside_is_refused_unless_it_is_named() {
    let place = Place::new();
    write_all(&place, "app/train.py common/a.py common/patients.csv");
    place.link("app/common", "../common");
    for include in ["[]", "['*']"] {
        job_with(&place, include);
        place.fails(
            "run job.toml",
            &["common is a link", "app_include", ".gitignore"],
        );
    }
    for (include, sent) in [
        ("['common']", "common/a.py common/patients.csv train.py"),
        ("['common/*.py']", "common/a.py train.py"),
    ] {
        job_with(&place, include);
        assert_eq!(inspected(&place)[0], sent);
    }
}

#[test]
fn a_trainer_that_misses_what_was_left_out_gets_the_hint() {
    let (place, _sites) = crate::federation::federation("tcp");
    write_all(&place, "app/.env");
    place.job(1, r#"cat .env && exec "$ADD""#, "app = 'app'");
    for command in ["run job.toml", crate::federation::SERVE] {
        place.fails(command, &["The app has left out .env", "app_include"]);
    }
}

#[test]
fn a_finished_study_whose_app_loses_a_file_still_opens() {
    let place = Place::new();
    write_all(&place, "app/.env");
    job_with(&place, "['.env']");
    place.ok("run job.toml --out out");
    job_with(&place, "[]");
    place.says("run job.toml --out out", &["the app's .env is left out"]);
}

#[test]
fn a_job_file_stays_under_any_name_and_a_script_with_its_words_goes() {
    let place = Place::new();
    job_with(&place, "[]");
    place.write("app/copy.txt", place.read("job.toml"));
    place.write("app/train.py", "name = f()\nsites = []\ntrainer = T()");
    assert_eq!(inspected(&place), ["train.py", "copy.txt"]);
}

#[test]
fn the_key_of_a_kit_that_waits_for_its_certificate_is_not_sent() {
    let place = Place::new();
    place.ok("kit request app/pending --name site-9");
    job_with(&place, "[]");
    place.fails("inspect job.toml", &["private key"]);
}
