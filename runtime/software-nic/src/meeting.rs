//! The private folder in which the card and the plug-ins find each other.

use std::{
    env,
    fs::{self, File},
    io::{Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use sendfd::{RecvWithFd, SendWithFd};

use crate::{Options, Rings};

const ANSWER_TIME: Duration = Duration::from_secs(30);

/// One physical allocation of a PE's heap.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Chunk {
    /// Where the card must map it.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
}

/// The folder.
pub struct MeetingPlace(PathBuf);

impl MeetingPlace {
    /// The variable through which ranks learn of it.
    pub const VARIABLE: &str = "SYMHEAP_SOFTWARE_NIC";

    /// The card's side: fills the empty `folder`.
    pub fn create(folder: &Path, options: &Options) -> Result<(Rings, UnixListener)> {
        let place = Self(folder.into());
        fs::write(place.options_file(), serde_json::to_vec(options)?)?;
        let listener = UnixListener::bind(place.socket())?;
        listener.set_nonblocking(true)?;
        Ok((place.rings(options)?, listener))
    }

    /// The card's side: has `map` map the chunk that a plug-in offers, and then lets that go on.
    pub fn accept(
        mut plugin: UnixStream,
        map: impl FnOnce(Chunk, OwnedFd) -> Result<()>,
    ) -> Result<()> {
        plugin.set_read_timeout(Some(ANSWER_TIME))?;
        let (mut chunk, mut memory) = (Chunk::zeroed(), [0]);
        let received = plugin.recv_with_fd(bytemuck::bytes_of_mut(&mut chunk), &mut memory)?;
        ensure!(received == (size_of::<Chunk>(), 1), "a rank ended while it offered its heap");
        // SAFETY: the descriptor has just arrived, so nothing else owns it.
        map(chunk, unsafe { OwnedFd::from_raw_fd(memory[0]) })?;
        Ok(plugin.write_all(&[1])?)
    }

    /// A rank's side: the folder of the rig that it runs on.
    pub fn find() -> Result<Self> {
        let folder = env::var_os(Self::VARIABLE);
        folder.map(|folder| Self(folder.into())).context("run this under scripts/software-nic")
    }

    /// Returns once the card has mapped `memory`.
    pub(crate) fn offer(&self, chunk: Chunk, memory: &OwnedFd) -> Result<()> {
        let mut card = UnixStream::connect(self.socket())?;
        card.set_read_timeout(Some(ANSWER_TIME))?;
        card.send_with_fd(bytemuck::bytes_of(&chunk), &[memory.as_raw_fd()])?;
        card.read_exact(&mut [0]).context("the card did not map the heap")
    }

    /// The rig's flags.
    pub fn options(&self) -> Result<Options> {
        Ok(serde_json::from_slice(&fs::read(self.options_file())?)?)
    }

    /// Maps the rings, which also hold the counts.
    pub fn rings(&self, options: &Options) -> Result<Rings> {
        Ok(Rings::map(&self.shared_file("rings")?, options.ranks)?)
    }

    /// The launcher's number for this rank.
    pub(crate) fn own_rank() -> Result<u64> {
        Ok(env::var("OMPI_COMM_WORLD_RANK").context("ranks must be Open MPI's")?.parse()?)
    }

    /// What the two ends of one of NCCL's links share.
    pub(crate) fn link_file(&self, [pe, number]: [u64; 2]) -> Result<File> {
        self.shared_file(&format!("link-{pe}-{number}"))
    }

    fn shared_file(&self, name: &str) -> Result<File> {
        Ok(File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.0.join(name))?)
    }

    fn options_file(&self) -> PathBuf {
        self.0.join("options.json")
    }

    fn socket(&self) -> PathBuf {
        self.0.join("socket")
    }
}
