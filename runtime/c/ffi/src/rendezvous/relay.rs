//! The thread behind a unique id: it admits the ranks, and then relays their all-gathers.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    convert::Infallible,
    io::{self, ErrorKind},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use symheap::{Error, Moment, Result};

use super::wire::{self, Answer, Hello, Token};

/// The longest that a connection which says nothing, a port scanner's for one, holds up the ranks.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Relay {
    ranks: BTreeMap<usize, TcpStream>,
    /// Those in this process.
    local: Vec<usize>,
}

pub fn run(listener: TcpListener, token: Token) {
    let mut relay = Relay::default();
    // A meeting that went well also ends in an error, which nobody reads: its first rank has left.
    let Err(error) = relay.admit(listener, token).and_then(|patience| relay.serve(patience));
    relay.tell_all(&Err(error));
}

impl Relay {
    /// Waits for the first rank without limit, and for the others with that one's patience.
    fn admit(&mut self, listener: TcpListener, token: Token) -> Result<Duration> {
        let failed = |cause| Error::System(format!("cannot admit a rank: {cause}"));
        let (socket, first) = loop {
            if let Some(arrival) = next_rank(&listener, token).map_err(failed)? {
                break arrival;
            }
        };
        self.seat(socket, &first, &first)?;
        listener.set_nonblocking(true).map_err(failed)?;

        let start = Moment::now();
        while self.ranks.len() < first.ranks {
            match next_rank(&listener, token).map_err(failed)? {
                Some((socket, hello)) => self.seat(socket, &hello, &first)?,
                None if start.elapsed() < first.patience => thread::sleep(POLL_PERIOD),
                None => {
                    let absent = (0..first.ranks).filter(|rank| !self.ranks.contains_key(rank));
                    return Err(missing(absent.collect(), first.patience));
                }
            }
        }
        Ok(first.patience)
    }

    fn seat(&mut self, socket: TcpStream, hello: &Hello, first: &Hello) -> Result<()> {
        let conflict = if hello.ranks != first.ranks {
            format!(
                "ranks disagree on their number: rank {} has {}, rank {} has {}",
                first.rank, first.ranks, hello.rank, hello.ranks
            )
        } else if let Entry::Vacant(seat) = self.ranks.entry(hello.rank) {
            seat.insert(socket);
            self.local.extend((hello.process == wire::this_process()).then_some(hello.rank));
            return Ok(());
        } else {
            format!("two processes came as rank {}", hello.rank)
        };
        // Under a number that no rank has, so that it hears of the conflict too.
        self.ranks.insert(usize::MAX, socket);
        Err(Error::Mismatch(conflict))
    }

    fn serve(&self, patience: Duration) -> Result<Infallible> {
        let mut all = Vec::new();
        loop {
            self.tell_all(&Ok(all));
            let start = Moment::now();
            let hear = |(&rank, socket): (&usize, &TcpStream)| {
                let heard = await_request(socket, start, patience)
                    .and_then(|()| wire::receive(socket, wire::MAX_REQUEST_BYTES));
                heard.map_err(|cause| match cause.kind() {
                    ErrorKind::WouldBlock => missing(vec![rank], patience),
                    _ => Error::System(format!("rank {rank} left during start-up: {cause}")),
                })
            };
            all = self.ranks.iter().map(hear).collect::<Result<_>>()?;
        }
    }

    /// This process's ranks hear last, since it may exit once they have heard.
    fn tell_all(&self, answer: &Answer) {
        let frame = wire::frame(answer).expect("an answer can be encoded");
        let (local, others): (Vec<_>, Vec<_>) =
            self.ranks.iter().partition(|(rank, _)| self.local.contains(rank));
        for (_, socket) in others.into_iter().chain(local) {
            // A rank that has gone is noticed when it is next listened to.
            let _ = wire::send(socket, &frame);
        }
    }
}

/// Polls for the first byte, since a `Moment` must be read often. The rest may take `patience` again.
fn await_request(socket: &TcpStream, start: Moment, patience: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(POLL_PERIOD))?;
    while let Err(error) = socket.peek(&mut [0]) {
        match error.kind() {
            ErrorKind::Interrupted => {}
            ErrorKind::WouldBlock if start.elapsed() < patience => {}
            _ => return Err(error),
        }
    }
    socket.set_read_timeout(Some(patience))
}

/// None if nobody is waiting, or if whoever came lacks the token.
fn next_rank(listener: &TcpListener, token: Token) -> io::Result<Option<(TcpStream, Hello)>> {
    let socket = match listener.accept() {
        Ok((socket, _)) => socket,
        Err(error) => {
            let is_harmless =
                matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted);
            return if is_harmless { Ok(None) } else { Err(error) };
        }
    };
    let configured = wire::configure(&socket, HELLO_TIMEOUT);
    let hello = configured.and_then(|()| wire::receive::<Hello>(&socket, wire::MAX_REQUEST_BYTES));
    Ok(hello.ok().filter(|hello| hello.token == token).map(|hello| (socket, hello)))
}

fn missing(ranks: Vec<usize>, waited: Duration) -> Error {
    Error::RanksMissing { ranks, step: "start".into(), waited }
}
