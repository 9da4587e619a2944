//! Rosters that a lying server could send, to sites with real kits.

use std::path::Path;

use fedferry_job::kit::{NewMembers, provision};
use fedferry_net::{Identity, Scheme, Url};
use fedferry_tensor::{Average, Dtype, Layout, ModelWriter};
use tokio_util::sync::CancellationToken;

use super::*;

const SITES: [&str; 4] = ["a", "b", "c", "d"];

struct Federation(tempfile::TempDir);

impl Federation {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let url = Url::new(Scheme::Tcp, "hub:8002").unwrap();
        provision(
            &folder.path().join("kits"),
            &url,
            &NewMembers {
                sites: SITES.map(String::from).into(),
                ..NewMembers::default()
            },
            None,
            &CancellationToken::new(),
        )
        .unwrap();
        Self(folder)
    }

    fn kit(&self, name: &str) -> Arc<Kit> {
        let folder = self.0.path().join("kits").join(name);
        Arc::new(Kit::open_site(&folder).unwrap())
    }

    fn sites(&self, job: &str) -> [Masker; 4] {
        SITES.map(|name| {
            let terms = JobTerms {
                job: job.into(),
                study: job.into(),
                range: 16.0,
                analysis: None,
                tensors: "{}".into(),
                app: "app".into(),
            };
            let kit = self.kit(name);
            Masker::new(kit.clone(), None, terms, SumRecords::of_kit(&kit.folder))
        })
    }

    fn model(&self, value: f32) -> Model {
        let layout = Layout::new([("w".to_owned(), Dtype::F32, vec![1])], None).unwrap();
        let mut writer = ModelWriter::create(&self.0.path().join("model"), layout).unwrap();
        writer.write(&value.to_le_bytes()).unwrap();
        writer.finish_unsynced().unwrap()
    }

    fn announce(&self, site: &Masker, task: &str, weight: f64) -> Announcement {
        self.announce_under(site, round(task), weight)
    }

    fn announce_under(&self, site: &Masker, terms: RoundTerms, weight: f64) -> Announcement {
        let summand = Summand {
            terms,
            start: self.model(0.0),
            result: self.model(1.0),
            is_difference: false,
            unweighted: Default::default(),
        };
        site.announce(summand, weight).unwrap().announcement
    }

    fn roster(&self, sites: &[Masker]) -> Vec<Announcement> {
        sites
            .iter()
            .map(|site| self.announce(site, "task", 1.0))
            .collect()
    }
}

fn of(announcements: &[Announcement]) -> Roster {
    Roster {
        announcements: announcements.into(),
        revoked: None,
    }
}

fn is_first_update(site: &Masker) -> bool {
    site.check_is_first_update(&round("task")).is_ok()
}

fn round(task: &str) -> RoundTerms {
    RoundTerms {
        task: task.into(),
        model: "model".into(),
        weighting: [("model".into(), true)].into(),
        ..RoundTerms::default()
    }
}

fn refusal(site: &Masker, roster: &[Announcement]) -> String {
    format!("{:#}", site.mask(of(roster)).err().unwrap())
}

/// `announcement` with another name and key, signed by `identity`.
fn signed_by(announcement: &Announcement, name: &str, identity: &Identity) -> Announcement {
    let mut statement: Statement = serde_json::from_slice(&announcement.statement).unwrap();
    statement.site = name.into();
    statement.key = MaskKey::generate().unwrap().public();
    statement.sign(identity).unwrap()
}

