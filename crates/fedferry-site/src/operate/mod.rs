//! What an operator sees of a site: status, doctor and monitor. None of it changes anything.

mod doctor;
pub(crate) mod handover;
mod monitor;
mod status;

use std::sync::Arc;

use fedferry_job::kit::Kit;
use fedferry_net::Cell;
use fedferry_resource::Manager;

use crate::admin::gate::Gate;
use crate::jobs::{Counters, JobTable};
use crate::server::Server;

pub use doctor::examine;
pub(crate) use monitor::{listen as listen_for_monitor, serve as serve_monitor};
pub use status::ask as ask_status;
pub(crate) use status::{listen as listen_for_status, serve as serve_status};

/// What status and monitor read.
pub(crate) struct Observer {
    pub(crate) kit: Arc<Kit>,
    pub(crate) cell: Cell,
    pub(crate) counters: Counters,
    pub(crate) gate: Arc<Gate>,
    pub(crate) server: Server,
    pub(crate) jobs: Arc<JobTable>,
    pub(crate) resources: Manager,
}
