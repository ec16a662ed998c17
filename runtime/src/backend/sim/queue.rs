//! Simulated streams: an ordered queue with a thread of its own. Graphs replay frozen arguments.

use std::{
    ptr,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{
    block::{Kernel, Stacks},
    lane::Entry,
    machine::Machine,
    network::Network,
    scheduler,
};
use crate::{
    backend::{Event, Function, Graph, Queue, own},
    process::Backoff,
    types::{Error, LaunchShape, Result},
};

pub(super) enum Work {
    Launch(Kernel),
    Copy { to: u64, from: u64, bytes: usize },
    Fill { to: u64, byte: u8, bytes: usize },
    Reach(Arc<Mark>),
    Await(Arc<Mark>),
    Replay(Arc<[Work]>),
}

/// A place in a queue, and the time at which the queue got there.
#[derive(Default)]
pub(super) struct Mark {
    reached: Mutex<Option<Instant>>,
    changed: Condvar,
}

impl Mark {
    fn wait(&self) -> Instant {
        let mut reached = self.reached.lock();
        loop {
            match *reached {
                Some(time) => return time,
                None => self.changed.wait(&mut reached),
            }
        }
    }
}

pub(super) struct SimQueue {
    machine: Arc<Machine>,
    /// Dropping it lets the thread finish what is queued, and end.
    sender: mpsc::Sender<Work>,
    capture: Mutex<Option<Vec<Work>>>,
}

impl SimQueue {
    pub fn new(machine: Arc<Machine>) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let for_worker = Arc::clone(&machine);
        let worker = move || {
            let mut stacks = Stacks::default();
            while let Some(work) = next_work(&receiver, &for_worker) {
                perform(&work, &for_worker, &mut stacks);
                for_worker.finish_work();
            }
        };
        let spawned = thread::Builder::new().name("symheap-stream".into()).spawn(worker);
        spawned.map_err(Error::system("start a simulated stream"))?;
        Ok(Self { machine, sender, capture: Mutex::default() })
    }

    fn push(&self, work: Work) -> Result<()> {
        match (&mut *self.capture.lock(), work) {
            (Some(_), Work::Reach(_) | Work::Await(_)) => {
                Err(Error::invalid("stream", "it is being captured, so nothing can wait for it"))
            }
            (Some(captured), work) => {
                captured.push(work);
                Ok(())
            }
            (None, work) => {
                self.machine.start_work();
                self.sender.send(work).map_err(Error::system("reach a simulated stream"))
            }
        }
    }
}

/// Puts outlive their kernel, so a stream that is idle, or dropped, keeps the network going.
fn next_work(receiver: &mpsc::Receiver<Work>, machine: &Machine) -> Option<Work> {
    let mut backoff = Backoff::default();
    loop {
        match receiver.try_recv() {
            Ok(work) => return Some(work),
            Err(_) if machine.with_network(Network::advance) => backoff.pause(),
            Err(_) => return receiver.recv().ok(),
        }
    }
}

fn perform(work: &Work, machine: &Machine, stacks: &mut Stacks) {
    let pointer = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
    match *work {
        Work::Launch(ref kernel) => {
            // SAFETY: promised by whoever queued the work.
            if let Err(error) = unsafe { scheduler::run(kernel, machine, stacks) } {
                machine.fault.get_or_init(|| error);
            }
        }
        // SAFETY: promised by whoever queued the work.
        Work::Copy { to, from, bytes } => unsafe { pointer(to).copy_from(pointer(from), bytes) },
        // SAFETY: promised by whoever queued the work.
        Work::Fill { to, byte, bytes } => unsafe { pointer(to).write_bytes(byte, bytes) },
        Work::Reach(ref mark) => {
            *mark.reached.lock() = Some(Instant::now());
            mark.changed.notify_all();
        }
        Work::Await(ref mark) => drop(mark.wait()),
        Work::Replay(ref graph) => graph.iter().for_each(|work| perform(work, machine, stacks)),
    }
}

impl Queue for SimQueue {
    fn raw(&self) -> usize {
        0
    }

    unsafe fn launch(
        &self,
        function: Function,
        shape: LaunchShape,
        arguments: &[u64],
    ) -> Result<()> {
        // SAFETY: `Simulator::load` made the handle from such a function.
        let entry = unsafe { std::mem::transmute::<usize, Entry>(function.handle) };
        self.push(Work::Launch(Kernel { entry, shape, arguments: arguments.into() }))
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.push(Work::Copy { to, from, bytes })
    }

    unsafe fn fill(&self, to: u64, byte: u8, bytes: usize) -> Result<()> {
        self.push(Work::Fill { to, byte, bytes })
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        let (from, bytes) = (from.as_ptr().expose_provenance() as u64, from.len());
        self.push(Work::Copy { to, from, bytes }).and_then(|()| self.synchronize())
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        let (bytes, to) = (to.len(), to.as_mut_ptr().expose_provenance() as u64);
        self.push(Work::Copy { to, from, bytes }).and_then(|()| self.synchronize())
    }

    fn record(&self, event: &dyn Event) -> Result<()> {
        let (event, mark) = (own::<SimEvent>(event, "event")?, Arc::<Mark>::default());
        self.push(Work::Reach(Arc::clone(&mark)))?;
        *event.latest.lock() = Some(mark);
        Ok(())
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        let latest = own::<SimEvent>(event, "event")?.latest.lock().clone();
        latest.map_or(Ok(()), |mark| self.push(Work::Await(mark)))
    }

    fn synchronize(&self) -> Result<()> {
        let mark = Arc::<Mark>::default();
        self.push(Work::Reach(Arc::clone(&mark)))?;
        mark.wait();
        self.machine.check()
    }

    fn synchronize_for(&self, limit: Duration) -> Result<bool> {
        let mark = Arc::<Mark>::default();
        self.push(Work::Reach(Arc::clone(&mark)))?;
        let wait = mark.changed.wait_while_for(&mut mark.reached.lock(), |at| at.is_none(), limit);
        self.machine.check().map(|()| !wait.timed_out())
    }

    fn capture_id(&self) -> Result<Option<u64>> {
        Ok(self.capture.lock().as_ref().map(|_| ptr::from_ref(self).addr() as u64))
    }

    fn begin_capture(&self) -> Result<()> {
        *self.capture.lock() = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn Graph>> {
        Ok(Box::new(SimGraph(self.capture.lock().take().unwrap_or_default().into())))
    }

    unsafe fn replay(&self, graph: &dyn Graph) -> Result<()> {
        self.push(Work::Replay(Arc::clone(&own::<SimGraph>(graph, "graph")?.0)))
    }
}

#[derive(Default)]
pub(super) struct SimEvent {
    latest: Mutex<Option<Arc<Mark>>>,
}

impl SimEvent {
    fn time(&self) -> Result<Instant> {
        let latest = self.latest.lock().clone();
        latest
            .map(|mark| mark.wait())
            .ok_or_else(|| Error::invalid("event", "it was never recorded"))
    }
}

impl Event for SimEvent {
    fn since(&self, start: &dyn Event) -> Result<Duration> {
        Ok(self.time()?.saturating_duration_since(own::<Self>(start, "event")?.time()?))
    }
}

pub(super) struct SimGraph(pub Arc<[Work]>);

impl Graph for SimGraph {}
