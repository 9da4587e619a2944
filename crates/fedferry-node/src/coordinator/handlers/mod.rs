//! Requests from sites. Each handler decodes one, tells the driver, and awaits its reply.

mod answers;
mod membership;
mod results;
mod tasks;

pub(super) use membership::MembershipHandler;
pub(super) use results::receive_results;
pub(super) use tasks::TaskHandler;
