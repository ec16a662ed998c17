//! The plain data that every layer speaks in. It imports nothing else of the crate.

mod device;
mod error;
mod format;
pub(crate) mod method;
mod operation;
mod pattern;
mod ranks;
mod self_test;
mod topology;
mod verdict;
mod verdict_text;

pub use device::{Backend, DeviceInfo, LaunchShape};
pub(crate) use error::check_timeout;
pub use error::{Error, ExpiredWait, MAX_TIMEOUT, Result};
pub use format::{Format, ScaleLayout};
pub use method::Method;
pub use operation::Operation;
pub use pattern::Pattern;
pub(crate) use ranks::{Members, RankList};
pub use self_test::Rounding;
pub(crate) use self_test::SelfTests;
pub use symheap_kernels::{Dtype, Reduction};
pub(crate) use topology::any_shared;
pub use topology::{Multicast, MulticastMode, Network, RankInfo, Topology};
pub(crate) use verdict::VERDICT_TIME;
pub use verdict::{Cause, Evidence, Link, Verdict, VerdictKind};

/// The largest symmetric heap: 1 TiB a rank.
pub const MAX_HEAP_BYTES: usize = 1 << 40;
/// The largest message: 1 TiB a rank.
pub const MAX_MESSAGE_BYTES: usize = 1 << 40;
/// The longest row of an epilogue.
pub const MAX_HIDDEN: usize = 1 << 16;
