//! Reads the values of flags.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use fedferry_net::{Scheme, Url};

pub(super) fn target(text: &str) -> Result<String, fedferry_net::Error> {
    Url::new(Scheme::Tcp, text).map(|url| url.target())
}

pub(super) fn weight(text: &str) -> Result<f64, &'static str> {
    let weight = text
        .trim()
        .parse()
        .ok()
        .filter(|weight: &f64| weight.is_finite() && *weight >= 0.0);
    weight.ok_or("a weight is a number, 0 or more")
}

pub(super) fn monitor(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text
        .trim_start_matches("localhost:")
        .parse()
        .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| "write a port, or an address and port such as 0.0.0.0:9464")
}

pub(super) fn days(text: &str) -> Result<Duration, &'static str> {
    match text.parse::<u32>() {
        Ok(days @ 1..) => Ok(days * Duration::from_hours(24)),
        _ if text == "never" => Ok(Duration::MAX),
        _ => Err("write a number of days from 1, or never"),
    }
}
