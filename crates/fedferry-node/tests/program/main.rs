//! The program, run as its users run it.

mod deploy;
mod federation;
mod files;
mod harness;
mod jobs;
