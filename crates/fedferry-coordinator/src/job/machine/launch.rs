//! The rules of a job's start: gather the sites, await the job's turn, reserve at enough sites at once, and start those.
//!
//! Enough are those with which every exchange to come can close, so that no job starts which is bound to fail.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fedferry_admin::{Code, Refusal};

use super::site::{APPROVAL_PAUSE, Invitation, Site, SiteState};
use super::{Claim, Context, JobError, Notice, Sites};

/// Once enough sites have joined, how long the others are waited for.
const LATECOMERS: Duration = Duration::from_secs(15);
const REMIND_AFTER: Duration = Duration::from_secs(15);
const RESERVE_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Launch {
    stage: Stage,
    /// The refusals that the user was last told of.
    reported: Vec<String>,
    /// Whether it has had to wait for one.
    needs_approval: bool,
}

enum Stage {
    Gathering(Gathering),
    Reserving,
    /// Too few sites were free. All holds are given up meanwhile, so that other jobs can use them.
    Pausing {
        until: Option<Instant>,
    },
    /// The job needs some of these sites, whose operators have yet to approve it. Only they are asked meanwhile.
    Approving {
        waiting: Vec<String>,
        ask_at: Option<Instant>,
    },
    /// At these sites, which hold resources.
    Starting(Vec<String>),
    Done,
}

struct Gathering {
    began: Instant,
    remind_at: Instant,
    latecomers_until: Option<Instant>,
    turn: Turn,
}

#[derive(PartialEq)]
enum Turn {
    /// Sites are still waited for.
    NotDue,
    Awaited,
    Given,
}

fn gathering(now: Instant) -> Stage {
    Stage::Gathering(Gathering {
        began: now,
        remind_at: now + REMIND_AFTER,
        latecomers_until: None,
        turn: Turn::NotDue,
    })
}

impl Launch {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            stage: gathering(now),
            reported: Vec::new(),
            needs_approval: false,
        }
    }

    pub(super) fn awaits_turn(&self) -> bool {
        matches!(&self.stage, Stage::Gathering(it) if it.turn == Turn::Awaited)
    }

    /// An approval is waited for only if the job cannot do without that site.
    pub(super) fn may_wait_for(&self, site: &Site) -> bool {
        match &self.stage {
            Stage::Starting(names) => names.contains(&site.name),
            _ => !site.awaits_approval() || self.needs_approval,
        }
    }

    pub(super) fn give_turn(&mut self) {
        if let Stage::Gathering(gathering) = &mut self.stage {
            gathering.turn = Turn::Given;
        }
    }

    pub(super) fn claim(&self) -> Claim {
        match &self.stage {
            Stage::Gathering(it) if it.turn == Turn::NotDue => Claim::Gathering,
            Stage::Gathering(_) | Stage::Reserving | Stage::Pausing { .. } => Claim::Resources,
            Stage::Approving { .. } => Claim::Approval,
            Stage::Starting(_) | Stage::Done => Claim::Running {
                lost: BTreeSet::new(),
            },
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Gathering(Gathering {
                remind_at,
                latecomers_until,
                turn: Turn::NotDue,
                ..
            }) => Some(latecomers_until.map_or(remind_at, |until| until.min(remind_at))),
            Stage::Pausing { until } => until,
            Stage::Approving { ask_at, .. } => ask_at,
            _ => None,
        }
    }

    /// Says whether the first exchange can open.
    pub(super) fn advance(
        &mut self,
        sites: &mut Sites,
        context: &mut Context,
    ) -> Result<bool, JobError> {
        loop {
            let next = match &mut self.stage {
                Stage::Gathering(gathering) => gather(gathering, sites, context)?,
                Stage::Reserving => count_holds(&mut self.reported, sites, context)?,
                Stage::Pausing { until } => {
                    until.take_if(|until| *until <= context.now);
                    let is_over = until.is_none() && !sites.values().any(Site::owes_reply);
                    is_over.then(|| gathering(context.now))
                }
                Stage::Approving { waiting, ask_at } => {
                    self.needs_approval = true;
                    await_approval(waiting, ask_at, sites, context)
                }
                Stage::Starting(names) => start(names, sites, context)?,
                Stage::Done => return Ok(true),
            };
            match next {
                Some(stage) => self.stage = stage,
                None => return Ok(false),
            }
        }
    }
}

fn gather(
    gathering: &mut Gathering,
    sites: &mut Sites,
    context: &mut Context,
) -> Result<Option<Stage>, JobError> {
    let latecomers_until = &mut gathering.latecomers_until;
    let missing = sites
        .values()
        .filter(|site| !site.is_present && !site.is_gone());
    let missing: Vec<_> = missing.map(|site| site.name.clone()).collect();
    if !context.are_enough(sites, |site| site.is_present || !site.is_gone()) {
        let gone = sites.values().filter(|site| site.is_gone());
        return Err(JobError::NotStarted {
            sites: gone.filter_map(with_cause).collect(),
        });
    }
    if context.are_enough(sites, |site| site.is_present) {
        latecomers_until.get_or_insert(context.now + LATECOMERS);
    } else {
        *latecomers_until = None;
    }
    if !missing.is_empty() && latecomers_until.is_none_or(|until| context.now < until) {
        gathering.turn = Turn::NotDue;
        if gathering.remind_at <= context.now {
            // Ever more rarely, since a site may be away for days.
            let waited = context.now.saturating_duration_since(gathering.began);
            gathering.remind_at = context.now + REMIND_AFTER.max(waited / 4);
            context.say(Notice::WaitingToJoin { sites: missing });
        }
        return Ok(None);
    }
    if gathering.turn != Turn::Given {
        gathering.turn = Turn::Awaited;
        return Ok(None);
    }
    if !missing.is_empty() {
        context.say(Notice::DidNotJoin { sites: missing });
    }
    for site in sites.values_mut() {
        if site.is_present {
            site.reserve(context);
        } else {
            site.set_invitation(Invitation::NotSent);
        }
    }
    Ok(Some(Stage::Reserving))
}

