//! A job whose ranks meet through any all-gather, and then talk over sockets of their own.

use std::{
    collections::{HashMap, VecDeque},
    io,
    net::IpAddr,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    bootstrap::{
        Bootstrap,
        hosts::Host,
        tcp::{Channel, Event, Unreachable, first_address, random_token},
    },
    types::{Error, Result},
};

/// Messages travel in parts of this size, each followed by its channel and whether it is the last.
const PART_BYTES: usize = 256 << 10;

/// A bootstrap for programs that have no MPI, but some way to all-gather a few bytes.
///
/// ```
/// use symheap::{Backend, Runtime, SocketBootstrap};
///
/// // A job of one. A real one would use its framework's group or store here.
/// let bootstrap = SocketBootstrap::connect(0, |own| Ok(vec![own.to_vec()]))?;
/// let runtime = Runtime::builder().backend(Backend::Sim).init(bootstrap)?;
/// assert_eq!(runtime.world().size(), 1);
/// runtime.destroy()?;
/// # Ok::<(), symheap::Error>(())
/// ```
pub struct SocketBootstrap {
    rank: usize,
    world_size: usize,
    state: Mutex<State>,
}

// Only the `io::Error`s of failed connections keep it from being so by itself.
impl std::panic::UnwindSafe for SocketBootstrap {}

struct State {
    sockets: Channel,
    /// Parts, by their receiver. The sockets would drop what piles up.
    unsent: HashMap<usize, VecDeque<Vec<u8>>>,
    /// By their sender.
    unfinished: HashMap<usize, Vec<u8>>,
    received: HashMap<(usize, u16), VecDeque<Vec<u8>>>,
    unreachable: HashMap<usize, Unreachable>,
}

impl SocketBootstrap {
    /// Collective. `all_gather` is called twice, and gives every rank's bytes in rank order; its
    /// waits are the caller's to bound. A rank that cannot be reached fails the first wait for it.
    ///
    /// Across hosts, the first that is set of `SYMHEAP_SOCKET_IFNAME`,
    /// `NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME` and `NCCL_SOCKET_IFNAME` chooses the interfaces, in
    /// NCCL's syntax.
    pub fn connect(
        rank: usize,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        let host = Host::own();
        let hosts = exchange(rank, &mut all_gather, &host)?;

        let bind = || {
            let spans_hosts = hosts.iter().any(|other| *other != host);
            let (sockets, contact, _) = Channel::bind(rank, spans_hosts)?;
            Ok(((contact, random_token()?), sockets))
        };
        let bound = bind().map_err(|cause: io::Error| Error::System(cause.to_string()));
        let own = bound.as_ref().map(|(own, _)| own.clone()).map_err(Error::clone);
        let (contacts, tokens): (Vec<_>, Vec<_>) =
            vote(rank, &mut all_gather, "listen on a socket", own)?.into_iter().unzip();

        let (_, mut sockets) = bound?;
        sockets.join(tokens[0], contacts);
        let (unsent, unfinished, received, unreachable) = Default::default();
        Ok(Self {
            rank,
            world_size: hosts.len(),
            state: State { sockets, unsent, unfinished, received, unreachable }.into(),
        })
    }

    /// The address at which other hosts most likely reach this one, by the variables that
    /// [`connect`](Self::connect) reads. It is loopback on a host that has no other interface.
    pub fn own_address() -> Result<IpAddr> {
        first_address().map_err(Error::system("choose a network interface"))
    }
}

/// Gives every rank all the values, or every rank the first failure.
fn vote<T: Serialize + DeserializeOwned>(
    rank: usize,
    all_gather: &mut impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    step: &str,
    own: Result<T>,
) -> Result<Vec<T>> {
    let all = exchange(rank, all_gather, &own.map_err(|cause| cause.to_string()))?;
    let failed = |rank, cause| Error::Setup { rank, step: step.into(), cause };
    all.into_iter()
        .enumerate()
        .map(|(rank, own)| own.map_err(|cause| failed(rank, cause)))
        .collect()
}

fn exchange<T: Serialize + DeserializeOwned>(
    rank: usize,
    all_gather: &mut impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    own: &T,
) -> Result<Vec<T>> {
    let own = postcard::to_stdvec(own).map_err(Error::system("encode an address"))?;
    let all = all_gather(&own)?;
    if all.get(rank) != Some(&own) {
        return Err(Error::invalid(
            "all_gather",
            format!("its value number {rank} is not this rank's"),
        ));
    }
    all.iter()
        .map(|bytes| postcard::from_bytes(bytes).map_err(Error::system("decode an address")))
        .collect()
}

