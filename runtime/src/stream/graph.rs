//! Graphs: work that is recorded once and replayed with the same arguments.

use std::sync::{Arc, atomic::Ordering};

use super::{Stream, order::Share};
use crate::{
    Error, Result, backend,
    context::{Context, GraphLife},
};

/// Captured work. Collectives in it keep their state on the device, so each replay is a fresh call.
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
    communicators: Vec<Share>,
    _life: Arc<GraphLife>,
}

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
        let _open = self.enter_blocking()?;
        let life = self.context().begin_graph();
        self.queue().begin_capture()?;
        *self.0.capture.lock() = Some(Vec::new());
        let outcome = work();
        let communicators = self.0.capture.lock().take().unwrap_or_default();
        let executable = self.queue().end_capture();
        life.captured.store(true, Ordering::Relaxed);
        outcome?;
        let context = Arc::clone(self.context());
        Ok(Graph { context, executable: executable?, communicators, _life: life })
    }

    /// Queues one run of `graph`.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let _open = self.enter_blocking()?;
        self.check_owner(&graph.context)?;
        let turns = graph.communicators.iter().map(|(order, calls)| order.take_turn(self, *calls));
        let _turns = turns.collect::<Result<Vec<_>>>()?;
        // SAFETY: memory that was dropped after the capture began is kept while the graph lives.
        unsafe { self.queue().replay(&*graph.executable) }
    }
}