#[test]
fn a_forged_replayed_or_shrunken_roster_is_refused() {
    let federation = Federation::new();
    let sites = federation.sites("job-1");
    let server = Kit::open_server(&federation.0.path().join("kits/server")).unwrap();
    let submitter = server.submitter().unwrap();
    let stranger = Federation::new().kit("c");
    let earlier = federation.roster(&sites[..3]);
    let of_c = &earlier[2];
    let reweighted = String::from_utf8(of_c.statement.to_vec())
        .unwrap()
        .replace(r#""weight":1.0"#, r#""weight":9.0"#);
    for (third, words) in [
        (None, "needs 3 sites"),
        (Some(earlier[1].clone()), "twice"),
        (
            Some(federation.announce(&sites[2], "task", 0.0)),
            "needs 3 sites",
        ),
        (
            Some(federation.announce(&sites[2], "earlier", 1.0)),
            "another task",
        ),
        (
            Some(federation.announce(&federation.sites("job-0")[2], "task", 1.0)),
            "another job",
        ),
        (
            Some(Announcement {
                statement: reweighted.into(),
                ..of_c.clone()
            }),
            "its signature",
        ),
        (
            Some(signed_by(of_c, "hub", &server.identity)),
            "not a site's",
        ),
        (
            Some(signed_by(of_c, &submitter.certificate().name, &submitter)),
            "not a site's",
        ),
        (
            Some(signed_by(of_c, "c", &federation.kit("d").identity)),
            "has announced as",
        ),
        (
            Some(signed_by(of_c, "c", &stranger.identity)),
            "this federation's root",
        ),
    ] {
        let mut roster = federation.roster(&sites[..2]);
        roster.extend(third);
        let cause = refusal(&sites[0], &roster);
        assert!(cause.contains(words), "{cause}");
    }
    federation.roster(&sites);
    assert!(refusal(&sites[0], &earlier).contains("own announcement"));
    assert!(sites[0].sums.ids().unwrap().is_empty());
}

#[test]
fn a_site_adds_to_one_set_of_sites_and_uses_each_key_once() {
    let federation = Federation::new();
    let sites = federation.sites("job-1");
    for _ in 0..2 {
        let roster = federation.roster(&sites);
        let masked = sites
            .iter()
            .map(|site| match site.mask(of(&roster)).unwrap().0 {
                Masked::Update(model) => ("", model),
                Masked::Sums { .. } => unreachable!(),
            });
        let average = Average::of_masked(federation.model(0.0), masked, 16.0).unwrap();
        let mean = average
            .write(&federation.0.path().join("mean"), |_| true)
            .unwrap();
        assert_eq!(mean.read("w").unwrap(), 1f32.to_le_bytes());
        assert!(refusal(&sites[0], &roster).contains("has announced no update"));
    }
    assert!(!is_first_update(&sites[0]));

    let later = federation.sites("another-job");
    assert!(refusal(&later[0], &federation.roster(&later[..3])).contains("fedferry forget"));
    let mut stilled = federation.roster(&later[..3]);
    stilled.push(federation.announce(&later[3], "task", 0.0));
    assert!(refusal(&later[0], &stilled).contains("fedferry forget"));

    // Another study with the same sites does not make the first one's round new again.
    later[0].mask(of(&federation.roster(&later))).unwrap();
    assert!(!is_first_update(&sites[0]));

    // The same names with other keys are other sites.
    let invented = Federation::new();
    let sums = "kits/a/.fedferry/sums";
    std::fs::create_dir_all(invented.0.path().join(sums)).unwrap();
    std::fs::rename(federation.0.path().join(sums), invented.0.path().join(sums)).unwrap();
    let sites = invented.sites("job-2");
    assert!(refusal(&sites[0], &invented.roster(&sites)).contains("fedferry forget"));
}

#[test]
fn a_bond_of_format_1_still_holds() {
    let sums = SumRecords::of_kit(Path::new("../fedferry-node/tests/golden/secure-v1"));
    assert_eq!(
        sums.find("model", &["app".into()]).unwrap()[0].sites(),
        SITES
    );
}

#[test]
fn an_output_is_never_added_under_a_second_weighting() {
    let federation = Federation::new();
    let sites = federation.sites("job-1");
    let mask = |step, output: &str, is_weighted| {
        let terms = RoundTerms {
            round: step,
            weighting: [(output.into(), is_weighted)].into(),
            ..round("task")
        };
        let announce = |site| federation.announce_under(site, terms.clone(), 1.0);
        sites[0].mask(of(&sites.each_ref().map(announce))).map(drop)
    };
    mask(0, "model", true).unwrap();
    mask(1, "dc", false).unwrap();
    mask(2, "model", true).unwrap();
    for (output, is_weighted) in [("model", false), ("dc", true)] {
        let error = mask(3, output, is_weighted).unwrap_err().to_string();
        assert!(error.contains("another weighting"), "{error}");
    }
}
