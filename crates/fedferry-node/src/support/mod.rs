//! Plumbing that every part of the program uses. It knows nothing of sites, jobs or messages.

pub(crate) mod files;
pub(crate) mod hashes;
pub(crate) mod http;
pub(crate) mod limits;
pub(crate) mod linux;
mod models;
pub(crate) mod names;
pub(crate) mod signals;
pub(crate) mod socket;
pub(crate) mod spare;
mod tasks;
mod unfinished;
mod words;

pub(crate) use models::open_model;
pub(crate) use tasks::{blocking, unless_stopped};
pub(crate) use unfinished::Unfinished;
pub(crate) use words::{a_few, counted, first_line, span};
