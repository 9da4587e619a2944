//! What a site and a coordinator have in common: job files, apps, kits, and the messages between the two.
//!
//! It is a part of the program, and promises no interface to other programs.

#![allow(
    missing_docs,
    clippy::exhaustive_enums,
    clippy::exhaustive_structs,
    reason = "only the program uses it"
)]

pub mod app;
pub mod datasets;
pub mod kit;
#[cfg(test)]
mod manual;
pub mod privacy;
pub mod proto;
pub mod software;
pub mod spec;
pub mod support;
