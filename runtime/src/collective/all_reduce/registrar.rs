//! The scope in which a communicator registers the ordinary operands that it is given.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::AllReduce;
use crate::{
    collective::Communicator,
    memory::{Mapping, Tensor},
    plan::Plan,
    stream::Stream,
    types::Result,
};

#[derive(Default)]
pub(crate) struct Registrar {
    /// The calls of `registering` that are under way.
    scopes: AtomicUsize,
    /// Graphs may use them for as long as the communicator lives.
    mappings: Mutex<Vec<Mapping>>,
}

impl Registrar {
    pub fn is_active(&self) -> bool {
        self.scopes.load(Ordering::Relaxed) > 0
    }

    /// Collective.
    pub fn close(&self) -> Result<()> {
        self.mappings.lock().drain(..).try_for_each(|mapping| mapping.close())
    }
}

impl Communicator {
    /// Runs `work`, in which each all-reduce first registers its ordinary operands, so that it needs
    /// no copy. Wrap a graph capture in it: ranks then meet on the host once for each captured call,
    /// and never at replay. Memory that one rank cannot share is staged on all.
    ///
    /// The registrations last until [`destroy`](Self::destroy). A [`DeviceBuffer`](crate::DeviceBuffer)
    /// stays allocated for that long by itself; the caller's own memory must be kept.
    pub fn registering<T>(&self, work: impl FnOnce() -> T) -> T {
        self.registrar.scopes.fetch_add(1, Ordering::Relaxed);
        scopeguard::defer! { self.registrar.scopes.fetch_sub(1, Ordering::Relaxed); }
        work()
    }

    pub(super) fn register_and_reduce(
        &self,
        call: &AllReduce<'_>,
        stream: &Stream,
    ) -> Result<Plan> {
        let (input, output) = (call.input.as_bytes(), call.output.as_bytes());
        let in_place = input.address() == output.address();
        let own = self
            .supports(call)
            .map(|plan| (plan.is_staged(), in_place, input.len(), plan.pattern()));
        let all = self.group.exchange().vote("register a call's operands", own)?;
        // Ranks that differ in any of these could not share one direct plan.
        if !all.iter().all(|&each| each.0 && each == all[0]) {
            return self.reduce_as_given(call, stream);
        }

        let of_input = Mapping::open(&self.group, input)?;
        let of_output = match in_place || call.epilogue.is_some() {
            true => None,
            false => Mapping::open(&self.group, output)?,
        };
        let registered = call.with_operands(
            through(of_input.as_ref(), call.input)?,
            through(if in_place { of_input.as_ref() } else { of_output.as_ref() }, call.output)?,
        );
        let plan = self.reduce_as_given(&registered, stream);
        self.registrar.mappings.lock().extend(of_input.into_iter().chain(of_output));
        plan
    }
}

fn through<'a>(mapping: Option<&'a Mapping>, tensor: Tensor<'a>) -> Result<Tensor<'a>> {
    mapping.map_or(Ok(tensor), |mapping| mapping.view(tensor.as_bytes()).typed(tensor.dtype()))
}
