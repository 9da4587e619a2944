//! Combining a step's results while their models are still arriving.
//!
//! It is only a head start. What it makes is used if the results that count turn out to be just those that it has had.
//! Otherwise it is thrown away, and they are combined as if it had never been.

use std::collections::BTreeMap;
use std::sync::Arc;

use fedferry_job::proto::task::MODEL;
use fedferry_job::support::{blocking, spawn};
use fedferry_tensor::Growing;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::job::arrivals::Arrival;
use crate::job::inbox::{Inbox, Input};
use crate::job::machine::is_valid_weight;
use crate::job::request::Request;
use crate::job::step::{Combine, Overlap, SiteResult, SiteResults, Step};

/// A model of one block has no later blocks to wait for.
const LEAST_BYTES: u64 = 512 << 10;
/// Each takes one more open file. With more, the coordinator's own link is busy in both directions anyway.
const MOST_SITES: usize = 100;

/// Whether a step can gain by it.
pub(super) fn suits(step: &Step, overlap: Overlap) -> bool {
    let output = step.outputs.get(MODEL);
    let is_large = output.is_some_and(|it| it.like.layout().data_len() > LEAST_BYTES);
    overlap != Overlap::None && is_large && step.sites.len() <= MOST_SITES
}

/// Dropping it stops the work.
pub(super) struct Early<T> {
    arrivals: BTreeMap<String, Arrival>,
    made: oneshot::Receiver<Option<T>>,
}

impl<T: Send + 'static> Early<T> {
    /// `None` if one of the results is bound to be refused.
    pub(super) fn begin(
        request: &Arc<Request>,
        arrivals: BTreeMap<String, Arrival>,
        combine: Arc<impl Combine<Combined = T>>,
        inbox: Inbox,
        ended: CancellationToken,
    ) -> Option<Self> {
        let weights = || arrivals.values().map(|it| it.preview.weight);
        let are_valid = weights().all(|weight| weight.is_some_and(is_valid_weight));
        if !are_valid && weights().any(|weight| weight.is_some()) {
            return None;
        }
        request.drop_bases(); // so that their files can be written over
        let expected = |(site, arrival): (&String, &Arrival)| {
            let model = arrival.model.model().clone();
            (site.clone(), SiteResult::expected(arrival.preview, model))
        };
        let results: SiteResults = arrivals.iter().map(expected).collect();
        let may_send = combine.overlap() == Overlap::CombineAndSend;
        let after = request.clone();
        let on_begin = move |model: Growing| {
            if may_send {
                let after = after.clone();
                inbox.send(Input::SendAhead { model, after });
            }
        };
        let work = move || Ok(combine.combine_early(&results, &ended, Box::new(on_begin))?);
        let (tell, made) = oneshot::channel();
        spawn(async move {
            // If the cause lasts, it comes up again when the results are combined in the usual way.
            let note = |error: &_| tracing::debug!("combining early has failed: {error:#}");
            _ = tell.send(blocking(work).await.inspect_err(note).ok());
        });
        Some(Self { arrivals, made })
    }

    /// What it has made, if that is of just these `results`. Either way, it has stopped writing when this returns.
    pub(super) async fn finish(mut self, results: &SiteResults) -> Option<T> {
        if !self.is_of(results) {
            self.stop().await;
            return None;
        }
        (&mut self.made).await.ok()?
    }

    pub(super) async fn stop(mut self) {
        self.give_up();
        _ = (&mut self.made).await;
    }

    fn is_of(&self, results: &SiteResults) -> bool {
        let is_same = |(site, result): (&String, &SiteResult)| {
            let both = self.arrivals.get(site).zip(result.models.get(MODEL));
            both.is_some_and(|(Arrival { preview, model }, counted)| {
                // Their blocks were hashed as they arrived, so this reads nothing.
                (preview.weight, preview.is_difference) == (result.weight, result.is_difference)
                    && model.is_whole()
                    && model
                        .model()
                        .fingerprint()
                        .is_ok_and(|it| Ok(it) == counted.fingerprint())
            })
        };
        results.len() == self.arrivals.len() && results.iter().all(is_same)
    }
}

impl<T> Early<T> {
    fn give_up(&self) {
        self.arrivals.values().for_each(|it| it.model.give_up());
    }
}

impl<T> Drop for Early<T> {
    fn drop(&mut self) {
        self.give_up();
    }
}
