//! Graphs: work that is recorded once and replayed with the same arguments.

use std::sync::Arc;

use scopeguard::ScopeGuard;

use super::{
    Stream,
    access::{Recording, Uses, cannot_be_captured},
};
use crate::{
    backend,
    context::{Context, Token},
    types::{Error, Result},
};

/// Captured work. Collectives in it keep their state on the device, so each replay is a fresh call.
/// It keeps the buffers that it uses, so they may be dropped before it.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
/// let (input, output) = (runtime.alloc::<f32>(1)?, runtime.alloc::<f32>(1)?);
/// let call = AllReduce::new(&input, &output);
/// communicator.prepare_calls(&[call])?;
/// let graph = stream.capture(|| communicator.all_reduce(&call, &stream).map(drop))?;
/// for value in [1.0, 2.0] {
///     stream.upload(&input, &[value])?;
///     stream.replay(&graph)?;
///     assert_eq!(stream.download(&output)?, [value * communicator.group().size() as f32]);
/// }
/// # Ok::<(), Error>(())
/// ```
pub struct Graph {
    context: Arc<Context>,
    executable: Box<dyn backend::Graph>,
    uses: Uses,
}

#[cfg(feature = "testing")]
impl Graph {
    pub(crate) fn parts(&self) -> (&dyn backend::Device, &dyn backend::Graph) {
        (&*self.context.device, &*self.executable)
    }
}

impl Stream {
    /// Records what `work` queues on this stream, without running it.
    pub fn capture<E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let context = self.context();
        let _open = context.enter()?;
        let _capture = context.lifetimes.begin_capture();
        self.begin_recording()?;
        let on_panic = scopeguard::guard((), |()| drop(self.end_recording()));
        let outcome = work();
        ScopeGuard::into_inner(on_panic);
        let (executable, uses) = self.end_recording();
        outcome?;
        Ok(Graph { context: Arc::clone(context), executable: executable?, uses })
    }

    /// Queues one run of `graph`. It is an error if memory that the graph uses has been freed or
    /// unregistered. If one of its communicators has been destroyed, it does nothing.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let access = self.access_outside_capture()?;
        self.check_owner(&graph.context)?;
        let _unrevoked = self.context().lifetimes.hold_off_revoking();
        let shares = || graph.uses.communicators.values();
        if shares().any(|share| share.order.is_destroyed()) {
            return Ok(());
        }
        if graph.uses.tokens.values().any(Token::is_revoked) {
            return Err(Error::invalid("graph", "it uses memory that was freed or unregistered"));
        }
        let turns = shares().map(|share| share.order.take_turn(&access, share.calls));
        let _turns = turns.collect::<Result<Vec<_>>>()?;
        // SAFETY: the graph holds a token for all that it uses, and none is revoked.
        unsafe { access.queue().replay(&*graph.executable) }
    }

    /// Waits for other threads' operations on the stream to end.
    fn begin_recording(&self) -> Result<()> {
        let (queue, mut recording) = (&self.0.queue, self.0.recording.write());
        if recording.is_some() {
            return Err(cannot_be_captured());
        }
        let start = self.context().device.untimed_event()?;
        queue.record(&*start)?;
        queue.begin_capture()?;
        *recording = Some(Recording { start, uses: Default::default() });
        Ok(())
    }

    fn end_recording(&self) -> (Result<Box<dyn backend::Graph>>, Uses) {
        let mut recording = self.0.recording.write();
        let uses = recording.take().map(|recording| recording.uses.into_inner());
        (self.0.queue.end_capture(), uses.unwrap_or_default())
    }
}
