//! The commands that make and change kits.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use fedferry_job::kit::Fingerprint;
use fedferry_net::Scheme;

use super::values::target;

#[derive(Subcommand)]
pub(crate) enum KitCommand {
    /// At a site or a researcher: make a key, and write KIT/request.pem
    #[command(after_help = "Example:\n  fedferry kit request my-kit --name site-3")]
    Request {
        /// A new folder, or the kit to renew
        kit: PathBuf,
        /// The site's name, or the researcher's [default: that of the kit to renew]
        #[arg(long)]
        name: Option<String>,
    },
    /// At the authority: answer a request
    #[command(after_help = "Example:\n  fedferry kit sign authority request.pem --out site-3.pem")]
    Sign {
        /// The folder from `provision --authority`
        authority: PathBuf,
        /// The request.pem of a kit
        request: PathBuf,
        /// The answer, which goes back to that kit
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// The request is from a site or a researcher that has had a certificate before
        #[arg(long)]
        renew: bool,
        /// The request is from the server's kit
        #[arg(long)]
        server: bool,
        /// The request is from a researcher, who may then submit jobs
        #[arg(long, conflicts_with = "server")]
        researcher: bool,
    },
    /// At a site or a researcher: complete the kit with the answer
    #[command(after_help = "Example:\n  fedferry kit accept my-kit site-3.pem")]
    Accept {
        /// The kit that has made the request
        kit: PathBuf,
        /// The answer from `kit sign`
        file: PathBuf,
        /// The root's fingerprint, as the authority has read it to you [default: ask at the terminal; a renewal needs none]
        #[arg(long, value_name = "FINGERPRINT")]
        root: Option<Fingerprint>,
    },
    /// Show who has a certificate, and until when
    #[command(after_help = "Example:\n  fedferry kit list authority")]
    List {
        /// The folder from `provision --authority`
        authority: PathBuf,
    },
    /// Bar a site or a researcher, by writing AUTHORITY/revoked.pem
    #[command(after_help = "Example:\n  fedferry kit revoke authority site-3")]
    Revoke {
        /// The folder from `provision --authority`
        authority: PathBuf,
        /// The site's name, or the researcher's
        name: String,
    },
}

#[derive(Args)]
pub(crate) struct ProvisionArguments {
    /// Where the kits go
    pub(crate) dir: PathBuf,
    /// The address at which sites reach the coordinator
    #[arg(long, value_name = "HOST:PORT", value_parser = target)]
    pub(crate) server: String,
    /// The names of the sites whose kits and keys are to be made here
    #[arg(
        long,
        value_name = "A,B",
        value_delimiter = ',',
        required_unless_present = "authority"
    )]
    pub(crate) sites: Vec<String>,
    /// The names of the researchers whose kits and keys are to be made here
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub(crate) researchers: Vec<String>,
    /// Keep the root key in this folder, so that sites can join, renew and be revoked later
    #[arg(long, value_name = "DIR")]
    pub(crate) authority: Option<PathBuf>,
    /// Let these sites run every app without approval, if all their machines are yours
    #[arg(long, requires = "sites")]
    pub(crate) no_approval: bool,
    /// How frames are carried: tcp, http or grpc
    #[arg(long, value_name = "S", default_value = "tcp")]
    pub(crate) scheme: Scheme,
}
