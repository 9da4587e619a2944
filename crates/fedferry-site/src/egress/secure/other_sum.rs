//! The question to a site's operator whether it may add to a second sum, with other sites.

use std::collections::{BTreeMap, BTreeSet};

use fedferry_admin::App;
use serde_json::json;

const SUBJECT: &str = "sum.of";
const EARLIER: &str = "sum.earlier";
const SITES: &str = "sum.sites";

/// It waits among the apps, as one without files. An approval holds until the site has added to that sum, since the
/// earlier ones are a part of its hash.
pub struct OtherSum {
    /// The model or the dataset, in words.
    pub subject: String,
    /// The sites of each earlier sum, by its id.
    pub earlier: BTreeMap<String, BTreeSet<String>>,
    /// Those that the job asks. Its sum may lack some of them.
    pub sites: BTreeSet<String>,
}

impl OtherSum {
    pub(super) fn as_app(&self, job_name: &str) -> App {
        let mut app = App::default();
        app.name = job_name.into();
        app.settings = BTreeMap::from([
            (SUBJECT.into(), self.subject.clone()),
            (EARLIER.into(), json!(self.earlier).to_string()),
            (SITES.into(), json!(self.sites).to_string()),
        ]);
        app
    }

    /// `None` for a real app.
    pub fn in_app(app: &App) -> Option<Self> {
        let sum = Self {
            subject: app.settings.get(SUBJECT)?.clone(),
            earlier: serde_json::from_str(app.settings.get(EARLIER)?).ok()?,
            sites: serde_json::from_str(app.settings.get(SITES)?).ok()?,
        };
        (sum.as_app("").hash() == app.hash()).then_some(sum)
    }
}
