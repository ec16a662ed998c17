//! A stream on a GPU that has planted defects.

use std::{sync::Arc, time::Duration};

use symheap_kernels::abi::HoldArgs;

use super::{Delay, Planter};
use crate::{
    backend::{Event, Function, Graph, Queue},
    types::{LaunchShape, Result},
};

/// Only `launch` differs from `queue`'s.
pub(super) struct Afflicted {
    pub queue: Box<dyn Queue>,
    pub hold: Function,
    pub planter: Arc<Planter>,
}

impl Queue for Afflicted {
    unsafe fn launch(
        &self,
        function: Function,
        shape: LaunchShape,
        arguments: &[u64],
    ) -> Result<()> {
        let (function, delay) = self.planter.next_launch(function);
        if let Some(Delay { duration, never_released }) = delay
            && function.handle != self.hold.handle
        {
            let limit_ns = duration.as_nanos().try_into().unwrap_or(u64::MAX);
            let idle = [HoldArgs { released: never_released, ticket: 1, limit_ns }];
            // SAFETY: the kernel reads only that word, which the planter keeps.
            unsafe {
                self.queue.launch(self.hold, LaunchShape::new(1, 1), bytemuck::cast_slice(&idle))
            }?;
        }
        // SAFETY: the caller's promise. A flawed twin touches the same memory.
        unsafe { self.queue.launch(function, shape, arguments) }
    }

    fn raw(&self) -> usize {
        self.queue.raw()
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.copy(to, from, bytes) }
    }

    unsafe fn fill(&self, to: u64, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.fill(to, byte, bytes) }
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.upload(to, from) }
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.download(to, from) }
    }

    fn record(&self, event: &dyn Event) -> Result<()> {
        self.queue.record(event)
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        self.queue.wait(event)
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    fn synchronize_for(&self, limit: Duration) -> Result<bool> {
        self.queue.synchronize_for(limit)
    }

    fn capture_id(&self) -> Result<Option<u64>> {
        self.queue.capture_id()
    }

    fn begin_capture(&self) -> Result<()> {
        self.queue.begin_capture()
    }

    fn end_capture(&self) -> Result<Box<dyn Graph>> {
        self.queue.end_capture()
    }

    unsafe fn replay(&self, graph: &dyn Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.replay(graph) }
    }
}
