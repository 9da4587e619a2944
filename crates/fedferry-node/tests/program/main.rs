//! The program, run as its users run it.

mod admin;
mod causes;
mod chaos;
mod checkpoints;
mod deploy;
mod faults;
mod federation;
mod files;
mod harness;
mod jobs;
mod links;
mod operating;
mod quorum;
mod relay;
mod reports;
mod settings;
mod signals;
mod strangers;
mod studies;
mod watching;
