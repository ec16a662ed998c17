//! Messages between ranks over TCP. Nothing here blocks, so a stopped rank holds up no other.
//!
//! A connection is made when first needed, and must open with the job's token.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use mio::{
    Events, Interest, Poll, Token, Waker,
    net::{TcpListener, TcpStream},
};

pub(crate) type JobToken = [u8; 16];

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);
const LENGTH_BYTES: usize = size_of::<u32>();
/// The token, then the caller's rank.
const GREETING_BYTES: usize = size_of::<JobToken>() + size_of::<u32>();
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const GREETING_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Message(usize, Vec<u8>),
    /// The other side closed the connection, or its host refused one.
    Closed(usize),
}

struct Connection {
    stream: TcpStream,
    /// None until an incoming connection has shown the token.
    rank: Option<usize>,
    opened: Instant,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

pub(crate) struct Channel {
    poll: Poll,
    events: Events,
    listener: TcpListener,
    rank: usize,
    token: JobToken,
    addresses: Vec<SocketAddr>,
    connections: HashMap<Token, Connection>,
    by_rank: HashMap<usize, Token>,
    next_token: usize,
    pending: Vec<Event>,
}

pub(crate) fn random_token() -> io::Result<JobToken> {
    let mut token = JobToken::default();
    getrandom::fill(&mut token).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(token)
}

/// The address at which other hosts can reach this one.
fn outward_address() -> io::Result<IpAddr> {
    let wanted = std::env::var("SYMHEAP_SOCKET_IFNAME").ok().filter(|name| !name.is_empty());
    let suits = |interface: &if_addrs::Interface| match &wanted {
        Some(name) => interface.name.starts_with(name),
        None => {
            !interface.is_loopback()
                && !["docker", "virbr", "br-"].iter().any(|p| interface.name.starts_with(p))
        }
    };
    let usable = if_addrs::get_if_addrs()?.into_iter().filter(|i| suits(i) && !i.is_link_local());
    let best = usable
        .min_by_key(|interface| (interface.ip().is_ipv6(), !interface.name.starts_with("ib")));
    best.map(|interface| interface.ip()).ok_or_else(|| {
        io::Error::other("no network interface suits; SYMHEAP_SOCKET_IFNAME names one")
    })
}

impl Channel {
    /// Listens only on loopback, unless the job spans hosts.
    pub fn bind(rank: usize, spans_hosts: bool) -> io::Result<(Self, Waker)> {
        let address = if spans_hosts { outward_address()? } else { Ipv4Addr::LOCALHOST.into() };
        let poll = Poll::new()?;
        let mut listener = TcpListener::bind((address, 0).into())?;
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let channel = Self {
            poll,
            events: Events::with_capacity(256),
            listener,
            rank,
            token: JobToken::default(),
            addresses: Vec::new(),
            connections: HashMap::new(),
            by_rank: HashMap::new(),
            next_token: 2,
            pending: Vec::new(),
        };
        Ok((channel, waker))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub fn join(&mut self, token: JobToken, addresses: Vec<SocketAddr>) {
        (self.token, self.addresses) = (token, addresses);
    }

    /// The ranks with which a connection is open.
    pub fn neighbours(&self) -> Vec<usize> {
        self.by_rank.keys().copied().collect()
    }

    /// Whether all that was sent to `rank` has left this process, or never will.
    pub fn is_flushed(&self, rank: usize) -> bool {
        let connection = self.by_rank.get(&rank).and_then(|token| self.connections.get(token));
        connection.is_none_or(|connection| connection.unsent.is_empty())
    }

    /// A message to this rank itself comes back from the next [`poll`](Self::poll).
    pub fn send(&mut self, to: usize, message: &[u8]) {
        if to == self.rank {
            return self.pending.push(Event::Message(to, message.into()));
        }
        let Some(token) = self.by_rank.get(&to).copied().or_else(|| self.connect(to)) else {
            return;
        };
        let Some(connection) = self.connections.get_mut(&token) else { return };
        // A rank that has stopped reading must not make us grow for ever.
        if connection.unsent.len() < MAX_MESSAGE_BYTES {
            frame(&mut connection.unsent, message);
        }
        self.serve(token);
    }

    /// Waits up to `timeout` for something to happen.
    pub fn poll(&mut self, timeout: Duration) -> Vec<Event> {
        let timeout = if self.pending.is_empty() { timeout } else { Duration::ZERO };
        // An interrupted wait only makes this tick shorter.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        let mut ready: Vec<Token> = self.events.iter().map(mio::event::Event::token).collect();
        while let Ok((stream, _)) = self.listener.accept() {
            ready.extend(self.adopt(stream, None));
        }
        ready.into_iter().for_each(|token| self.serve(token));
        self.connections
            .retain(|_, own| own.rank.is_some() || own.opened.elapsed() < GREETING_TIME);
        std::mem::take(&mut self.pending)
    }

    fn connect(&mut self, to: usize) -> Option<Token> {
        let stream = TcpStream::connect(self.addresses[to])
            .inspect_err(|error| self.failed(to, error))
            .ok()?;
        let token = self.adopt(stream, Some(to))?;
        let greeting = [&self.token[..], &(self.rank as u32).to_le_bytes()].concat();
        frame(&mut self.connections.get_mut(&token)?.unsent, &greeting);
        self.by_rank.insert(to, token);
        Some(token)
    }

    fn adopt(&mut self, mut stream: TcpStream, rank: Option<usize>) -> Option<Token> {
        let token = Token(self.next_token);
        self.next_token += 1;
        let _ = stream.set_nodelay(true);
        self.poll
            .registry()
            .register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)
            .ok()?;
        let connection =
            Connection { stream, rank, opened: Instant::now(), received: vec![], unsent: vec![] };
        self.connections.insert(token, connection);
        Some(token)
    }

