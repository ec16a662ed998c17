//! Sends and receives, alone or in groups.

use bytemuck::Pod;

use super::Communicator;
use crate::{
    memory::DeviceSlice,
    plan::{Counted, Message, Place},
    stream::Stream,
    types::{Error, Result},
};

/// One send or receive, for [`Communicator::transfer`].
#[derive(Clone, Copy)]
#[must_use]
pub struct Transfer<'a> {
    data: DeviceSlice<'a, u8>,
    peer: usize,
    is_send: bool,
}

impl<'a> Transfer<'a> {
    /// Sends `data` to member `peer`.
    pub fn send<T: Pod>(data: impl Into<DeviceSlice<'a, T>>, peer: usize) -> Self {
        Self { data: data.into().as_bytes(), peer, is_send: true }
    }

    /// Fills `data` from member `peer`.
    pub fn recv<T: Pod>(data: impl Into<DeviceSlice<'a, T>>, peer: usize) -> Self {
        Self { is_send: false, ..Self::send(data, peer) }
    }
}

impl Communicator {
    /// Queues a send of `data` to member `peer`, whose next receive from this rank must have as many
    /// bytes. No other member takes part.
    ///
    /// It ends on the stream only when it has been received. So two ranks that both send first wait
    /// for each other: give such sends and receives to [`transfer`](Self::transfer) together.
    pub fn send<'a, T: Pod>(
        &self,
        data: impl Into<DeviceSlice<'a, T>>,
        peer: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.transfer(&[Transfer::send(data, peer)], stream)
    }

    /// Queues the other side of a [`send`](Self::send). Within a domain, memory in the heap takes
    /// no copy.
    pub fn recv<'a, T: Pod>(
        &self,
        data: impl Into<DeviceSlice<'a, T>>,
        peer: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.transfer(&[Transfer::recv(data, peer)], stream)
    }

    /// Queues sends and receives that progress together, so their order matters only among those
    /// that go the same way between the same two ranks. A rank may send to itself. Of more than 64, only
    /// that many progress at once, so their peers must then group theirs alike.
    ///
    /// ```
    /// # use symheap::*;
    /// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
    /// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
    /// let (rank, ranks) = (communicator.group().rank(), communicator.group().size());
    /// let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    /// let (own, theirs) = (runtime.alloc::<u64>(1)?, runtime.alloc::<u64>(1)?);
    /// stream.upload(&own, &[rank as u64])?;
    /// communicator.transfer(&[Transfer::send(&own, next), Transfer::recv(&theirs, previous)], &stream)?;
    /// assert_eq!(stream.download(&theirs)?, [previous as u64]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn transfer(&self, transfers: &[Transfer<'_>], stream: &Stream) -> Result<()> {
        for Transfer { data, peer, .. } in transfers {
            self.check_member(*peer, "peer")?;
            self.check_message(*data, "data")?;
        }
        check_receives_are_apart(transfers)?;
        let rank = self.group.rank();
        let with_itself = |is_send| {
            let own =
                transfers.iter().filter(move |own| own.peer == rank && own.is_send == is_send);
            own.map(|own| own.data.len())
        };
        if !with_itself(true).eq(with_itself(false)) {
            let reason =
                "a rank's sends to itself need receives of the same sizes, in the same call";
            return Err(Error::invalid("peer", reason));
        }

        let message = |(number, own): (usize, &Transfer<'_>)| Message {
            place: Place::operand(number, 0..own.data.len()),
            member: own.peer,
            is_send: own.is_send,
        };
        let operands: Vec<_> = transfers.iter().map(|own| own.data).collect();
        self.plan_and_submit("transfer", &operands, stream, |planner| {
            let messages = transfers.iter().enumerate().map(message).collect();
            Ok(planner.transfer_steps(messages, Counted::default(), rank))
        })
    }
}

/// Sends may share memory with each other, but nothing may with a receive.
fn check_receives_are_apart(transfers: &[Transfer<'_>]) -> Result<()> {
    let mut by_address: Vec<_> = transfers.iter().filter(|own| !own.data.is_empty()).collect();
    by_address.sort_by_key(|own| own.data.address());
    let (mut end_of_any, mut end_of_receives) = (0, 0);
    for Transfer { data, is_send, .. } in by_address {
        if data.address() < if *is_send { end_of_receives } else { end_of_any } {
            return Err(Error::invalid("data", "a receive overlaps another send or receive"));
        }
        let end = data.address() + data.len() as u64;
        end_of_any = end_of_any.max(end);
        if !is_send {
            end_of_receives = end;
        }
    }
    Ok(())
}
