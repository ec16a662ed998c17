//! Messages between ranks over TCP. Nothing here blocks, so a stopped rank holds up no other.
//!
//! A connection is made when first needed, and must open with the job's token.

mod dial;
mod interfaces;
mod ring;

use std::{
    collections::{HashMap, HashSet},
    io::{self, Read, Write},
    iter,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use dial::Dial;
pub(crate) use dial::{Contact, Refusal, Unreachable};
use interfaces::Filter;
use mio::{
    Events, Interest, Poll, Token, Waker,
    net::{TcpListener, TcpStream},
};

use crate::process::{Moment, Uninherited};

pub(crate) type JobToken = [u8; 16];
type Socket = Uninherited<TcpStream>;
type Listener = Uninherited<TcpListener>;

/// Where to listen for ranks whose hosts are not known yet.
pub(crate) fn first_address() -> io::Result<IpAddr> {
    let filter = Filter::from_environment();
    match interfaces::outward_addresses(filter.as_ref()) {
        Err(_) if filter.is_none() => Ok(Ipv4Addr::LOCALHOST.into()),
        found => found.map(|addresses| addresses[0]),
    }
}

const LISTENERS: Token = Token(0);
const WAKER: Token = Token(1);
const DIALS: Token = Token(2);
const LENGTH_BYTES: usize = size_of::<u32>();
/// The token, then the caller's rank, then the rank that it wants.
const GREETING_BYTES: usize = size_of::<JobToken>() + 2 * size_of::<u32>();
const MAX_MESSAGE_BYTES: usize = 4 << 20;
const GREETING_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Message(usize, Vec<u8>),
    /// The other side closed the connection.
    Closed(usize),
    /// Every address of a rank has failed, and what was sent to it is lost.
    Unreachable(Unreachable),
}

struct Connection {
    stream: Socket,
    /// None until an incoming connection has shown the token.
    rank: Option<usize>,
    opened: Moment,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

pub(crate) struct Channel {
    poll: Poll,
    events: Events,
    listeners: Vec<Listener>,
    rank: usize,
    token: JobToken,
    contacts: Vec<Contact>,
    /// The addresses at which a host has taken a connection from here.
    reached: HashSet<IpAddr>,
    dials: HashMap<usize, Dial>,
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

/// Passes over addresses that cannot be bound, such as tentative ones, unless none can.
fn listen(addresses: Vec<IpAddr>) -> io::Result<Vec<Listener>> {
    let bind = |ip| Uninherited::open(|| TcpListener::bind((ip, 0).into()));
    let (bound, failed): (Vec<_>, Vec<_>) =
        addresses.into_iter().map(bind).partition(Result::is_ok);
    if bound.is_empty() { failed } else { bound }.into_iter().collect()
}

impl Channel {
    /// Listens only on loopback, unless the job spans hosts.
    pub fn bind(rank: usize, spans_hosts: bool) -> io::Result<(Self, Contact, Waker)> {
        let filter = Filter::from_environment().filter(|_| spans_hosts);
        let mut listeners = listen(match spans_hosts {
            true => interfaces::outward_addresses(filter.as_ref())?,
            false => vec![Ipv4Addr::LOCALHOST.into()],
        })?;
        let contact = Contact {
            addresses: listeners.iter().map(|own| own.local_addr()).collect::<Result<_, _>>()?,
            chosen_by: filter.map(|filter| filter.setting),
        };
        let poll = Poll::new()?;
        for listener in &mut listeners {
            poll.registry().register(&mut **listener, LISTENERS, Interest::READABLE)?;
        }
        let waker = Waker::new(poll.registry(), WAKER)?;
        let channel = Self {
            poll,
            events: Events::with_capacity(256),
            listeners,
            rank,
            token: JobToken::default(),
            contacts: Vec::new(),
            reached: HashSet::new(),
            dials: HashMap::new(),
            connections: HashMap::new(),
            by_rank: HashMap::new(),
            next_token: DIALS.0 + 1,
            pending: Vec::new(),
        };
        Ok((channel, contact, waker))
    }

    pub fn join(&mut self, token: JobToken, contacts: Vec<Contact>) {
        (self.token, self.contacts) = (token, contacts);
    }

    /// The ranks with which a connection is open.
    pub fn neighbours(&self) -> Vec<usize> {
        self.by_rank.keys().copied().collect()
    }

    /// Whether all that was sent to `rank` has left this process, or never will.
    pub fn is_flushed(&self, rank: usize) -> bool {
        let connection = self.by_rank.get(&rank).and_then(|token| self.connections.get(token));
        !self.dials.contains_key(&rank) && connection.is_none_or(|own| own.unsent.is_empty())
    }

