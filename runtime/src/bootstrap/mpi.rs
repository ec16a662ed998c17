//! Bootstrap over MPI.

use std::{collections::HashMap, mem, sync::Arc, time::Duration};

use mpi::{
    Threading,
    environment::Universe,
    request::{Request, StaticScope},
    topology::SimpleCommunicator,
    traits::{Communicator, Destination, Equivalence, Source},
};
use parking_lot::Mutex;

use crate::{
    bootstrap::Bootstrap,
    types::{Error, Result},
};

/// A job started by `mpirun` or `srun`. Clones share one MPI session.
///
/// Dropping it calls nothing collective. End with [`finalize`](Self::finalize) or
/// [`abort`](Self::abort).
#[derive(Clone)]
pub struct MpiBootstrap {
    rank: usize,
    world_size: usize,
    session: Arc<Mutex<Slot>>,
}

/// Empty once finalised.
struct Slot(Option<Session>);

struct Session {
    /// Present if this library initialised MPI.
    universe: Option<Universe>,
    /// A private copy, so that our tags never meet the application's.
    world: SimpleCommunicator,
    sends: Vec<Transfer>,
    /// By sender and channel. A long message arrives only while its sender runs.
    receives: HashMap<(usize, u16), Transfer>,
}

/// A send or receive that has begun.
struct Transfer {
    request: Request<'static, [u8]>,
    message: Vec<u8>,
}

impl Transfer {
    /// The message, once MPI is done with it.
    fn test(self) -> Result<Vec<u8>, Self> {
        match self.request.test() {
            Ok(_) => Ok(self.message),
            Err(request) => Err(Self { request, ..self }),
        }
    }
}

// SAFETY: MPI runs at MPI_THREAD_SERIALIZED or above, and the mutex serialises our calls.
unsafe impl Send for Slot {}

impl Drop for Slot {
    fn drop(&mut self) {
        // The destructors of the mpi crate are collective.
        mem::forget(self.0.take());
    }
}

impl MpiBootstrap {
    /// Initialises MPI, or joins it if the application already has. Collective over all ranks.
    pub fn new() -> Result<Self> {
        let universe = mpi::initialize_with_threading(Threading::Serialized).map(|(own, _)| own);
        let needed = if universe.is_some() { Threading::Serialized } else { Threading::Multiple };
        if mpi::environment::threading_support() < needed {
            mem::forget(universe);
            return Err(Error::System(format!("MPI runs below the thread level {needed:?}")));
        }
        let world = SimpleCommunicator::world().duplicate();
        let (rank, world_size) = (world.rank() as usize, world.size() as usize);
        let session = Session { universe, world, sends: Vec::new(), receives: HashMap::new() };
        Ok(Self { rank, world_size, session: Arc::new(Mutex::new(Slot(Some(session)))) })
    }

    /// Leaves MPI, finalising it if [`new`](Self::new) initialised it. Waits for all ranks.
    pub fn finalize(self) {
        if let Some(Session { universe, world, sends, receives }) = self.session.lock().0.take() {
            // Whatever is still unsent has no receiver, and what is half received is not wanted.
            mem::forget((sends, receives));
            drop(world);
            drop(universe);
        }
    }

    /// Ends every rank of the job with exit code `code`.
    pub fn abort(&self, code: i32) -> ! {
        // The holder may be stuck in MPI for good. Launchers end a job when a rank fails, too.
        let Some(_serialized) =
            self.session.try_lock_for(Duration::from_millis(500)).filter(|slot| slot.0.is_some())
        else {
            std::process::exit(code)
        };
        SimpleCommunicator::world().abort(code)
    }

    /// MPI's own sum of `terms` over all ranks, to compare with. Outside the compatibility promise.
    #[cfg(feature = "testing")]
    pub fn sum(&self, terms: Vec<f32>, timeout: Duration) -> Result<Vec<f32>> {
        use mpi::{collective::SystemOperation, traits::CommunicatorCollectives};

        let start = crate::process::Moment::now();
        // MPI keeps both if this gives up, so then they must leak.
        let mut buffers = mem::ManuallyDrop::new((vec![0.0; terms.len()], terms));
        // SAFETY: the vectors are freed or moved only after the request has completed.
        let (sums, terms) = unsafe {
            (&mut *std::ptr::from_mut(&mut buffers.0[..]), &*std::ptr::from_ref(&buffers.1[..]))
        };
        let mut request = self.with(|session| {
            session.world.immediate_all_reduce_into(
                StaticScope,
                terms,
                sums,
                SystemOperation::sum(),
            )
        })?;
        // Polled, because a blocking call would keep the simulator's network away from MPI.
        while let Err(pending) = self.with(|_| request.test())? {
            if start.elapsed() > timeout {
                mem::forget(pending);
                return Err(Error::System(format!("MPI's all-reduce took more than {timeout:?}")));
            }
            request = pending;
            std::thread::yield_now();
        }
        Ok(mem::ManuallyDrop::into_inner(buffers).0)
    }

    fn with<T>(&self, action: impl FnOnce(&mut Session) -> T) -> Result<T> {
        let mut slot = self.session.lock();
        slot.0.as_mut().map(action).ok_or_else(|| Error::System("MPI has been finalised".into()))
    }
}

impl Bootstrap for MpiBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn send(&self, to: usize, channel: u16, message: &[u8]) -> Result<()> {
        self.with(|session| {
            let message = message.to_vec();
            // SAFETY: the vector is kept beside the request, and freed only after that has completed.
            let bytes = unsafe { &*std::ptr::from_ref::<[u8]>(&message) };
            let receiver = session.world.process_at_rank(to as i32);
            let request = receiver.immediate_send_with_tag(StaticScope, bytes, channel.into());
            session.sends.push(Transfer { request, message });
        })
    }

    fn try_receive(&self, from: usize, channel: u16) -> Result<Option<Vec<u8>>> {
        self.with(|session| {
            let begin = || {
                let sender = session.world.process_at_rank(from as i32);
                let (matched, status) = sender.immediate_matched_probe_with_tag(channel.into())?;
                let mut message = vec![0; status.count(u8::equivalent_datatype()) as usize];
                // SAFETY: the vector is kept beside the request, and used only after that has completed.
                let bytes = unsafe { &mut *std::ptr::from_mut::<[u8]>(&mut message) };
                let request = matched.immediate_matched_receive_into(StaticScope, bytes);
                Some(Transfer { request, message })
            };
            let receive = session.receives.remove(&(from, channel)).or_else(begin)?;
            receive.test().map_err(|open| session.receives.insert((from, channel), open)).ok()
        })
    }

    fn try_flush(&self) -> Result<bool> {
        self.with(|session| {
            session.sends = session.sends.drain(..).filter_map(|send| send.test().err()).collect();
            session.sends.is_empty()
        })
    }
}
