//! Who adds to a sum, and the keys that each pair of them shares.

use std::fmt;

use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::digest::{Context, SHA256};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};

use super::stream::Stream;
use crate::Error;

const LABEL: &[u8] = b"fedferry masks 2";

/// A site's X25519 key for one sum. Masking uses it up, so that no mask covers two updates.
pub struct MaskKey {
    private: PrivateKey,
    public: [u8; 32],
}

impl fmt::Debug for MaskKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MaskKey")
            .field("public", &self.public)
            .finish_non_exhaustive()
    }
}

impl MaskKey {
    /// A fresh one.
    pub fn generate() -> Result<Self, Error> {
        Self::of(PrivateKey::generate(&X25519).ok())
    }

    /// Only for known answers, since a secret that is used twice gives the updates away.
    #[cfg(test)]
    pub(super) fn from_secret(secret: &[u8; 32]) -> Result<Self, Error> {
        Self::of(PrivateKey::from_private_key(&X25519, secret).ok())
    }

    fn of(private: Option<PrivateKey>) -> Result<Self, Error> {
        let with_public = |private: PrivateKey| {
            let public = private
                .compute_public_key()
                .ok()?
                .as_ref()
                .try_into()
                .ok()?;
            Some(Self { private, public })
        };
        private
            .and_then(with_public)
            .ok_or_else(|| Error::Invalid("no key for masks can be made".into()))
    }

    /// What the other sites must learn.
    pub fn public(&self) -> [u8; 32] {
        self.public
    }
}

/// One site of a [`Roster`].
#[derive(Debug, Clone)]
pub struct Member {
    name: String,
    weight: f64,
    key: [u8; 32],
    is_wide: bool,
}

impl Member {
    /// `key` is the [public](MaskKey::public) one.
    pub fn new(name: &str, weight: f64, key: [u8; 32]) -> Self {
        Self {
            name: name.into(),
            weight,
            key,
            is_wide: false,
        }
    }

    /// This, saying whether its update [is wide](super::Update::is_wide).
    pub fn wide_if(self, is_wide: bool) -> Self {
        Self { is_wide, ..self }
    }
}

/// All the sites of one sum. If two of them have different rosters, the sum is noise.
#[derive(Debug, Clone)]
pub struct Roster {
    /// In the order of their names.
    members: Vec<Member>,
    total_weight: f64,
    context: Vec<u8>,
    hash: Vec<u8>,
}

/// One member's part in a sum.
pub(super) struct Part {
    pub(super) name: String,
    /// Of the weight.
    pub(super) share: f64,
    /// If all members count alike.
    pub(super) equal_share: f64,
    pub(super) streams: Vec<Stream>,
}

impl Roster {
    /// How many members must have a weight above 0. Of two, each could work out the other's update from the mean.
    pub const LEAST: usize = 3;

    /// `context` is whatever else all must agree on, such as the job and the round.
    pub fn new(mut members: Vec<Member>, context: &[u8]) -> Result<Self, Error> {
        let invalid = |cause: String| Err(Error::Invalid(format!("the roster {cause}")));
        members.sort_by_key(|member| member.key);
        if members.windows(2).any(|pair| pair[0].key == pair[1].key) {
            return invalid("has a key twice".into());
        }
        members.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = members.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return invalid(format!("has {:?} twice", pair[0].name));
        }
        let count = members.iter().filter(|member| member.weight > 0.0).count();
        if count < Self::LEAST {
            return invalid(format!(
                "needs {} sites with a weight above 0, and has {count}",
                Self::LEAST
            ));
        }
        let total_weight: f64 = members.iter().map(|member| member.weight).sum();
        if !total_weight.is_normal() || members.iter().any(|member| member.weight < 0.0) {
            return invalid("has a weight that is not a number of 0 or more".into());
        }

        let mut hasher = Context::new(&SHA256);
        let mut add = |field: &[u8]| {
            hasher.update(&(field.len() as u64).to_le_bytes());
            hasher.update(field);
        };
        add(LABEL);
        add(context);
        for member in &members {
            add(member.name.as_bytes());
            add(&member.weight.to_le_bytes());
            add(&member.key);
            add(&[member.is_wide.into()]);
        }
        let hash = hasher.finish().as_ref().into();
        Ok(Self {
            members,
            total_weight,
            context: context.into(),
            hash,
        })
    }

    pub(super) fn context(&self) -> &[u8] {
        &self.context
    }

    pub(super) fn is_wide(&self) -> bool {
        self.members.iter().any(|member| member.is_wide)
    }

    /// Of a pair, the one whose name comes first adds their stream, and the other subtracts it.
    pub(super) fn part_of(&self, key: &MaskKey) -> Result<Part, Error> {
        let own = self.members.iter().find(|member| member.key == key.public);
        let own = own.ok_or_else(|| Error::Invalid("the roster lacks this site's key".into()))?;
        let stream_with = |other: &Member| {
            let (first, second, sign) = if own.name < other.name {
                (own, other, 1)
            } else {
                (other, own, -1)
            };
            let derive = |secret: &[u8]| {
                let mut shared = [0; 32];
                let pseudorandom = Salt::new(HKDF_SHA256, &self.hash).extract(secret);
                let info = [LABEL, &first.key, &second.key];
                pseudorandom
                    .expand(&info, HKDF_SHA256)
                    .and_then(|output| output.fill(&mut shared))
                    .map_err(drop)?;
                Stream::new(&shared, sign).ok_or(())
            };
            agreement::agree(
                &key.private,
                UnparsedPublicKey::new(&X25519, other.key),
                (),
                derive,
            )
            .map_err(|()| {
                Error::Invalid(format!(
                    "the key of {:?} in the roster is not usable",
                    other.name
                ))
            })
        };
        let others = self.members.iter().filter(|member| member.name != own.name);
        Ok(Part {
            name: own.name.clone(),
            share: own.weight / self.total_weight,
            equal_share: 1.0 / self.members.len() as f64,
            streams: others.map(stream_with).collect::<Result<_, _>>()?,
        })
    }
}
