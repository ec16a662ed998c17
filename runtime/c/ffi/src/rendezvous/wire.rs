//! The messages between a rank and the relay. Each is a length, and then that many bytes of postcard.
//!
//! A rank sends a [`Hello`], and then its bytes for each all-gather. Each gets an [`Answer`].

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, Read, Write},
    net::TcpStream,
    process,
    sync::LazyLock,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub const MAX_REQUEST_BYTES: usize = 16 << 10;
pub const MAX_ANSWER_BYTES: usize = 256 << 20;

pub type Token = u128;

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub token: Token,
    pub rank: usize,
    pub ranks: usize,
    pub patience: Duration,
    /// From [`this_process`].
    pub process: u64,
}

/// Tells processes apart, also in containers whose processes have the same ids.
pub fn this_process() -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(process::id())
}

/// Every rank's bytes; none in answer to a hello. After an error the relay hangs up.
pub type Answer = symheap::Result<Vec<Vec<u8>>>;

pub fn configure(socket: &TcpStream, timeout: Duration) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(timeout))?;
    socket.set_read_timeout(Some(timeout))
}

pub fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    Ok([&(bytes.len() as u64).to_le_bytes(), &*bytes].concat())
}

pub fn send(mut socket: &TcpStream, frame: &[u8]) -> io::Result<()> {
    socket.write_all(frame)
}

pub fn receive<T: DeserializeOwned>(mut socket: &TcpStream, most_bytes: usize) -> io::Result<T> {
    let mut length = [0; size_of::<u64>()];
    socket.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > most_bytes as u64 {
        return Err(io::Error::other(format!("a message of {length} bytes is too long")));
    }
    let mut bytes = vec![0; length as usize];
    socket.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
