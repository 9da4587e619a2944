//! `review`, `approve` and `reject`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fedferry_admin::{App, Decision, Submission};
use fedferry_job::app::{Runs, Variables};
use fedferry_job::kit::{self, POLICY};
use fedferry_job::support::{Limits, Summary, printable};
use fedferry_site::{Audit, Entry, OtherSum, approvals_of};
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::{other_sum, privacy};

const LEAST_DIGITS: usize = 8;
const MAX_REASON: usize = 1000;
const TENSORS_WARNING: &str =
    "Read the files before you approve: tensors can always carry data, whatever the policy says.";
const TRAINER_WARNING: &str = "A trainer that is not sandboxed runs as the site's user. It can use the network, and rewrite \
    the policy, the approvals and the audit record.";

pub(super) fn review(folder: &Path) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let policy = kit::site_policy(&kit)?;
    let all = approvals_of(&kit).list()?;
    let with = |decision: Decision| all.iter().filter(move |it| it.decision == decision);
    let approved_apps =
        || with(Decision::Approved).filter(|it| OtherSum::in_app(&it.app).is_none());
    let mut lines = Vec::new();
    let mut waiting = Vec::new();
    for submission in with(Decision::Waiting) {
        let mut earlier = None;
        if let Some(sum) = OtherSum::in_app(&submission.app) {
            lines.extend(other_sum::describe(&submission.app, &sum));
        } else {
            let same_name = approved_apps().rfind(|it| it.app.name == submission.app.name);
            earlier = same_name.or(approved_apps().next_back());
            lines.extend(describe(submission, earlier));
        }
        let budgets = budget_remarks(&kit, submission)?;
        lines.extend(budgets.iter().map(|remark| format!("  {remark}")));
        lines.push(String::new());
        let mut json = as_json(submission, earlier);
        json["budgets"] = budgets.into();
        waiting.push(json);
    }
    if waiting.is_empty() {
        lines.push("No app waits for approval.".into());
    } else {
        let shown = folder.display();
        lines.push(format!(
            "Decide with `fedferry approve {shown} HASH` or `fedferry reject {shown} HASH`."
        ));
        if !with(Decision::Waiting)
            .map(|it| it.app.files_hash())
            .all_unique()
        {
            lines.push(format!(
                "Some of these have the same files, as the runs of a sweep do. To approve those at once, list the settings that differ under may_vary in {POLICY}. They then come again as one app, with a new hash."
            ));
        }
    }
    for Submission { app, decision, .. } in all.iter().filter(|it| it.decision != Decision::Waiting)
    {
        let verdict = if *decision == Decision::Approved {
            "Approved"
        } else {
            "Rejected"
        };
        let what = OtherSum::in_app(app).map_or("", |_| "a second sum for ");
        lines.push(format!("{verdict}: {} ({what}{})", app.hash(), app.name));
    }
    if !policy.needs_approval() {
        lines.push(format!(
            "This site runs apps without approval, unless they list a dataset with a privacy budget. To change that, put approve = true into its {POLICY}."
        ));
    }
    lines.extend([TENSORS_WARNING.into(), TRAINER_WARNING.into()]);

    let approved: Json = with(Decision::Approved)
        .map(|it| as_json(it, None))
        .collect();
    let text = lines.iter().map(|line| printable(line)).join("\n");
    let json = json!({"waiting": waiting, "approved": approved, "warnings": [TENSORS_WARNING, TRAINER_WARNING]});
    Ok(Summary::ok(text, json))
}

fn describe(submission: &Submission, earlier: Option<&Submission>) -> Vec<String> {
    let app = &submission.app;
    let protections = protections(submission);
    let command = match &app.command[..] {
        [] if protections.contains_key("analysis") => {
            "none; the site's own program computes it, within the dataset's min_count".into()
        }
        [] => "NVFlare's worker, with the classes that the app's config names".into(),
        words => json!(words).to_string(),
    };
    let mut lines = vec![
        format!("The job {:?} waits for approval.", app.name),
        format!("  hash:      {}", app.hash()),
        format!(
            "  its files: {}, the same at every site that has these files",
            app.files_hash()
        ),
        format!("  submitter: {}", app.submitter),
        format!("  command:   {command}"),
        format!("  read in:   {}", submission.folder.display()),
    ];
    for (name, state) in protections {
        lines.push(format!("  {name}: {state}"));
    }
    lines.extend(settings("settings", &app.settings));
    lines.extend(settings("settings that may vary", &app.varying));
    match earlier {
        Some(earlier) => {
            lines.push(format!(
                "  since the last approved app, which is in {}:",
                earlier.folder.display()
            ));
            let changes = changes(submission, earlier);
            lines.extend(changes.iter().map(|change| format!("    {change}")));
        }
        None => lines.push("  No app has been approved before.".into()),
    }
    lines
}

fn runs(submission: &Submission) -> Result<Runs> {
    Runs::read(&Variables {
        site: "",
        job: "",
        kit: None,
        app: &submission.folder,
        environment: &|_| None,
    })
}

