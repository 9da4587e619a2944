//! Warning of a certificate's end in good time.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use fedferry_net::Certificate;

const DAY: Duration = Duration::from_hours(24);
const WARN_DAYS_BEFORE: u32 = 30;

fn time_left(certificate: &Certificate) -> Duration {
    let left = certificate.expires.duration_since(SystemTime::now());
    left.unwrap_or_default()
}

pub fn days_left(certificate: &Certificate) -> u64 {
    time_left(certificate).as_secs() / DAY.as_secs()
}

/// Logs a warning if it expires soon, and returns that.
pub fn warn_if_near(certificate: &Certificate) -> Option<String> {
    if time_left(certificate) > WARN_DAYS_BEFORE * DAY {
        return None;
    }
    let when = match days_left(certificate) {
        0 => "within a day".into(),
        1 => "in 1 day".into(),
        days => format!("in {days} days"),
    };
    let warning = format!(
        "the certificate of {} expires {when}; renew it with `fedferry kit request`, or ask for a new kit",
        certificate.name
    );
    tracing::warn!("{warning}");
    Some(warning)
}

/// Looks now and then daily, for as long as it is polled.
pub async fn keep_warning(certificates: &[Certificate]) -> Infallible {
    loop {
        for certificate in certificates {
            warn_if_near(certificate);
        }
        tokio::time::sleep(DAY).await;
    }
}