    /// How the connection to `rank` stands, if it is still being made.
    pub fn unreached(&self, rank: usize) -> Option<Unreachable> {
        let is_known = |ip| self.reached.contains(&ip) || self.contacts[self.rank].includes(ip);
        Some(self.dials.get(&rank)?.outcome(rank, &self.contacts[rank], is_known))
    }

    /// A message to this rank itself comes back from the next [`poll`](Self::poll).
    pub fn send(&mut self, to: usize, message: &[u8]) {
        if to == self.rank {
            return self.pending.push(Event::Message(to, message.into()));
        }
        if let Some(&token) = self.by_rank.get(&to) {
            let Some(connection) = self.connections.get_mut(&token) else { return };
            queue(&mut connection.unsent, message);
            self.serve(token);
        } else {
            let dial = || Dial::new(&self.contacts[self.rank], &self.contacts[to]);
            queue(&mut self.dials.entry(to).or_insert_with(dial).unsent, message);
            self.advance_dial(to);
        }
    }

    /// Waits up to `timeout` for something to happen.
    pub fn poll(&mut self, timeout: Duration) -> Vec<Event> {
        let timeout = if self.pending.is_empty() { timeout } else { Duration::ZERO };
        // An interrupted wait only makes this tick shorter.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        let mut ready: Vec<Token> = self.events.iter().map(mio::event::Event::token).collect();
        let accept = |own: &Listener| Uninherited::open(|| Ok(own.accept()?.0)).ok();
        let callers = self.listeners.iter().flat_map(|own| iter::from_fn(|| accept(own)));
        for stream in callers.collect::<Vec<_>>() {
            ready.extend(self.adopt(stream, None, Vec::new()));
        }
        ready.into_iter().for_each(|token| self.serve(token));
        for rank in self.dials.keys().copied().collect::<Vec<_>>() {
            self.advance_dial(rank);
        }
        self.connections
            .retain(|_, own| own.rank.is_some() || own.opened.elapsed() < GREETING_TIME);
        std::mem::take(&mut self.pending)
    }

    fn advance_dial(&mut self, to: usize) {
        let Some(dial) = self.dials.get_mut(&to) else { return };
        if let Some((address, stream)) = dial.advance(self.poll.registry()) {
            let mut unsent = Vec::new();
            frame(&mut unsent, &greeting(self.token, self.rank, to));
            unsent.append(&mut dial.unsent);
            self.dials.remove(&to);
            self.reached.insert(address.ip());
            if let Some(token) = self.adopt(stream, Some(to), unsent) {
                self.serve(token);
            }
        } else if dial.has_failed() {
            self.pending.extend(self.unreached(to).map(Event::Unreachable));
            self.dials.remove(&to);
        }
    }

    fn adopt(&mut self, mut stream: Socket, rank: Option<usize>, unsent: Vec<u8>) -> Option<Token> {
        let token = Token(self.next_token);
        self.next_token += 1;
        let _ = stream.set_nodelay(true);
        self.poll
            .registry()
            .register(&mut *stream, token, Interest::READABLE | Interest::WRITABLE)
            .ok()?;
        let connection =
            Connection { stream, rank, opened: Moment::now(), received: vec![], unsent };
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
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) {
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
                        let rank = self.greeter(&message).ok_or(io::ErrorKind::InvalidData)?;
                        connection.rank = Some(rank);
                        // Its call has come through before ours, which may never.
                        connection.unsent.extend(
                            self.dials.remove(&rank).into_iter().flat_map(|dial| dial.unsent),
                        );
                    }
                }
            }
        }
    }

    fn greeter(&self, message: &[u8]) -> Option<usize> {
        let rank = u32::from_le_bytes(*message.strip_prefix(&self.token)?.first_chunk()?) as usize;
        (rank < self.contacts.len() && message == greeting(self.token, rank, self.rank))
            .then_some(rank)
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
    if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) }
}

fn greeting(token: JobToken, from: usize, to: usize) -> Vec<u8> {
    [&token[..], &(from as u32).to_le_bytes(), &(to as u32).to_le_bytes()].concat()
}

/// A rank that has stopped reading must not make us grow for ever.
fn queue(unsent: &mut Vec<u8>, message: &[u8]) {
    if unsent.len() < MAX_MESSAGE_BYTES {
        frame(unsent, message);
    }
}

fn frame(buffer: &mut Vec<u8>, message: &[u8]) {
    buffer.extend((message.len() as u32).to_le_bytes());
    buffer.extend(message);
}

#[cfg(test)]
mod tests;
