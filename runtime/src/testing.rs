//! For symheap's own tests and benchmarks. Outside the compatibility promise.

use std::any::Any;

pub use symheap_kernels::locate;

pub use crate::backend::sim::{Link, SimulatedDevice, Traffic};
use crate::{
    AllReduce, Error, Result, Runtime, Stream, Tensor,
    backend::{cuda::NvshmemHeap, sim::Simulator},
    memory::Origin,
};

impl AllReduce<'_> {
    /// Plants a fault: the call uses up its number and does nothing else.
    pub fn skipped(mut self) -> Self {
        self.conduct.is_skipped = true;
        self
    }

    /// Plants a fault: the call omits one signal to one peer.
    pub fn dropping_a_signal(mut self) -> Self {
        self.conduct.drops_signal = true;
        self
    }
}

impl Runtime {
    /// What this rank's kernels send while `work` runs. On a GPU it runs nothing and gives nothing.
    pub fn count_traffic(&self, work: impl FnOnce() -> Result<()>) -> Result<Option<Traffic>> {
        let device = &*self.context.device;
        let Some(simulator) = (device as &dyn Any).downcast_ref::<Simulator>() else {
            return Ok(None);
        };
        device.synchronize()?;
        simulator.take_traffic(true);
        let outcome = work().and_then(|()| device.synchronize());
        let traffic = simulator.take_traffic(false);
        outcome.map(|()| traffic)
    }

    /// Why [`nvshmem_reduce`](Self::nvshmem_reduce) cannot run here; nothing if it can.
    pub fn why_no_nvshmem_reduce(&self) -> Option<String> {
        self.nvshmem().err().map(|why| why.to_string())
    }

    /// Queues NVSHMEM's own sum over all ranks, on symmetric operands. Its waits have no deadline.
    pub fn nvshmem_reduce(
        &self,
        input: Tensor<'_>,
        output: Tensor<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let _open = self.context.enter()?;
        let is_symmetric =
            |tensor: Tensor<'_>| matches!(tensor.as_bytes().origin, Origin::Symmetric { .. });
        if !is_symmetric(input)
            || !is_symmetric(output)
            || input.as_bytes().len() != output.as_bytes().len()
        {
            return Err(Error::invalid(
                "output",
                "both operands must be symmetric, and of one size",
            ));
        }
        // SAFETY: both operands are in the heap, and of one size.
        unsafe { self.nvshmem()?.reduce(input, output, stream.as_raw()) }
    }

    fn nvshmem(&self) -> Result<&NvshmemHeap> {
        match (&*self.context.heap as &dyn Any).downcast_ref::<NvshmemHeap>() {
            None => Err(Error::Unsupported("NVSHMEM needs a GPU".into())),
            Some(heap) if heap.is_limited() => Err(Error::Unsupported(
                "on a shared GPU, NVSHMEM reduces only under MPS with the SMs divided up".into(),
            )),
            Some(heap) => Ok(heap),
        }
    }
}