fn budget_remarks(kit: &Path, submission: &Submission) -> Result<Vec<String>> {
    runs(submission).map_or(Ok(Vec::new()), |runs| privacy::remarks(kit, &runs))
}

/// Only an app of fedferry's own trainers has any.
fn protections(submission: &Submission) -> BTreeMap<&'static str, String> {
    match runs(submission) {
        Ok(Runs::OnlyNatively(native)) => native.protections(),
        _ => BTreeMap::new(),
    }
}

/// Protections come first, since to lose one would otherwise show only as a changed file.
fn changes(submission: &Submission, earlier: &Submission) -> Vec<String> {
    let now = protections(submission);
    let before = protections(earlier);
    let mut changes = Vec::new();
    let gained = now
        .keys()
        .filter(|it| !before.is_empty() && !before.contains_key(*it));
    for name in before.keys().chain(gained) {
        let [old, new] = [&before, &now].map(|it| it.get(name).map_or("not set", String::as_str));
        if old != new {
            changes.push(format!("{name} was {old} and is {new}"));
        }
    }
    changes.extend(submission.app.changes_since(&earlier.app));
    changes
}

fn settings(heading: &str, settings: &BTreeMap<String, String>) -> Vec<String> {
    let each = settings
        .iter()
        .map(|(key, value)| format!("    {key} = {value}"));
    let heading = (!settings.is_empty()).then(|| format!("  {heading}:"));
    heading.into_iter().chain(each).collect()
}

fn as_json(submission: &Submission, earlier: Option<&Submission>) -> Json {
    let app = &submission.app;
    json!({
        "hash": app.hash(),
        "files_hash": app.files_hash(),
        "name": app.name,
        "submitter": app.submitter,
        "command": app.command,
        "settings": app.settings,
        "may_vary": app.varying,
        "files": submission.folder.to_string_lossy(),
        "protections": protections(submission),
        "sum": OtherSum::in_app(app).as_ref().map(other_sum::as_json),
        "changes": earlier.map(|earlier| changes(submission, earlier)),
    })
}

pub(super) fn approve(folder: &Path, typed: &str, limits: Limits) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let app = find(&kit, typed)?;
    let hash = app.hash();
    // The record first, so that no app is approved without a line.
    Audit::of_kit(&kit, limits).record(&decided(&hash, true, None))?;
    approvals_of(&kit).approve(&hash)?;
    let next = match OtherSum::in_app(&app) {
        Some(_) => "The job can now be run again",
        None => "A waiting coordinator goes on by itself; an NVFlare job must be submitted again",
    };
    let text = format!("Approved {hash}. {next}.");
    let json = json!({"hash": hash});
    Ok(Summary::ok(text, json))
}

pub(super) fn reject(
    folder: &Path,
    typed: &str,
    reason: Option<String>,
    limits: Limits,
) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let app = find(&kit, typed)?;
    let hash = app.hash();
    let text = reason.as_deref().unwrap_or_default();
    ensure!(
        text.len() <= MAX_REASON,
        "--reason is past the limit of {MAX_REASON} bytes"
    );
    // The record last, so that an app can be stopped even when that cannot be written.
    approvals_of(&kit).reject(&hash, text)?;
    Audit::of_kit(&kit, limits).record(&decided(&hash, false, reason))?;
    let effect = if OtherSum::in_app(&app).is_some() {
        "The site adds to no such sum".into()
    } else if kit::site_policy(&kit)?.needs_approval() {
        "A job that runs it is ended".into()
    } else {
        format!(
            "Unless it lists a dataset with a privacy budget, that holds only once {POLICY} has approve = true"
        )
    };
    let text = format!("Rejected {hash}. {effect}.");
    let json = json!({"hash": hash});
    Ok(Summary::ok(text, json))
}

fn decided(hash: &str, approved: bool, reason: Option<String>) -> Entry {
    Entry::Approval {
        hash: hash.into(),
        approved,
        by: operator(),
        reason,
    }
}

/// Who gives this command, for the audit record.
pub(super) fn operator() -> String {
    let user = ["SUDO_USER", "USER"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    user.unwrap_or_else(|| format!("user {}", rustix::process::getuid().as_raw()))
}

/// The app whose hash begins with `typed`.
fn find(kit: &Path, typed: &str) -> Result<App> {
    let start = id_start(typed, "the app's hash, which `fedferry review` shows")?;
    let all = approvals_of(kit).list()?;
    let mut apps: Vec<_> = all.into_iter().map(|it| it.app).collect();
    apps.retain(|app| app.hash().starts_with(&start));
    ensure!(
        apps.len() <= 1,
        "several apps have a hash that begins with {start}; give all of it"
    );
    apps.pop().with_context(|| {
        format!(
            "this site has been sent no app with the hash {typed:?}; `fedferry review` has it in the line `hash`"
        )
    })
}

/// The start of an id or a hash, as the operator has `typed` it.
pub(super) fn id_start(typed: &str, what: &str) -> Result<String> {
    let start = typed.trim().to_lowercase();
    ensure!(
        start.len() >= LEAST_DIGITS,
        "give at least the first {LEAST_DIGITS} digits of {what}"
    );
    Ok(start)
}
