//! Whose server a kit belongs to. The kit's root tells, since a server could claim to be of either kind.

use std::path::Path;

use anyhow::{Context, Result};
use fedferry_net::{Proxy, Url};

use super::authority::ROOT_PREFIX;
use super::keys::{self, CERTIFICATE};
use crate::support::files;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Federation {
    /// Its root is from `fedferry provision`.
    #[default]
    Fedferry,
    /// Its sites follow NVFlare's ways wherever their policies say nothing.
    Nvflare,
}

impl Federation {
    /// `roots` is a kit's file of root certificates.
    pub(super) fn of_roots(roots: &Path) -> Result<Self> {
        let text = files::read_text(roots)?;
        let judge = || {
            for der in keys::blocks(&text, CERTIFICATE)? {
                // A root of another maker need not have a common name.
                if keys::name_in_der(&der).is_ok_and(|name| name.starts_with(ROOT_PREFIX)) {
                    return Ok(Self::Fedferry);
                }
            }
            anyhow::Ok(Self::Nvflare)
        };
        judge().with_context(|| roots.display().to_string())
    }

    pub fn is_fedferry(self) -> bool {
        self == Self::Fedferry
    }

    /// The proxy that the environment names for `url`.
    pub fn proxy_for(self, url: &Url) -> Result<Option<Proxy>> {
        match self {
            Self::Fedferry => Ok(Proxy::required_by_env(url)?),
            // NVFlare dials past a proxy that it cannot use.
            Self::Nvflare => Ok(Proxy::from_env_for(url).unwrap_or_else(|error| {
                tracing::warn!("{error}; going on without a proxy, as NVFlare does");
                None
            })),
        }
    }
}
