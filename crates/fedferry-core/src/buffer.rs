use std::ops::Deref;

use bytes::Bytes;

/// Shared, immutable bytes over anything that holds bytes: a vector, a string, an array or a mapped file.
/// Neither this nor slicing the result copies any data.
pub fn view(owner: impl AsRef<[u8]> + Send + 'static) -> Bytes {
    Bytes::from_owner(owner)
}

/// Collects bytes with amortised doubling, then hands them over without a copy.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AppendBuffer(Vec<u8>);

impl AppendBuffer {
    /// An empty buffer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds bytes at the end.
    pub fn append(&mut self, data: impl AsRef<[u8]>) {
        self.0.extend_from_slice(data.as_ref());
    }

    /// Turns the content into shared, immutable bytes.
    pub fn freeze(self) -> Bytes {
        self.0.into()
    }
}

/// A buffer with a first content.
impl From<Vec<u8>> for AppendBuffer {
    fn from(first: Vec<u8>) -> Self {
        Self(first)
    }
}

impl Deref for AppendBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
