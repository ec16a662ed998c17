//! The options of `init`. All are read before any rank is waited for.

use std::{str::FromStr, sync::Arc, time::Duration};

use pyo3::prelude::*;
use symheap::{CommunicatorBuilder, Group, Runtime, RuntimeBuilder};

use crate::{
    error::invalid,
    plain::{self, option},
    signals,
};

/// Ranks start devices and libraries at their own pace, whatever the timeout of calls.
const LEAST_TIME_TO_START: Duration = Duration::from_secs(120);

pub fn runtime_builder(options: &Bound<'_, PyAny>) -> PyResult<RuntimeBuilder> {
    let mut builder = Runtime::builder()
        .backend(parsed(options, "backend")?)
        .multicast(parsed(options, "multicast")?)
        .heap_bytes(option(options, "heap_bytes")?)
        .interrupt_when(Arc::new(signals::has_handler_raised));
    if let Some(timeout) = timeout(options, "timeout")? {
        let to_start = timeout.max(LEAST_TIME_TO_START);
        builder = builder.timeout(timeout).setup_timeout(to_start).step_timeout(timeout);
    }
    if let Some(timeout) = timeout(options, "setup_timeout")? {
        builder = builder.setup_timeout(timeout).step_timeout(timeout);
    }
    if let Some(rank) = option(options, "outer_rank")? {
        builder = builder.outer_rank(rank);
    }
    if let Some(ordinal) = option(options, "device")? {
        builder = builder.device(ordinal);
    }
    if let Some(ranks) = option(options, "domain_size")? {
        builder = builder.domain_size(ranks);
    }
    Ok(builder)
}

fn timeout(options: &Bound<'_, PyAny>, name: &str) -> PyResult<Option<Duration>> {
    let given = Some(options.get_item(name)?).filter(|given| !given.is_none());
    Ok(given.map(|given| plain::timeout(&given, name)).transpose()?)
}

fn parsed<T: FromStr<Err = String>>(options: &Bound<'_, PyAny>, name: &str) -> PyResult<T> {
    Ok(option::<String>(options, name)?.parse().map_err(|why| invalid(name, why))?)
}

/// What all of a job's communicators are made with.
#[derive(Clone, Copy)]
pub struct CommunicatorOptions {
    scratch_bytes: Option<usize>,
    max_sms: Option<u32>,
    growing: bool,
    deterministic: bool,
    pdl: bool,
}

impl CommunicatorOptions {
    pub fn new(options: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            scratch_bytes: option(options, "scratch_bytes")?,
            max_sms: option(options, "max_sms")?,
            growing: option(options, "growing")?,
            deterministic: option(options, "deterministic")?,
            pdl: option(options, "pdl")?,
        })
    }

    pub fn builder(self, group: &Group) -> CommunicatorBuilder {
        let mut builder = group.communicator().deterministic(self.deterministic).pdl(self.pdl);
        if let Some(bytes) = self.scratch_bytes {
            builder = builder.scratch_bytes(bytes);
        }
        if self.growing {
            builder = builder.growing();
        }
        if let Some(sms) = self.max_sms {
            builder = builder.max_sms(sms);
        }
        builder
    }
}
