//! Rosters that a lying server could send, to sites with real kits.

use std::path::Path;

use fedferry_job::kit::{NewMembers, provision};
use fedferry_net::{Identity, Scheme, Url};
use fedferry_tensor::masks::sum_of_masked;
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
        SITES.map(|name| self.site(name, job, SumRecords::of_kit(&self.kit(name).folder)))
    }

    /// Only attempts of one job share an app, since that must make no difference.
    fn site(&self, name: &str, job: &str, sums: SumRecords) -> Masker {
        let terms = JobTerms {
            job: job.into(),
            study: job.into(),
            range: 16.0,
            analysis: None,
            tensors: "{}".into(),
            app: job.replace(char::is_numeric, ""),
        };
        let kit = self.kit(name);
        let bonds = Bonds {
            sums,
            approvals: Approvals::new(Workspace::new(&kit.folder).apps()),
            job_name: job.into(),
            datasets: vec!["heart".into()],
        };
        Masker::new(kit, None, terms, bonds)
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
            plan: plan(&SITES),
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

    /// Their uploads, for a roster of just these sites.
    fn uploads(&self, sites: &[Masker]) -> Vec<Model> {
        let roster = self.roster(sites);
        let upload = |site: &Masker| match site.mask(of(&roster)).unwrap().0 {
            Masked::Update(model) => model,
            Masked::Sums { .. } => unreachable!(),
        };
        sites.iter().map(upload).collect()
    }

    /// What a server makes of `uploads` with the seeds of the first of them.
    fn mean(&self, uploads: &[Model], seeds: &[[u8; 32]]) -> Result<f32> {
        let mut uploads = uploads.to_vec();
        for (upload, seed) in uploads.iter_mut().zip(seeds) {
            *upload = Seed::from_bytes(*seed).uncover(upload)?;
        }
        let uploads = uploads.into_iter().map(|it| ("", it));
        let mean = Average::of_masked(self.model(0.0), uploads, 16.0)?.computed()?;
        Ok(f32::from_le_bytes(mean.read("w")?[..].try_into()?))
    }
}

fn seeds(sites: &[Masker]) -> Vec<[u8; 32]> {
    sites.iter().map(|it| it.release().unwrap().0).collect()
}

fn plan(sites: &[&str]) -> Plan {
    Plan {
        model: Some("model".into()),
        sites: sites.iter().map(|it| it.to_string()).collect(),
        least: 3,
    }
}

fn of(announcements: &[Announcement]) -> Roster {
    Roster {
        announcements: announcements.into(),
        revoked: None,
    }
}

fn is_first_update(site: &Masker) -> bool {
    site.check_is_first_update(&plan(&SITES), 0).is_ok()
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
    assert!(sites[0].bonds.sums.ids().unwrap().is_empty());
}

#[test]
fn a_site_adds_to_one_set_of_sites_and_uses_each_key_once() {
    let federation = Federation::new();
    let sites = federation.sites("job-1");
    for _ in 0..2 {
        let uploads = federation.uploads(&sites);
        assert_eq!(federation.mean(&uploads, &seeds(&sites)).unwrap(), 1.0);
        assert!(refusal(&sites[0], &[]).contains("has announced no update"));
    }
    assert!(!is_first_update(&sites[0]));

    let later = federation.sites("another-job");
    assert!(refusal(&later[0], &federation.roster(&later[..3])).contains("fedferry forget"));
    let mut stilled = federation.roster(&later[..3]);
    stilled.push(federation.announce(&later[3], "task", 0.0));
    assert!(refusal(&later[0], &stilled).contains("fedferry forget"));

    // Another study with the same sites does not make the first one's round new again.
    federation.uploads(&later);
    seeds(&later);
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
    assert_eq!(sums.find("model").unwrap()[0].sites(), plan(&SITES).sites);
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
        sites[0].mask(of(&sites.each_ref().map(announce)))?;
        sites[0].release().map(drop)
    };
    mask(0, "model", true).unwrap();
    mask(1, "dc", false).unwrap();
    mask(2, "model", true).unwrap();
    for (output, is_weighted) in [("model", false), ("dc", true)] {
        let error = mask(3, output, is_weighted).unwrap_err().to_string();
        assert!(error.contains("another weighting"), "{error}");
    }
}

