use std::time::Duration;

use fedferry_core::Limits;

/// A cell's limits. Each bounds something that a peer could otherwise grow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// How long a link or an incoming stream may show no progress. The default is 60 s.
    pub idle: Duration,
    /// The largest frame, in bytes. An app is deployed in one. The default is 256 MiB.
    pub max_frame: usize,
    /// Connections that one listener keeps open. The default is 4,096.
    pub max_connections: usize,
    /// Those of them that one peer, with the cells below it, may have. The default is 64. Four times as many from one
    /// address may be in their greeting.
    pub max_peer_connections: usize,
    /// Incoming streams open on one link. The default is 256.
    pub max_streams: usize,
    /// Blocking steps of streams that [run](crate::Workers) at once. The default is 128.
    pub max_stream_work: usize,
    /// Unread bytes of one incoming stream. The default is 80 MiB, as NVFlare sends up to 66 MiB ahead.
    /// All the streams of a link may have four times that.
    pub max_unread: usize,
    /// Requests from one link being handled at once. The default is 1,024.
    pub max_requests: usize,
    /// Limits for a body that is read into memory.
    pub body: Limits,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            idle: Duration::from_secs(60),
            max_frame: 256 << 20,
            max_connections: 4096,
            max_peer_connections: 64,
            max_streams: 256,
            max_stream_work: 128,
            max_unread: 80 << 20,
            max_requests: 1024,
            body: Limits::default(),
        }
    }
}
