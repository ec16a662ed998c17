//! A communicator that symheap serves.

use std::{ffi::c_int, mem::ManuallyDrop, sync::Arc};

use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use symheap::{Error, Result};
use symheap_ffi::{Endpoint, Handles, cuda::Allocation, index};

use crate::{premultiply::Premultipliers, process::Membership, scratch::Scratch};

pub static COMMUNICATORS: Handles<Communicator> = Handles::new("comm");

pub struct Communicator {
    /// NCCL's number for this rank.
    pub rank: usize,
    /// The runtime's number for each of NCCL's ranks. A group's members ascend in the job, while
    /// NCCL's ranks may come in any order.
    members: Vec<usize>,
    pub is_in_order: bool,
    pub device: usize,
    pub max_sms: Option<u32>,
    /// None once it has been finalised.
    live: RwLock<Option<Live>>,
}

pub struct Live {
    pub endpoint: Endpoint,
    pub membership: Arc<Membership>,
    pub scratch: Scratch,
    pub premultipliers: Mutex<Premultipliers>,
    /// What `ncclMemAlloc` gave and peers have mapped. It must not be freed before they unmap it.
    pub mapped: Mutex<Vec<Arc<Allocation>>>,
}

impl Communicator {
    /// Collective over the `job_ranks`, which are in NCCL's order.
    pub fn create(
        membership: Arc<Membership>,
        job_ranks: &[usize],
        max_sms: Option<u32>,
    ) -> Result<Self> {
        let mut ascending = job_ranks.to_vec();
        ascending.sort_unstable();
        // Never the world or a split, since aborting a communicator would abort those below it.
        let group = membership.world.subgroup(&ascending)?;
        // NCCL's programs run several communicators at once, for which PDL leaves no room.
        let builder = group
            .communicator()
            .growing()
            .brief_streams()
            .pdl(false)
            .max_sms(max_sms.unwrap_or(u32::MAX));
        let endpoint = Endpoint::new(Arc::clone(&membership.job), builder.create()?)?;

        let member_of = |job_rank| ascending.partition_point(|own| own < job_rank);
        let members: Vec<usize> = job_ranks.iter().map(member_of).collect();
        let rank = members.iter().position(|&member| member == group.rank());
        let device = membership.device;
        let (premultipliers, mapped) = Default::default();
        let scratch = Scratch::new(device);
        Ok(Self {
            rank: rank.expect("a subgroup has this rank"),
            is_in_order: members.is_sorted(),
            members,
            device,
            max_sms,
            live: Some(Live { endpoint, membership, scratch, premultipliers, mapped }).into(),
        })
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Checks one of NCCL's ranks.
    pub fn check_rank(&self, rank: c_int, argument: &str) -> Result<usize> {
        index(rank, self.size(), argument)
    }

    /// The runtime's number for one of NCCL's ranks.
    pub fn member(&self, rank: usize) -> usize {
        self.members[rank]
    }

    /// It never waits for a thread that is blocked in a call, so that another can abort that.
    pub fn live(&self) -> Result<MappedRwLockReadGuard<'_, Live>> {
        RwLockReadGuard::try_map(self.live.read_recursive(), Option::as_ref)
            .map_err(|_| Error::Unsupported("the communicator has been finalized".into()))
    }

    pub fn poll_error(&self) -> Option<Error> {
        self.live().ok()?.endpoint.communicator.poll_error()
    }

    /// The communicator of the ranks that pass this `color`; none without one. Collective.
    pub fn split(
        &self,
        color: Option<c_int>,
        key: c_int,
        max_sms: Option<u32>,
    ) -> Result<Option<Self>> {
        let live = self.live()?;
        let group = live.endpoint.communicator.group();
        let wishes = group.host_all_gather((color, key, self.rank))?;
        let mut alike = Vec::from_iter(wishes.iter().zip(group.members()));
        alike.retain(|(wish, _)| wish.0 == color);
        alike.sort_unstable();
        let job_ranks = Vec::from_iter(alike.iter().map(|&(_, &job_rank)| job_rank));
        color.map(|_| Self::create(Arc::clone(&live.membership), &job_ranks, max_sms)).transpose()
    }

    /// Waits for the device and releases everything, and with the job's last communicator the job.
    /// Collective, unless it has failed or has been finalised.
    pub fn finalize(&self) -> Result<()> {
        let Some(live) = self.live.write().take() else { return Ok(()) };
        // Unless all goes well, peers never unmap it.
        let mapped = ManuallyDrop::new(live.mapped.into_inner());
        let communicator = &live.endpoint.communicator;
        if live.membership.job.is_closed() || communicator.poll_error().is_some() {
            return Ok(());
        }
        communicator.announce_closing();
        let (group, membership) = (communicator.group(), &live.membership);
        let is_last = group.size() == membership.world.size()
            && !group.host_all_gather(membership.has_one_user())?.contains(&false);
        // SAFETY: NCCL forbids launching a graph once its communicator is gone.
        unsafe { live.endpoint.destroy() }?;
        drop(ManuallyDrop::into_inner(mapped));
        if is_last { live.membership.end() } else { Ok(()) }
    }

    /// Makes this rank's kernels stop waiting, and fails all further calls. Local.
    pub fn abort(&self) {
        if let Ok(live) = self.live() {
            live.endpoint.communicator.abort();
        }
    }
}
