//! What sites and jobs may be called.

use anyhow::{Result, ensure};

use crate::protocol::SERVER;

/// Checks a name that becomes one segment of a cell's name and one folder's name.
pub(crate) fn check_segment(what: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    ensure!(
        (1..=64).contains(&name.len()) && name.bytes().all(allowed),
        "{name:?} cannot be {what}: use 1 to 64 letters (A to Z), digits, '-' and '_'"
    );
    Ok(())
}

/// Checks the sites of a job or a federation.
pub(crate) fn check_sites(sites: &[String]) -> Result<()> {
    ensure!((1..=4096).contains(&sites.len()), "there must be 1 to 4096 sites, not {}", sites.len());
    let mut seen = std::collections::HashSet::new();
    for site in sites {
        check_segment("a site's name", site)?;
        // Case is folded because some file systems fold it.
        ensure!(!site.eq_ignore_ascii_case(SERVER), "no site can be named {site}; choose another name");
        ensure!(seen.insert(site.to_lowercase()), "the site {site} is listed twice");
    }
    Ok(())
}
