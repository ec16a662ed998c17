//! The environment variables, since a program that was written for NCCL can pass no options.

use std::{env, ops::RangeInclusive, time::Duration};

use symheap::{MAX_HEAP_BYTES, MAX_TIMEOUT, Result};
use symheap_ffi::invalid;

#[derive(Clone, Copy)]
pub struct Settings {
    pub timeout: Duration,
    pub heap_bytes: usize,
    pub max_sms: Option<u32>,
}

impl Settings {
    /// Just under PyTorch's ten minutes, so that a verdict comes before it gives up.
    const TIMEOUT_SECONDS: u64 = 540;
    const HEAP_MIB: u64 = 1024;

    pub fn from_environment() -> Result<Self> {
        let seconds = number("SYMHEAP_TIMEOUT", 1..=MAX_TIMEOUT.as_secs())?;
        let heap_mib = number("SYMHEAP_HEAP_MIB", 1..=(MAX_HEAP_BYTES >> 20) as u64)?;
        Ok(Self {
            timeout: Duration::from_secs(seconds.unwrap_or(Self::TIMEOUT_SECONDS)),
            heap_bytes: (heap_mib.unwrap_or(Self::HEAP_MIB) as usize) << 20,
            max_sms: number("NCCL_MAX_CTAS", 1..=u32::MAX.into())?.map(|blocks| blocks as u32),
        })
    }

    /// For steps on the host, in which ranks may be compiling.
    pub fn setup_timeout(&self) -> Duration {
        self.timeout.max(Duration::from_secs(120))
    }
}

/// Whether the user has asked NCCL to say what it is doing.
pub fn is_verbose() -> bool {
    env::var_os("NCCL_DEBUG").is_some_and(|level| !level.is_empty())
}

fn number(variable: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
    let Some(text) = env::var_os(variable).filter(|text| !text.is_empty()) else { return Ok(None) };
    let number = text.to_str().and_then(|text| text.trim().parse().ok());
    let reason =
        || format!("{text:?} is not a whole number from {} to {}", range.start(), range.end());
    number.filter(|own| range.contains(own)).map(Some).ok_or_else(|| invalid(variable, reason()))
}
