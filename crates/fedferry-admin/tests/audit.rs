//! The audit record and the approvals, on real files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fedferry_admin::{App, Approvals, AuditLog, Decision};
use serde_json::json;

fn filled(folder: &Path, lines: u64, rotate_at: u64) -> AuditLog {
    let log = AuditLog::new(folder.join("audit.jsonl")).rotating_at(rotate_at);
    for number in 0..lines {
        log.append_unsynced(&json!({"number": number})).unwrap();
    }
    log
}

fn numbers(log: &AuditLog) -> Result<Vec<u64>, String> {
    let mut numbers = Vec::new();
    let chain = log.verify(|line| numbers.extend(line["number"].as_u64()));
    chain.map(|_| numbers).map_err(|error| error.to_string())
}

#[test]
fn any_changed_byte_and_any_missing_line_but_the_last_breaks_the_chain() {
    let folder = tempfile::tempdir().unwrap();
    let (log, path) = (
        filled(folder.path(), 3, u64::MAX),
        folder.path().join("audit.jsonl"),
    );
    let whole = fs::read(&path).unwrap();
    for index in 0..whole.len() - 1 {
        let mut changed = whole.clone();
        changed[index] ^= 1;
        fs::write(&path, changed).unwrap();
        assert!(numbers(&log).is_err(), "{index}");
    }
    let lines: Vec<_> = whole.split_inclusive(|byte| *byte == b'\n').collect();
    for kept in [&[1, 2][..], &[0, 2], &[0, 2, 1], &[0, 1, 1, 2]] {
        fs::write(
            &path,
            kept.iter()
                .flat_map(|index| lines[*index])
                .copied()
                .collect::<Vec<_>>(),
        )
        .unwrap();
        assert!(
            numbers(&log).unwrap_err().contains("does not follow"),
            "{kept:?}"
        );
    }
}

#[test]
fn a_record_that_a_crash_has_cut_anywhere_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let (log, path) = (
        filled(folder.path(), 2, u64::MAX),
        folder.path().join("audit.jsonl"),
    );
    let whole = fs::read(&path).unwrap();
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        log.append_unsynced(&json!({"number": 9})).unwrap();
        let whole_lines = whole[..=len].iter().filter(|byte| **byte == b'\n').count();
        assert_eq!(
            numbers(&log).unwrap(),
            [&[0, 1][..whole_lines], &[9]].concat(),
            "{len}"
        );
    }
}

#[test]
fn the_chain_runs_through_rotations_and_writers_side_by_side() {
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| filled(folder.path(), 10, 2000));
        }
    });
    let log = filled(folder.path(), 0, 2000);
    assert_eq!(numbers(&log).unwrap().len(), 40);
    let mut files: Vec<_> = fs::read_dir(folder.path())
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    files.sort();
    assert!(files.len() > 3);
    fs::remove_file(&files[0]).unwrap();
    assert!(log.verify(|_| {}).unwrap().first_line > 1);
    fs::remove_file(&files[2]).unwrap();
    assert!(numbers(&log).unwrap_err().contains("does not follow"));
}

#[test]
fn an_app_s_hash_covers_all_but_its_signatures_and_what_may_vary() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let read = || App::read(folder.path()).unwrap();
    let mut hashes = vec![read().hash()];
    let mut assert_new = |app: App| {
        assert!(!hashes.contains(&app.hash()));
        hashes.push(app.hash());
    };
    fs::create_dir(path("custom")).unwrap();
    assert_new(read());
    for content in ["pass", "Pass"] {
        fs::write(path("custom/a.py"), content).unwrap();
        assert_new(read());
    }
    fs::set_permissions(path("custom/a.py"), fs::Permissions::from_mode(0o755)).unwrap();
    assert_new(read());
    fs::rename(path("custom/a.py"), path("custom/b.py")).unwrap();
    assert_new(read());
    let mut app = read();
    app.settings.insert("data".into(), "heart".into());
    assert_new(app);

    let before = read().hash();
    fs::write(path("custom/.__nvfl_sig.json"), "{}").unwrap();
    let mut app = read();
    app.varying.insert("lr".into(), "0.1".into());
    app.name = "another".into();
    assert_eq!(app.hash(), before);
}

#[test]
fn only_so_many_apps_wait() {
    let (folder, empty) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let approvals = Approvals::new(folder.path());
    let submit = |number: u32| {
        let mut app = App::read(empty.path()).unwrap();
        app.settings.insert("number".into(), number.to_string());
        approvals.submit(&app, empty.path())
    };
    assert!((0..32).all(|number| submit(number) == Ok(Decision::Waiting)));
    assert!(submit(32).unwrap_err().to_string().contains("32 apps wait"));
    approvals
        .reject(&approvals.list().unwrap()[0].app.hash(), "no")
        .unwrap();
    assert_eq!(submit(32), Ok(Decision::Waiting));
    assert!(approvals.approve("../other").is_err());
}
