//! The local sockets, from both sides.
//!
//! They are in Linux's abstract namespace, so they go with their process and leave no file behind.
//! Such a socket has no permissions, so each side asks the kernel who the other is.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    iter,
    os::{
        fd::AsRawFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process,
    time::Duration,
};

use sha2::{Digest, Sha256};

use super::JobStatus;
use crate::{
    bootstrap::tcp::JobToken,
    process::Uninherited,
    types::{Error, Result},
};

/// A rank that has not answered after this long is unresponsive.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(2);
/// The same for the rank that asks the others.
const INQUIRY_TIME: Duration = ANSWER_TIME.saturating_mul(2);

/// What a socket's name says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    job: u64,
    rank: usize,
    pid: u32,
}

impl Name {
    /// The number is that of the answer's format.
    fn prefix() -> String {
        format!("symheap-status-1/{}/", own_user())
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.strip_prefix(&Self::prefix())?.split('/');
        let (job, rank, pid) = (fields.next()?, fields.next()?, fields.next()?);
        Some(Self { job: job.parse().ok()?, rank: rank.parse().ok()?, pid: pid.parse().ok()? })
    }

    fn address(self) -> io::Result<SocketAddr> {
        let Self { job, rank, pid } = self;
        SocketAddr::from_abstract_name(format!("{}{job}/{rank}/{pid}", Self::prefix()))
    }
}

pub(super) struct Listener(Uninherited<UnixListener>);

impl Listener {
    pub fn bind(token: JobToken, rank: usize) -> io::Result<Self> {
        // Everyone can read the name, and the token is the job's secret.
        let job = bytemuck::pod_read_unaligned(&Sha256::digest(token)[..size_of::<u64>()]);
        let address = Name { job, rank, pid: process::id() }.address()?;
        let listener = Uninherited::open(|| UnixListener::bind_addr(&address))?;
        listener.set_nonblocking(true).map(|()| Self(listener))
    }

    /// Some of those that have called since the last time. Other users are hung up on.
    pub fn callers(&self) -> Vec<Uninherited<UnixStream>> {
        const MOST_AT_ONCE: usize = 16;
        let accept = || Uninherited::open(|| Ok(self.0.accept()?.0)).ok();
        iter::from_fn(accept).take(MOST_AT_ONCE).filter(|caller| is_own_user(caller)).collect()
    }
}

/// A job of this user that has ranks on this host. Any program that has a
/// [`Runtime`](crate::Runtime) is one.
#[derive(Clone, Debug)]
pub struct LocalJob {
    /// By rank.
    ranks: Vec<Name>,
}

impl LocalJob {
    /// Those that are running now, in this network namespace.
    pub fn all() -> Result<Vec<Self>> {
        let sockets = fs::read("/proc/net/unix").map_err(Error::system("list local sockets"))?;
        let sockets = String::from_utf8_lossy(&sockets);
        let mut jobs: BTreeMap<u64, BTreeMap<usize, Name>> = BTreeMap::new();
        for name in sockets.lines().filter_map(|line| Name::parse(line.split_once(" @")?.1)) {
            jobs.entry(name.job).or_default().insert(name.rank, name);
        }
        Ok(jobs.into_values().map(|ranks| Self { ranks: ranks.into_values().collect() }).collect())
    }

    /// The ids of its processes on this host, by rank.
    pub fn process_ids(&self) -> Vec<u32> {
        self.ranks.iter().map(|name| name.pid).collect()
    }

    /// Asks all its ranks, on every host, through the first one here that answers. The job is not
    /// held up or changed.
    pub fn status(&self) -> Result<JobStatus> {
        let status = self.ranks.iter().find_map(|&name| ask(name).ok());
        status.ok_or_else(|| Error::System("none of the job's ranks on this host answers".into()))
    }
}

fn ask(name: Name) -> io::Result<JobStatus> {
    let mut stream = UnixStream::connect_addr(&name.address()?)?;
    if !is_own_user(&stream) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_read_timeout(Some(INQUIRY_TIME))?;
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

fn own_user() -> libc::uid_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::geteuid() }
}

fn is_own_user(stream: &UnixStream) -> bool {
    let mut other = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&other) as libc::socklen_t;
    let (socket, answer) = (stream.as_raw_fd(), (&raw mut other).cast());
    // SAFETY: the option's value is a `ucred`, and `length` is the size of this one.
    let failure = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, answer, &mut length)
    };
    failure == 0 && other.uid == own_user()
}