fn count_holds(
    reported: &mut Vec<String>,
    sites: &mut Sites,
    context: &mut Context,
) -> Result<Option<Stage>, JobError> {
    if sites.values().any(Site::owes_reply) {
        return Ok(None);
    }
    let refused: Vec<_> = sites
        .values()
        .filter_map(|site| Some((site, refusal(site)?)))
        .collect();
    let reasons = refused
        .iter()
        .map(|(site, refusal)| format!("{}: {}", site.name, refusal.message))
        .collect();
    let is_hopeless =
        |site: &Site| refusal(site).is_some_and(|refusal| !refusal.code.is_retryable());
    let may_join = |site: &Site| !site.is_gone() && !is_hopeless(site);
    if sites.values().any(is_hopeless) && !context.are_enough(sites, may_join) {
        let is_of_resources = refused
            .iter()
            .any(|(_, refusal)| refusal.code == Code::NoResources);
        return Err(if is_of_resources {
            JobError::NoResources { sites: reasons }
        } else {
            JobError::NotStarted { sites: reasons }
        });
    }

    let is_any_busy = refused.iter().any(|(_, it)| it.code == Code::Busy);
    let must_wait = is_any_busy && context.config.waits_for_busy_sites;
    if !must_wait && context.are_enough(sites, Site::is_on_its_way_in) {
        let holders = sites.values().filter(|site| site.is_on_its_way_in());
        let names = holders.map(|site| site.name.clone());
        return Ok(Some(Stage::Starting(names.collect())));
    }
    let unapproved = refused
        .iter()
        .filter(|(_, refusal)| refusal.code == Code::AwaitsApproval);
    let waiting: Vec<_> = unapproved.map(|(site, _)| site.name.clone()).collect();
    let can_do_without = context.are_enough(sites, |site| {
        may_join(site) && !waiting.contains(&site.name)
    });
    for site in sites.values_mut() {
        site.release(context);
    }
    if !waiting.is_empty() && !can_do_without {
        return Ok(Some(Stage::Approving {
            waiting,
            ask_at: Some(context.now + APPROVAL_PAUSE),
        }));
    }
    if reasons != *reported {
        reported.clone_from(&reasons);
        context.say(Notice::WaitingForResources { sites: reasons });
    }
    Ok(Some(Stage::Pausing {
        until: Some(context.now + RESERVE_AGAIN_AFTER),
    }))
}

/// Asks the `waiting` sites again and again. Once one has anything else to say, the launch begins anew.
fn await_approval(
    waiting: &[String],
    ask_at: &mut Option<Instant>,
    sites: &mut Sites,
    context: &mut Context,
) -> Option<Stage> {
    let is_due = ask_at.take_if(|at| *at <= context.now).is_some();
    if sites.values().any(Site::owes_reply) {
        return None;
    }
    let is_among = |site: &Site| waiting.contains(&site.name);
    let has_news = |site: &Site| !site.is_present || !site.awaits_approval();
    if sites.values().any(|site| is_among(site) && has_news(site)) {
        for site in sites.values_mut() {
            site.release(context);
        }
        return Some(Stage::Pausing { until: None });
    }
    if is_due {
        for site in sites.values_mut().filter(|site| is_among(site)) {
            site.reserve(context);
        }
    } else {
        ask_at.get_or_insert(context.now + APPROVAL_PAUSE);
    }
    None
}

fn start(
    names: &[String],
    sites: &mut Sites,
    context: &mut Context,
) -> Result<Option<Stage>, JobError> {
    for site in sites.values_mut() {
        site.bring_in(false, context);
    }
    if sites.values().any(Site::owes_reply) {
        return Ok(None);
    }
    let mut left_behind = Vec::new();
    for site in sites.values_mut().filter(|site| !site.is_running()) {
        // Those that never joined were named when the wait for them ended.
        let is_news = names.contains(&site.name) || refusal(site).is_some() || site.is_gone();
        leave_behind(site, context);
        if is_news && let Some(cause) = site.cause() {
            left_behind.push((site.name.clone(), cause.to_owned()));
        }
    }
    if !context.are_enough(sites, |site| site.is_running() || site.may_return()) {
        return Err(JobError::NotStarted {
            sites: sites.values().filter_map(with_cause).collect(),
        });
    }
    for (site, cause) in left_behind {
        context.say(Notice::GoingOnWithout { site, cause });
    }
    Ok(Some(Stage::Done))
}

/// Records why a site is not in the first exchange, and whether an exchange that needs it should wait.
fn leave_behind(site: &mut Site, context: &Context) {
    site.has_just_left = false;
    let SiteState::Absent(absence) = &mut site.state else {
        return;
    };
    absence.is_wait_renewable = !site.is_present;
    let mut may_come = true;
    if let Invitation::Refused(refusal) =
        std::mem::replace(&mut absence.invitation, Invitation::NotSent)
    {
        may_come = refusal.code.is_retryable();
        absence.cause = refusal.message;
    }
    if may_come {
        absence
            .awaited_until
            .get_or_insert(context.now + context.config.absence);
    }
}

fn refusal(site: &Site) -> Option<&Refusal> {
    match &site.absence()?.invitation {
        Invitation::Refused(refusal) => Some(refusal),
        _ => None,
    }
}

fn with_cause(site: &Site) -> Option<String> {
    Some(format!("{}: {}", site.name, site.cause()?))
}
