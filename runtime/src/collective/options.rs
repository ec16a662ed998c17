//! How one rank makes a call. Ranks need not agree on any of it.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LaunchOptions {
    pub pdl: bool,
    pub completes_late: bool,
    pub delay: Option<(DelayPoint, Duration)>,
}

/// Where a straggler is held up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DelayPoint {
    /// Before the kernel starts.
    Launch,
    /// In the kernel, before it tells its peers that it has arrived.
    Entry,
    /// In the kernel, between its phases.
    Middle,
}

/// A planted fault, which only the `testing` feature can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "testing"), expect(dead_code))]
pub enum Tamper {
    /// The call uses up its number and does nothing else.
    Skip,
    /// It omits one signal to one peer.
    DropSignal,
    /// It is late.
    Delay(DelayPoint, Duration),
}
