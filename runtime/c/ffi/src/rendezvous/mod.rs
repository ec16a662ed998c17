//! How ranks meet that share nothing but a unique id.
//!
//! The id names a socket, behind which a thread of the process that made it relays all-gathers.
//! That process need not be a rank. The thread ends with the meeting, so an id serves once.

mod relay;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    ffi::c_int,
    io,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use symheap::{Error, Result, SocketBootstrap};
use wire::{Answer, Hello, Token};

use crate::{index, invalid};

/// What ids of this version of the protocol begin with.
const MAGIC: &[u8] = b"symheap1";
const MAX_RANKS: usize = 1 << 16;
/// The relay's deadline must pass before a rank's own, since only the relay knows who is missing.
const ANSWER_MARGIN: Duration = Duration::from_secs(20);

/// A number that no other process will draw.
pub fn random_token() -> Result<Token> {
    let mut bytes = [0; size_of::<Token>()];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::System(format!("cannot draw a token: {cause}")))?;
    Ok(Token::from_ne_bytes(bytes))
}

/// Where a meeting is, and the secret that admits a rank to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    address: SocketAddr,
    token: Token,
}

impl UniqueId {
    /// Its size in C, which is also that of NCCL's.
    pub const BYTES: usize = 128;

    /// Opens a meeting.
    pub fn new() -> Result<Self> {
        Self::listening_on(SocketBootstrap::own_address()?)
    }

    fn listening_on(host: IpAddr) -> Result<Self> {
        let token = random_token()?;
        let open = || -> io::Result<Self> {
            let listener = TcpListener::bind((host, 0))?;
            let address = listener.local_addr()?;
            let relay = move || relay::run(listener, token);
            thread::Builder::new().name("symheap-relay".into()).spawn(relay)?;
            Ok(Self { address, token })
        };
        open().map_err(|cause| Error::System(format!("cannot listen on {host}: {cause}")))
    }

    /// What the program passes around.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let (magic, rest) = bytes.split_at_mut(MAGIC.len());
        magic.copy_from_slice(MAGIC);
        postcard::to_slice(&(self.address, self.token), rest).expect("they take under 64 bytes");
        bytes
    }

    /// None if the bytes are something else.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let (address, token) = postcard::from_bytes(bytes.strip_prefix(MAGIC)?).ok()?;
        Some(Self { address, token })
    }

    /// The same on all ranks of the meeting, and on no others.
    pub fn token(self) -> Token {
        self.token
    }
}

/// One rank's connection to the relay.
pub struct Meeting {
    relay: TcpStream,
    address: SocketAddr,
    rank: usize,
}

impl Meeting {
    /// Checks a rank's number and the number of ranks, as C passes them.
    pub fn check_place(rank: c_int, ranks: c_int) -> Result<(usize, usize)> {
        let size = usize::try_from(ranks).ok().filter(|size| (1..=MAX_RANKS).contains(size));
        let reason = || format!("{ranks} is not from 1 to {MAX_RANKS}");
        let size = size.ok_or_else(|| invalid("number of ranks", reason()))?;
        Ok((index(rank, size, "rank")?, size))
    }

    /// Waits for all the `ranks`. This step and each later one names those that `patience` does
    /// not bring.
    pub fn join(id: UniqueId, rank: usize, ranks: usize, patience: Duration) -> Result<Self> {
        let UniqueId { address, token } = id;
        let connect = || -> io::Result<TcpStream> {
            let relay = TcpStream::connect_timeout(&address, patience)?;
            wire::configure(&relay, patience + ANSWER_MARGIN)?;
            Ok(relay)
        };
        let relay = connect().map_err(|cause| lost(address, cause))?;
        let mut meeting = Self { relay, address, rank };
        meeting.ask(&Hello { token, rank, ranks, patience, process: wire::this_process() })?;
        Ok(meeting)
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Every rank's value, in rank order. Collective.
    pub fn all_gather<T: DeserializeOwned>(&mut self, own: &impl Serialize) -> Result<Vec<T>> {
        let garbled = |cause| Error::System(format!("a rank's message is garbled: {cause}"));
        let all = self.ask(&postcard::to_stdvec(own).map_err(garbled)?)?;
        all.iter().map(|bytes| postcard::from_bytes(bytes).map_err(garbled)).collect()
    }

    fn ask(&mut self, message: &impl Serialize) -> Answer {
        // A relay that has hung up may have said why first.
        let sent = wire::frame(message).and_then(|frame| wire::send(&self.relay, &frame));
        let answer = wire::receive(&self.relay, wire::MAX_ANSWER_BYTES);
        answer.map_err(|cause| lost(self.address, sent.err().unwrap_or(cause)))?
    }
}

fn lost(address: SocketAddr, cause: io::Error) -> Error {
    Error::System(format!(
        "cannot reach {address}, where the unique id was made: {cause}. An id serves once, and its \
         process must live until all ranks have joined. SYMHEAP_SOCKET_IFNAME chooses the interface"
    ))
}
