//! What an operator sees of a site: status, doctor and monitor. None of it changes anything.

mod doctor;
mod monitor;
mod status;

use std::sync::Arc;

use fedferry_net::Cell;
use fedferry_resource::Manager;

pub(crate) use doctor::examine;
pub(super) use monitor::{listen as listen_for_monitor, serve as serve_monitor};
pub(crate) use status::ask as ask_status;
pub(super) use status::{listen as listen_for_status, serve as serve_status};

use super::gate::Gate;
use super::jobs::JobTable;
use super::server::Server;
use crate::kit::Kit;

/// What status and monitor read.
pub(super) struct Observer {
    pub(super) kit: Arc<Kit>,
    pub(super) cell: Cell,
    pub(super) gate: Arc<Gate>,
    pub(super) server: Server,
    pub(super) jobs: Arc<JobTable>,
    pub(super) resources: Manager,
}
