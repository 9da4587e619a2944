//! The results of one exchange whose models are on their way.

use std::collections::BTreeMap;

use fedferry_job::proto::job::Preview;
use fedferry_tensor::Growing;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// A result's main model, and what its site has said of it beforehand.
#[derive(Clone)]
pub(super) struct Arrival {
    pub(super) preview: Preview,
    pub(super) model: Growing,
}

#[derive(Default)]
pub(super) struct Arrivals {
    /// By site: the latest.
    previews: Mutex<BTreeMap<String, Preview>>,
    /// By site: the latest attempt. It is `None` unless someone wants them, since each holds a file open.
    arriving: Mutex<Option<BTreeMap<String, Arrival>>>,
    changed: Notify,
}

impl Arrivals {
    pub(super) fn begin_watching(&self) {
        *self.arriving.lock() = Some(BTreeMap::new());
    }

    pub(super) fn stop_watching(&self) {
        *self.arriving.lock() = None;
    }

    pub(super) fn is_watched(&self) -> bool {
        self.arriving.lock().is_some()
    }

    pub(super) fn note_preview(&self, site: &str, preview: Preview) {
        self.previews.lock().insert(site.into(), preview);
    }

    pub(super) fn note_model(&self, site: String, model: Growing) {
        let preview = self.previews.lock().get(&site).copied();
        if let Some((arriving, preview)) = self.arriving.lock().as_mut().zip(preview) {
            arriving.insert(site, Arrival { preview, model });
            self.changed.notify_one();
        }
    }

    /// Waits until the models of so many `sites` are whole or under way, and then stops watching. Cancel-safe.
    pub(super) async fn all(&self, sites: usize) -> BTreeMap<String, Arrival> {
        let are_all = |arriving: &mut BTreeMap<String, Arrival>| {
            arriving.len() == sites && !arriving.values().any(|it| it.model.is_given_up())
        };
        loop {
            if let Some(all) = self.arriving.lock().take_if(are_all) {
                return all;
            }
            self.changed.notified().await;
        }
    }
}
