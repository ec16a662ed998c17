//! What a rank's kernels sent, by type of link.

use serde::{Deserialize, Serialize};

/// One rank's use of one type of link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// Data moved. Inside a domain, loads from peers count as well as stores to them.
    pub bytes: u64,
    /// Puts on the network; flags set on peers inside a domain.
    pub messages: u64,
    /// The puts that had a signal.
    #[serde(default)]
    pub signals: u64,
    /// On the network, the longest chain of puts that each waited for the one before. Inside a
    /// domain, the most times that a thread went from sending to waiting.
    pub serial_steps: u64,
}

/// One rank's traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// To ranks whose memory it maps.
    pub domain: Link,
    /// To all others.
    pub network: Link,
}
