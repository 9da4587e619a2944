//! A job's processes: starting them, ending them, and finding them again after the site was killed.

mod gpus;
mod orphans;
mod printed;
mod process;
mod search_path;
mod traceback;
mod watchdog;

pub(super) use gpus::gpus_as_in_nvflare;
pub(super) use process::{Exit, GRACE, ProcessGroup, end_orphans_of};
pub(super) use search_path::{job_path, search_path};
pub(super) use traceback::Exception;
