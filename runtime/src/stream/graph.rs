//! Graphs: work that is recorded once and replayed with the same arguments.

use std::sync::{Arc, atomic::Ordering};

use super::{Stream, order::Share};
use crate::{
    Error, Result, backend,
    context::{Context, GraphLife},
};

/// Captured work. Collectives in it keep their state on the device, so each replay is a fresh call.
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