impl State {
    /// Until a first message has come, no rank can have left, so one that cannot be reached is an
    /// error. After that the watchdog and the runtime's deadlines say who is missing, and why.
    fn pump(&mut self) {
        for event in self.sockets.poll(Duration::ZERO) {
            let (from, part) = match event {
                Event::Message(from, part) => (from, part),
                Event::Unreachable(peer) if self.received.is_empty() => {
                    self.unreachable.insert(peer.rank, peer);
                    continue;
                }
                Event::Unreachable(_) | Event::Closed(_) => continue,
            };
            let Some((bytes, &[low, high, is_last])) = part.split_last_chunk() else { continue };
            let message = self.unfinished.entry(from).or_default();
            message.extend(bytes);
            if is_last != 0 {
                let mailbox = self.received.entry((from, u16::from_le_bytes([low, high])));
                mailbox.or_default().push_back(std::mem::take(message));
            }
        }
        self.unsent.retain(|&to, parts| {
            while self.sockets.is_flushed(to) {
                let Some(part) = parts.pop_front() else { return false };
                self.sockets.send(to, &part);
            }
            true
        });
    }
}

impl Bootstrap for SocketBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn send(&self, to: usize, channel: u16, message: &[u8]) -> Result<()> {
        let (mut state, count) = (self.state.lock(), message.len().div_ceil(PART_BYTES).max(1));
        let part = |number: usize| {
            let bytes = message.chunks(PART_BYTES).nth(number).unwrap_or_default();
            [bytes, &channel.to_le_bytes(), &[u8::from(number + 1 == count)]].concat()
        };
        state.unsent.entry(to).or_default().extend((0..count).map(part));
        state.pump();
        Ok(())
    }

    fn try_receive(&self, from: usize, channel: u16) -> Result<Option<Vec<u8>>> {
        let mut state = self.state.lock();
        state.pump();
        let message = state.received.get_mut(&(from, channel)).and_then(VecDeque::pop_front);
        match (message, state.unreachable.get(&from)) {
            (None, Some(peer)) => Err(Error::System(peer.to_string())),
            (message, _) => Ok(message),
        }
    }

    fn try_flush(&self) -> Result<bool> {
        let mut state = self.state.lock();
        state.pump();
        Ok(state.unsent.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread, time::Instant};

    use super::*;

    #[test]
    fn messages_of_any_size_keep_their_order_on_each_channel() {
        let (values, barrier) = (Mutex::new(vec![Vec::new(); 2]), Barrier::new(2));
        let connect = |rank: usize| {
            let all_gather = |own: &[u8]| {
                barrier.wait();
                values.lock()[rank] = own.into();
                barrier.wait();
                Ok(values.lock().clone())
            };
            SocketBootstrap::connect(rank, all_gather).unwrap()
        };
        let ranks = thread::scope(|scope| {
            [0, 1].map(|rank| scope.spawn(move || connect(rank))).map(|own| own.join().unwrap())
        });

        let sizes = [0, 3, PART_BYTES, 40 * PART_BYTES + 1, 1];
        let message = |at: usize| (0..sizes[at]).map(|n| (n % 251 + at) as u8).collect::<Vec<_>>();
        for (from, at) in [0, 1].into_iter().flat_map(|from| (0..5).map(move |at| (from, at))) {
            ranks[from].send(1 - from, 300 * (at as u16 % 2), &message(at)).unwrap();
        }
        let start = Instant::now();
        for (to, at) in [0, 1].into_iter().flat_map(|to| [1, 3, 0, 2, 4].map(|at| (to, at))) {
            let found = loop {
                assert!(start.elapsed().as_secs() < 60, "message {at} never came");
                ranks[1 - to].try_flush().unwrap();
                if let Some(found) = ranks[to].try_receive(1 - to, 300 * (at as u16 % 2)).unwrap() {
                    break found;
                }
            };
            assert!(found == message(at), "message {at}");
        }
        assert!(ranks.iter().all(|rank| rank.try_flush().unwrap()));
    }

    #[test]
    fn an_all_gather_that_misplaces_this_rank_is_refused() {
        let refused = SocketBootstrap::connect(1, |own| Ok(vec![own.into()])).err();
        assert!(matches!(refused, Some(Error::InvalidArgument { .. })), "{refused:?}");
    }
}
