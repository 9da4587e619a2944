//! The program, run as its users run it.

mod admin;
mod deploy;
mod federation;
mod files;
mod harness;
mod jobs;
