//! The program, run as its users run it.

mod admin;
mod audit;
mod causes;
mod chaos;
mod checkpoints;
mod cluster;
mod deploy;
mod faults;
mod federation;
mod files;
mod harness;
mod jobs;
mod links;
mod members;
mod operating;
mod policy;
mod quorum;
mod relay;
mod reports;
mod sandbox;
mod settings;
mod signals;
mod slurm;
mod strangers;
mod studies;
mod watching;