    fn serve(&mut self, token: Token) {
        let Some(mut connection) = self.connections.remove(&token) else { return };
        let outcome = self.read(&mut connection).and_then(|()| connection.flush());
        match (outcome, connection.rank) {
            (Ok(()), rank) => {
                rank.map(|rank| self.by_rank.entry(rank).or_insert(token));
                self.connections.insert(token, connection);
            }
            (Err(error), Some(rank)) => {
                self.by_rank.retain(|_, own| *own != token);
                self.failed(rank, &error);
            }
            (Err(_), None) => {}
        }
    }

    /// Only the other host's own word counts as a closing. Any other failure looks like silence.
    fn failed(&mut self, rank: usize, error: &io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        if matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof)
        {
            self.pending.push(Event::Closed(rank));
        }
    }

    fn read(&mut self, connection: &mut Connection) -> io::Result<()> {
        let mut chunk = [0; 16 << 10];
        loop {
            match connection.stream.read(&mut chunk) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(bytes) => connection.received.extend(&chunk[..bytes]),
                Err(error) => return unless_pending(error),
            }
            while let Some(message) = connection.next_message()? {
                match connection.rank {
                    Some(rank) => self.pending.push(Event::Message(rank, message)),
                    None => {
                        connection.rank =
                            Some(self.greeter(&message).ok_or(io::ErrorKind::InvalidData)?)
                    }
                }
            }
        }
    }

    fn greeter(&self, greeting: &[u8]) -> Option<usize> {
        let rank = greeting.strip_prefix(&self.token)?.try_into().ok()?;
        Some(u32::from_le_bytes(rank) as usize).filter(|&rank| rank < self.addresses.len())
    }
}

impl Connection {
    fn next_message(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(length) = self.received.first_chunk::<LENGTH_BYTES>() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > if self.rank.is_some() { MAX_MESSAGE_BYTES } else { GREETING_BYTES } {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let is_whole = self.received.len() >= LENGTH_BYTES + length;
        Ok(is_whole
            .then(|| self.received.drain(..LENGTH_BYTES + length).skip(LENGTH_BYTES).collect()))
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Ok(bytes) => drop(self.unsent.drain(..bytes)),
                Err(error) => return unless_pending(error),
            }
        }
        Ok(())
    }
}

fn unless_pending(error: io::Error) -> io::Result<()> {
    let is_pending =
        matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::NotConnected);
    if is_pending { Ok(()) } else { Err(error) }
}

fn frame(buffer: &mut Vec<u8>, message: &[u8]) {
    buffer.extend((message.len() as u32).to_le_bytes());
    buffer.extend(message);
}

#[cfg(test)]
mod tests;