#[test]
fn a_loss_before_the_release_binds_nobody_and_leaves_the_first_sum_shut() {
    let federation = Federation::new();
    let sites = federation.sites("job");
    let first = federation.uploads(&sites);
    assert!(federation.mean(&first, &[]).is_err());
    assert!(is_first_update(&sites[0]));

    // The server says that d is lost, though it has all four uploads.
    let second = federation.uploads(&sites[..3]);
    let released = seeds(&sites);
    assert_eq!(federation.mean(&second, &released).unwrap(), 1.0);
    assert!(federation.mean(&first, &released).is_err());
    assert!(sites[0].release().is_err());
}

/// A lying server has two jobs at each site, one for the sum of all four and one for that without d. It asks for the
/// seeds in every order that matters.
#[test]
fn no_order_of_releases_opens_two_sums() {
    let federation = Federation::new();
    for choice in 0..8 {
        let sums = SITES.map(|name| {
            let folder = federation.0.path().join(format!("{name}{choice}"));
            SumRecords::of_kit(&folder)
        });
        let [all, three] = ["all", "three"]
            .map(|job| [0, 1, 2, 3].map(|at| federation.site(SITES[at], job, sums[at].clone())));
        federation.uploads(&all);
        federation.uploads(&three[..3]);
        for at in 0..3 {
            let mut jobs = [&all[at], &three[at]];
            jobs.rotate_left(choice >> at & 1);
            jobs[0].release().unwrap();
            let refusal = format!("{:#}", jobs[1].release().unwrap_err());
            assert!(refusal.contains("two sums that differ"), "{refusal}");
            assert!(jobs[1].release().is_err());
        }
    }
}

#[test]
fn one_released_seed_binds_its_site_though_the_sum_was_never_opened() {
    let federation = Federation::new();
    let sites = federation.sites("job");
    federation.uploads(&sites);
    sites[0].release().unwrap();
    assert!(refusal(&sites[0], &federation.roster(&sites[..3])).contains("two sums that differ"));
    let required = sites[0].bonds.required_sites(&plan(&SITES)).unwrap();
    assert_eq!(required, plan(&SITES).sites);
}

#[test]
fn an_approval_allows_one_other_sum_and_then_only_the_two_sets() {
    let federation = Federation::new();
    let sites = federation.sites("job");
    federation.uploads(&sites[..3]);
    seeds(&sites[..3]);
    let of_all = Plan {
        least: 4,
        ..plan(&SITES)
    };
    for site in &sites[..3] {
        assert!(site.check_plan(&of_all).is_err());
        let waiting = site.bonds.approvals.list().unwrap().remove(0).app;
        assert_eq!(OtherSum::in_app(&waiting).unwrap().sites, of_all.sites);
        site.bonds.approvals.approve(&waiting.hash()).unwrap();
        site.check_plan(&of_all).unwrap();
    }
    for roster in [&sites[..], &sites[..3]] {
        federation.uploads(roster);
        seeds(roster);
    }
    assert!(refusal(&sites[1], &federation.roster(&sites[1..])).contains("two sums that differ"));
}

#[test]
fn an_analysis_is_shut_until_its_release_and_then_binds_its_dataset() {
    let federation = Federation::new();
    let sites = federation.sites("job");
    let announce = |site: &Masker| {
        let unmasked = Unmasked::Sums(vec![2.0]);
        let without_model = Plan {
            model: None,
            ..plan(&SITES)
        };
        let announced = site.hold(unmasked, round("task"), without_model, 1.0);
        announced.unwrap().announcement
    };
    let roster = sites.each_ref().map(announce);
    let mut parts = sites
        .each_ref()
        .map(|it| match it.mask(of(&roster)).unwrap().0 {
            Masked::Sums { bytes, .. } => bytes,
            Masked::Update(_) => unreachable!(),
        });
    let sum = |parts: &[Vec<u8>; 4]| sum_of_masked(&parts.each_ref().map(Vec::as_slice));
    assert!(sum(&parts).is_err());
    for (part, seed) in parts.iter_mut().zip(seeds(&sites)) {
        Seed::from_bytes(seed).uncover_numbers(part).unwrap();
    }
    assert_eq!(sum(&parts).unwrap(), [8.0]);
    let three = Vec::from_iter(sites[..3].iter().map(announce));
    assert!(refusal(&sites[0], &three).contains("the dataset heart"));
}
