//! One direction between two of NCCL's ranks. As on InfiniBand, the receiver says where each message
//! goes, and the sender then writes it there.

use std::{
    fs::File,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use anyhow::{Result, ensure};
use memmap2::MmapMut;
use parking_lot::Mutex;

use crate::{
    Rings,
    ring::{BOUNCE_SLOTS, Work},
};

/// Twice the requests that NCCL may have open on a connection.
const PLACES: usize = 64;
/// The ticket of a message that has not been sent.
const UNSENT: u64 = u64::MAX;

#[repr(C)]
struct Place {
    /// The receiver's: the card's address of a buffer, and its size.
    to: AtomicU64,
    room: AtomicU64,
    /// The sender's: what it wrote, on which ring, and when that is done.
    bytes: AtomicU64,
    ring: AtomicU64,
    ticket: AtomicU64,
}

#[repr(C)]
struct Mailbox {
    offered: AtomicU64,
    sent: AtomicU64,
    places: [Place; PLACES],
}

/// Either end. Each is used by one thread at a time.
pub(super) struct Link(MmapMut);

/// A message that is awaited, by its sender or its receiver.
pub(super) struct Request {
    link: Arc<Link>,
    number: u64,
    /// A sender's own copy, since the receiver may use the place again first.
    sent: Option<[u64; 3]>,
}

pub(super) enum Source<'a> {
    /// By the card's address.
    Device {
        from: u64,
        bytes: u64,
    },
    Host(&'a [u8]),
}

/// What all of a rank's links share.
pub(super) struct Sender {
    pub rings: Rings,
    pub pe: usize,
    /// The ring and ticket of the latest message in each bounce buffer.
    bounced: Mutex<[(usize, u64); BOUNCE_SLOTS]>,
}

impl Sender {
    pub fn new(rings: Rings, pe: usize) -> Self {
        Self { rings, pe, bounced: Mutex::default() }
    }

    /// Gives the ticket; none while all bounce buffers are in flight.
    fn post(&self, ring: usize, to: u64, source: Source) -> Result<Option<u64>> {
        let data = match source {
            Source::Device { from, bytes } => {
                return self.rings[ring].post(Work::Send { to, from, bytes }).map(Some);
            }
            Source::Host(data) => data,
        };
        let mut bounced = self.bounced.lock();
        let is_free = |&(ring, ticket): &(usize, u64)| self.rings[ring].has_done(ticket);
        let Some(slot) = bounced.iter().position(is_free) else { return Ok(None) };
        // SAFETY: the buffer is this rank's, the lock is held, and the card is done with it.
        let from = unsafe { self.rings.bounce(self.pe, slot, data) }?;
        let work = Work::SendFromHost { to, from, bytes: data.len() as u64 };
        bounced[slot] = (ring, self.rings[ring].post(work)?);
        Ok(Some(bounced[slot].1))
    }
}

impl Link {
    /// Both ends map one `file`, which starts empty.
    pub fn over(file: &File) -> Result<Arc<Self>> {
        file.set_len(size_of::<Mailbox>() as u64)?;
        // SAFETY: the file lies in the rig's private folder, and is used only through atomics.
        Ok(Arc::new(Self(unsafe { MmapMut::map_mut(file) }?)))
    }

    /// Lets the next message be written to `room` bytes at the card's address `to`.
    pub fn receive(self: &Arc<Self>, to: u64, room: u64) -> Request {
        let number = self.mailbox().offered.load(Relaxed);
        let place = self.place(number);
        for (field, value) in [(&place.to, to), (&place.room, room), (&place.ticket, UNSENT)] {
            field.store(value, Relaxed);
        }
        self.mailbox().offered.store(number + 1, Release);
        Request { link: self.clone(), number, sent: None }
    }

    /// Through the NIC that `ring` stands for. None if the message must be tried again.
    pub fn send(
        self: &Arc<Self>,
        sender: &Sender,
        ring: usize,
        source: Source,
    ) -> Result<Option<Request>> {
        let number = self.mailbox().sent.load(Relaxed);
        if number == self.mailbox().offered.load(Acquire) {
            return Ok(None);
        }
        let (place, bytes) = match source {
            Source::Device { bytes, .. } => (self.place(number), bytes),
            Source::Host(data) => (self.place(number), data.len() as u64),
        };
        ensure!(
            bytes <= place.room.load(Relaxed),
            "a message is larger than its receiver's buffer"
        );
        let Some(ticket) = sender.post(ring, place.to.load(Relaxed), source)? else {
            return Ok(None);
        };
        place.bytes.store(bytes, Relaxed);
        place.ring.store(ring as u64, Relaxed);
        place.ticket.store(ticket, Release);
        self.mailbox().sent.store(number + 1, Relaxed);
        Ok(Some(Request { link: self.clone(), number, sent: Some([ticket, ring as u64, bytes]) }))
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: a mapping starts on a page, and any bytes are a valid `Mailbox`.
        unsafe { &*self.0.as_ptr().cast() }
    }

    fn place(&self, number: u64) -> &Place {
        &self.mailbox().places[number as usize % PLACES]
    }
}

impl Request {
    /// The size of the message, once it has landed.
    pub fn landed(&self, rings: &Rings) -> Option<u64> {
        let Place { ticket, ring, bytes, .. } = self.link.place(self.number);
        let seen = || [ticket, ring, bytes].map(|field| field.load(Acquire));
        let [ticket, ring, bytes] = self.sent.unwrap_or_else(seen);
        rings[ring as usize].has_done(ticket).then_some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ring::BOUNCE_BYTES;

    /// PE 1 of two, and both ends of a link.
    fn rig() -> (Sender, [Arc<Link>; 2]) {
        let [rings, mailbox] = [0, 1].map(|_| tempfile::tempfile().unwrap());
        let ends = [0, 1].map(|_| Link::over(&mailbox).unwrap());
        (Sender::new(Rings::map(&rings, 2).unwrap(), 1), ends)
    }

    #[test]
    fn a_message_waits_for_its_place_and_ends_when_the_card_has_copied_it() {
        let (sender, [near, far]) = rig();
        let send = |bytes| near.send(&sender, 0, Source::Device { from: 7, bytes });
        for to in 0..3 * PLACES as u64 {
            assert!(send(5).unwrap().is_none());
            let received = far.receive(to, 8);
            assert_eq!(received.landed(&sender.rings), None);
            assert!(send(9).is_err());
            let both = [send(5).unwrap().unwrap(), received];
            assert!(both.iter().all(|own| own.landed(&sender.rings).is_none()));
            assert_eq!(sender.rings[0].serve(), [Work::Send { to, from: 7, bytes: 5 }.encode()]);
            assert!(both.iter().all(|own| own.landed(&sender.rings) == Some(5)));
        }
    }

    #[test]
    fn the_hosts_data_keeps_its_bounce_buffer_until_the_card_has_copied_it() {
        let (sender, [near, far]) = rig();
        let send = |data: &[u8]| {
            far.receive(0, u64::MAX);
            near.send(&sender, 0, Source::Host(data)).map(|request| request.is_some())
        };
        let sent = Vec::from_iter((0..=BOUNCE_SLOTS as u8).map(|n| send(&[n; 3]).unwrap()));
        assert_eq!(sent, [vec![true; BOUNCE_SLOTS], vec![false]].concat());
        for (n, [_, _, from, bytes]) in (0..).zip(sender.rings[0].serve()) {
            // SAFETY: the card would read the same bytes, and nothing writes them meanwhile.
            let data =
                unsafe { sender.rings.as_ptr().cast::<[u8; 3]>().byte_add(from as _).read() };
            assert_eq!((data, bytes), ([n; 3], 3));
        }
        assert!(send(&[0; BOUNCE_BYTES]).unwrap());
        assert!(send(&[0; BOUNCE_BYTES + 1]).is_err());
    }
}
