//! `ncclGroupStart` and `ncclGroupEnd`: between them a thread's calls are only collected.

use std::{cell::RefCell, mem::ManuallyDrop};

use symheap::{Error, Result};
use symheap_ffi::Endpoint;

use crate::{
    abi::{Comm, RawStream, SUCCESS, Status},
    call::Call,
    communicator::{COMMUNICATORS, Communicator},
    init::Init,
};

thread_local! {
    /// It has no destructor, so that it still works in those of a program's static objects.
    static OPEN: ManuallyDrop<RefCell<Option<Group>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

#[derive(Default)]
pub struct Group {
    /// The groups that are open inside it.
    nested: usize,
    inits: Vec<Init>,
    collectives: Vec<Queued>,
    /// At most one for each communicator.
    point_to_point: Vec<Queued>,
    /// As in NCCL, one call that is refused cancels the group.
    failure: Option<Error>,
}

struct Queued {
    /// Looked up again at the end, so that the program cannot wait for itself by destroying it.
    comm: Comm,
    call: Call,
    stream: RawStream,
    /// The streams of other calls that were merged into it.
    joined: Vec<RawStream>,
}

fn with_open<T>(work: impl FnOnce(&mut Option<Group>) -> T) -> T {
    OPEN.with(|open| work(&mut open.borrow_mut()))
}

/// True if this opens the outermost group.
pub fn start() -> bool {
    with_open(|open| {
        let is_outermost = open.is_none();
        open.get_or_insert_default().nested += usize::from(!is_outermost);
        is_outermost
    })
}

/// Gives the group if this ends the outermost one.
pub fn end() -> Result<Option<Group>> {
    with_open(|open| match open {
        None => Err(Error::Unsupported("no group has been started on this thread".into())),
        Some(Group { nested: 0, .. }) => Ok(open.take()),
        Some(group) => {
            group.nested -= 1;
            Ok(None)
        }
    })
}

/// Gives `item` back unless a group is open, in which case `add` takes it.
fn defer<T>(item: Result<T>, add: impl FnOnce(&mut Group, T)) -> Result<Option<T>> {
    with_open(|open| {
        let Some(group) = open else { return item.map(Some) };
        let item =
            item.inspect_err(|error| _ = group.failure.get_or_insert_with(|| error.clone()))?;
        add(group, item);
        Ok(None)
    })
}

/// Runs `init` now, or at the end of the group.
pub fn submit_init(init: Result<Init>) -> Result<Status> {
    let now = defer(init, |group, init| group.inits.push(init))?;
    now.map_or(Ok(SUCCESS), |init| Init::run_all(vec![init]))
}

/// Queues the call that `describe` gives now, or at the end of the group.
///
/// # Safety
/// As for [`Endpoint::stream`].
pub unsafe fn submit(
    comm: Comm,
    stream: RawStream,
    describe: impl FnOnce(&Communicator) -> Result<Call>,
) -> Result<()> {
    let call = COMMUNICATORS.get(comm).and_then(|communicator| describe(&communicator));
    let queued = call.map(|call| Queued { comm, call, stream, joined: Vec::new() });
    defer(queued, Group::add)?.map_or(Ok(()), |queued| run_calls(&[queued]))
}

impl Group {
    fn add(&mut self, new: Queued) {
        let Call::PointToPoint(added) = &new.call else { return self.collectives.push(new) };
        match self.point_to_point.iter_mut().find(|own| own.comm == new.comm) {
            Some(Queued { call: Call::PointToPoint(messages), stream, joined, .. }) => {
                messages.extend(added);
                if new.stream != *stream && !joined.contains(&new.stream) {
                    joined.push(new.stream);
                }
            }
            _ => self.point_to_point.push(new),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.inits.is_empty() && self.collectives.is_empty() && self.point_to_point.is_empty()
    }

    /// Collectives go in the order of their calls, and then each communicator's sends and receives.
    pub fn run(mut self) -> Result<Status> {
        self.failure.map_or(Ok(()), Err)?;
        let status = Init::run_all(self.inits)?;
        self.collectives.append(&mut self.point_to_point);
        run_calls(&self.collectives).map(|()| status)
    }
}

/// All are queued before the simulator waits for any, so that communicators progress together.
fn run_calls(calls: &[Queued]) -> Result<()> {
    let queued = calls.iter().try_for_each(Queued::run);
    let finish = |own: &Queued| COMMUNICATORS.get(own.comm)?.live()?.endpoint.finish_if_simulated();
    calls.iter().map(finish).fold(queued, Result::and)
}

impl Queued {
    fn run(&self) -> Result<()> {
        let communicator = COMMUNICATORS.get(self.comm)?;
        let live = communicator.live()?;
        let endpoint = &live.endpoint;
        self.joined.iter().try_for_each(|&other| follow(endpoint, self.stream, other))?;
        // SAFETY: promised to `submit`.
        self.call.run(&communicator, &live, &unsafe { endpoint.stream(self.stream) }?)?;
        self.joined.iter().try_for_each(|&other| follow(endpoint, other, self.stream))
    }
}

/// Makes further work on the stream `later` wait for what is now on `earlier`.
fn follow(endpoint: &Endpoint, later: RawStream, earlier: RawStream) -> Result<()> {
    // SAFETY: promised to `submit`.
    let (later, earlier) = unsafe { (endpoint.stream(later)?, endpoint.stream(earlier)?) };
    let event = endpoint.job.with_runtime(|runtime| runtime.event())?;
    earlier.record(&event)?;
    later.wait(&event)
}
