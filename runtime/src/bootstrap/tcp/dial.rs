//! Connecting to a rank that may have several addresses, of which some lead nowhere.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use mio::{Interest, Registry, net::TcpStream};
use serde::{Deserialize, Serialize};

use super::{DIALS, Socket, interfaces::OWN_VARIABLE};
use crate::process::{Moment, Uninherited};

/// The first address has this long to itself. The rest are then tried together, since a verdict
/// cannot wait for each in turn.
const HEAD_START: Duration = Duration::from_millis(50);

/// Where a rank listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Contact {
    /// The most promising first.
    pub(super) addresses: Vec<SocketAddr>,
    /// The setting that chose them, if one did.
    pub(super) chosen_by: Option<String>,
}

impl Contact {
    pub(super) fn includes(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.ip() == ip)
    }
}

/// A rank to which no connection could be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Unreachable {
    pub rank: usize,
    /// Each address, and what came of it.
    pub(super) attempts: Vec<(SocketAddr, String)>,
    pub(super) chosen_by: Option<String>,
    pub refusal: Option<Refusal>,
}

/// Who refused a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Refusal {
    /// It may be the rank's host, a firewall, or another host with that address.
    Stranger,
    /// A host that has taken connections at that address, so the rank listens no more.
    KnownHost,
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attempts = self.attempts.iter().map(|(address, end)| format!("{address} ({end})"));
        let attempts = attempts.collect::<Vec<_>>().join(", ");
        write!(f, "rank {} is unreachable at {attempts}", self.rank)?;
        if let Some(setting) = &self.chosen_by {
            write!(f, ", which {setting} chose")?;
        }
        write!(f, "; set {OWN_VARIABLE} to an interface on which all hosts reach each other by TCP")
    }
}

enum Attempt {
    Held,
    Pending(Socket),
    Failed(io::Error),
}

/// A connection in the making.
pub(super) struct Dial {
    attempts: Vec<(SocketAddr, Attempt)>,
    started: Moment,
    /// What is to be sent once there is a connection.
    pub unsent: Vec<u8>,
}

impl Dial {
    /// Hosts often have an address in common, such as a bridge's. That leads back here, so it is
    /// tried only if the peer has no other.
    pub fn new(own: &Contact, peer: &Contact) -> Self {
        let is_local = |ip: IpAddr| ip.is_loopback() || own.includes(ip);
        let (local, remote): (Vec<_>, Vec<_>) =
            peer.addresses.iter().partition(|address| is_local(address.ip()));
        let addresses = if remote.is_empty() { local } else { remote };
        let attempts = addresses.into_iter().map(|address| (address, Attempt::Held)).collect();
        Self { attempts, started: Moment::now(), unsent: Vec::new() }
    }

    /// Starts the attempts that are due, and gives the first that has succeeded.
    pub fn advance(&mut self, registry: &Registry) -> Option<(SocketAddr, Socket)> {
        let (is_late, mut is_first) = (self.started.elapsed() >= HEAD_START, true);
        for (address, attempt) in &mut self.attempts {
            let stream = match std::mem::replace(attempt, Attempt::Held) {
                Attempt::Held if is_first || is_late => connect(*address, registry),
                Attempt::Held => continue,
                Attempt::Pending(stream) => Ok(stream),
                Attempt::Failed(error) => Err(error),
            };
            *attempt = match stream.and_then(|stream| Ok((is_connected(&stream)?, stream))) {
                Ok((true, mut stream)) => match registry.deregister(&mut *stream) {
                    Ok(()) => return Some((*address, stream)),
                    Err(error) => Attempt::Failed(error),
                },
                Ok((false, stream)) => Attempt::Pending(stream),
                Err(error) => Attempt::Failed(error),
            };
            is_first &= matches!(attempt, Attempt::Failed(_));
        }
        None
    }

    pub fn has_failed(&self) -> bool {
        self.attempts.iter().all(|(_, attempt)| matches!(attempt, Attempt::Failed(_)))
    }

    /// How things stand. `is_known` tells whether a host has taken a connection at an address.
    pub fn outcome(
        &self,
        rank: usize,
        peer: &Contact,
        is_known: impl Fn(IpAddr) -> bool,
    ) -> Unreachable {
        let refusals = self.attempts.iter().filter_map(|(address, attempt)| match attempt {
            Attempt::Failed(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Some(if is_known(address.ip()) { Refusal::KnownHost } else { Refusal::Stranger })
            }
            _ => None,
        });
        let attempts = self.attempts.iter().map(|(address, attempt)| match attempt {
            Attempt::Failed(error) => (*address, error.to_string()),
            Attempt::Held | Attempt::Pending(_) => (*address, "no answer".into()),
        });
        let (attempts, chosen_by) = (attempts.collect(), peer.chosen_by.clone());
        Unreachable { rank, attempts, chosen_by, refusal: refusals.max() }
    }
}

fn connect(address: SocketAddr, registry: &Registry) -> io::Result<Socket> {
    let mut stream = Uninherited::open(|| TcpStream::connect(address))?;
    registry.register(&mut *stream, DIALS, Interest::WRITABLE)?;
    Ok(stream)
}

fn is_connected(stream: &TcpStream) -> io::Result<bool> {
    stream.take_error()?.map_or_else(|| Ok(stream.peer_addr().is_ok()), Err)
}
