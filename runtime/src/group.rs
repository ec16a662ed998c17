//! Groups of ranks: who the members are, how they reach each other, and how they vote.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    bootstrap::Exchange,
    context::Context,
    plan::domains,
    types::{Error, Multicast, Result},
    watch::CommunicatorId,
};

/// MPI promises no tag above 32,767, and the last few are kept for other uses.
const LAST_CHANNEL: u16 = 32_760;

/// Some ranks of the job. Clones are the same group.
///
/// Its collective methods must be called by all members, in the same order.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// let world = runtime.world();
/// let pair = world.split(world.rank() as u64 / 2)?;
/// assert_eq!(pair.host_all_gather(world.rank())?, pair.members());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Group(Arc<State>);

struct State {
    context: Arc<Context>,
    exchange: Exchange,
    /// Each member's.
    domains: Vec<usize>,
    reach: Reach,
    multicast: Multicast,
    /// Where the members of each subgroup have met, so that a meeting that failed stays failed.
    meetings: Mutex<HashMap<Vec<usize>, Arc<Exchange>>>,
    registrations: AtomicU32,
    communicators: AtomicU32,
}

enum Reach {
    /// Where this rank maps each member's heap, and all of them at once.
    OneDomain { bases: Vec<u64>, multicast_base: Option<u64> },
    /// The members in this rank's domain.
    Several { domain: Group },
}

impl Group {
    pub(crate) fn new(context: Arc<Context>, exchange: Exchange) -> Result<Self> {
        let domains = domains_of(&context, exchange.members());
        Self::with_domains(context, exchange, domains)
    }

    fn with_domains(
        context: Arc<Context>,
        exchange: Exchange,
        domains: Vec<usize>,
    ) -> Result<Self> {
        let (reach, multicast) = if domains.iter().all(|&domain| domain == domains[0]) {
            Self::map_domain(&context, &exchange)?
        } else {
            let domain = Self::split_of(&context, &exchange, domains[exchange.index()] as u64)?;
            let kinds = exchange.vote("compare multicast", Ok(domain.multicast()))?;
            let alike = kinds.iter().all(|&kind| kind == kinds[0]);
            (Reach::Several { domain }, if alike { kinds[0] } else { Multicast::Unavailable })
        };
        Ok(Self(Arc::new(State {
            context,
            exchange,
            domains,
            reach,
            multicast,
            meetings: Mutex::default(),
            registrations: 0.into(),
            communicators: 0.into(),
        })))
    }

    fn map_domain(context: &Context, exchange: &Exchange) -> Result<(Reach, Multicast)> {
        let members = exchange.members();
        let bases: Option<Vec<_>> =
            members.iter().map(|&rank| context.heap.base_of(rank)).collect();
        let bases =
            bases.ok_or_else(|| Error::System("only some of its domain's ranks are mapped".into()));
        let bases = exchange.confirm("form a group", bases)?;
        let (multicast, multicast_base) =
            match context.topology.multicast(members, context.backend, context.multicast_mode) {
                Multicast::Hardware => match exchange
                    .inside_library("set up multicast", || context.heap.map_multicast(exchange))
                {
                    Ok(base) => (Multicast::Hardware, Some(base)),
                    // A switch can run out of groups. The other methods still work then.
                    Err(Error::Setup { .. }) => (Multicast::Unavailable, None),
                    Err(error) => return Err(error),
                },
                other => (other, None),
            };
        Ok((Reach::OneDomain { bases, multicast_base }, multicast))
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.0.exchange.index()
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.members().len()
    }

    /// The members' ranks in the whole job, ascending.
    pub fn members(&self) -> &[usize] {
        self.0.exchange.members()
    }

    /// The multicast that the group has.
    pub fn multicast(&self) -> Multicast {
        self.0.multicast
    }

    /// The group of the members that pass the same `color`, in their present order. Collective.
    pub fn split(&self, color: u64) -> Result<Self> {
        Self::split_of(self.context(), self.exchange(), color)
    }

    fn split_of(context: &Arc<Context>, parent: &Exchange, color: u64) -> Result<Self> {
        let own = (color, context.next_channel.load(Ordering::Relaxed));
        let votes = parent.vote("split a group", Ok(own))?;
        let channel = take_channel(context, votes.iter().map(|&(_, channel)| channel))?;
        let members = parent.members().iter().zip(&votes).filter(|(_, vote)| vote.0 == color);
        Self::new(
            Arc::clone(context),
            parent.subset(members.map(|(&rank, _)| rank).collect(), channel),
        )
    }

    /// The group of these `members`, which are numbered in this group, ascend, and include this
    /// rank. Collective over them alone: the other ranks may be doing anything.
    ///
    /// Ranks that share several subgroups must form them in the same order. If the domains hold
    /// different numbers of members, the subgroup cuts them into equal ones that are as large as
    /// possible, so that it can have a communicator.
    ///
    /// ```
    /// # use symheap::*;
    /// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
    /// let world = runtime.world();
    /// let even: Vec<usize> = (0..world.size()).step_by(2).collect();
    /// if even.contains(&world.rank()) {
    ///     assert_eq!(world.subgroup(&even)?.members(), even);
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn subgroup(&self, members: &[usize]) -> Result<Self> {
        let (context, members) = (self.context(), self.ranks_in_job(members)?);
        let meet = || Arc::new(self.exchange().meeting(members.clone()));
        let meeting =
            Arc::clone(self.0.meetings.lock().entry(members.clone()).or_insert_with(meet));
        let lowest = context.next_channel.load(Ordering::Relaxed);
        let channel = take_channel(context, meeting.vote("form a subgroup", Ok(lowest))?)?;
        let domains = cut_evenly(&domains_of(context, &members));
        Self::with_domains(Arc::clone(context), self.exchange().subset(members, channel), domains)
    }

    fn ranks_in_job(&self, members: &[usize]) -> Result<Vec<usize>> {
        let (own, size) = (self.rank(), self.size());
        let reason = if let Some(rank) = members.iter().find(|&&rank| rank >= size) {
            format!("{rank} is not below the group's size, {size}")
        } else if let Some(pair) = members.windows(2).find(|pair| pair[0] >= pair[1]) {
            format!("they must ascend, but {} follows {}", pair[1], pair[0])
        } else if !members.contains(&own) {
            format!("this rank, {own}, is not among them")
        } else {
            return Ok(members.iter().map(|&rank| self.members()[rank]).collect());
        };
        Err(Error::invalid("members", reason))
    }

    /// The members that are in this rank's domain: the group itself, unless it spans several.
    pub fn domain(&self) -> &Self {
        match &self.0.reach {
            Reach::OneDomain { .. } => self,
            Reach::Several { domain } => domain,
        }
    }

    /// Its scale-out and scale-up sizes: the number of domains, and the members in this rank's.
    pub fn shape(&self) -> (usize, usize) {
        (self.size().div_ceil(self.domain().size()), self.domain().size())
    }

    /// Every member's `value`, exchanged between the hosts. Collective, within the runtime's
    /// timeout. `T` must not need a self-describing format.
    pub fn host_all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.exchange().vote_within(self.context().timeout, "exchange values", Ok(value))
    }

    /// Gives each member its own result if all succeeded, and otherwise the first failure.
    /// Collective, within the step timeout. `step` completes "rank 3 failed to ...".
    pub fn vote<T>(&self, step: &str, result: Result<T>) -> Result<T> {
        self.exchange().confirm(step, result)
    }

    /// Runs a collective step of another library under the watchdog. If it outlasts the set-up
    /// timeout, or a rank stops answering, there is a verdict, although `work` cannot be ended.
    pub fn watched<T>(&self, step: &str, work: impl FnOnce() -> T) -> T {
        self.exchange().inside_library(step, work)
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(crate) fn exchange(&self) -> &Exchange {
        &self.0.exchange
    }

    pub(crate) fn next_registration(&self) -> u32 {
        self.0.registrations.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn next_communicator(&self) -> CommunicatorId {
        (
            self.members()[0],
            self.exchange().channel(),
            self.0.communicators.fetch_add(1, Ordering::Relaxed),
        )
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether every member of `other` is a member of this group.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.is(other)
            || other.members().iter().all(|rank| self.members().binary_search(rank).is_ok())
    }

    /// The members with this rank's place in their domains, one for each, numbered in the group.
    pub(crate) fn rail(&self) -> Result<Vec<usize>> {
        let domains: Vec<usize> = (0..self.size()).map(|member| self.domain_of(member)).collect();
        domains::rail(&domains, self.rank())
    }

    /// A number that `member` shares with the others of its domain. Rails go in its order.
    pub(crate) fn domain_of(&self, member: usize) -> usize {
        self.0.domains[member]
    }

    /// A rank of this rank's domain, numbered in the group instead.
    pub(crate) fn rank_of_neighbour(&self, in_domain: usize) -> Option<usize> {
        self.members().binary_search(self.domain().members().get(in_domain)?).ok()
    }

    /// The words of a device `Window` on the place `offset` bytes into the domain's heaps.
    pub(crate) fn window(&self, offset: usize) -> impl Iterator<Item = u64> {
        let (bases, multicast_base) = self.bases();
        let at = move |base: u64| base + offset as u64;
        std::iter::once(multicast_base.map_or(0, at)).chain(bases.iter().copied().map(at))
    }

    pub(crate) fn multicast_base(&self) -> Option<u64> {
        self.bases().1
    }

    fn bases(&self) -> (&[u64], Option<u64>) {
        match &self.0.reach {
            Reach::OneDomain { bases, multicast_base } => (bases, *multicast_base),
            Reach::Several { domain } => domain.bases(),
        }
    }
}

fn domains_of(context: &Context, members: &[usize]) -> Vec<usize> {
    members.iter().map(|&rank| context.topology.ranks()[rank].domain).collect()
}

/// Each member's domain, once all are cut to the largest size that divides every one.
fn cut_evenly(domains: &[usize]) -> Vec<usize> {
    let mut sizes: HashMap<usize, usize> = HashMap::new();
    let mut take_place = |&domain: &usize| {
        let size = sizes.entry(domain).or_default();
        std::mem::replace(size, *size + 1)
    };
    let places: Vec<usize> = domains.iter().map(&mut take_place).collect();
    let divides_all = |&part: &usize| sizes.values().all(|size| size.is_multiple_of(part));
    let part = (1..=domains.len()).rfind(divides_all).unwrap_or(1);
    domains
        .iter()
        .zip(places)
        .map(|(domain, place)| domain * domains.len() + place / part)
        .collect()
}

/// Takes a channel for a new group, given the `lowest` that each of some ranks has free.
fn take_channel(context: &Context, lowest: impl IntoIterator<Item = u16>) -> Result<u16> {
    let channel = lowest.into_iter().fold(0, u16::max);
    if channel >= LAST_CHANNEL {
        return Err(Error::Unsupported(format!("a job can split {LAST_CHANNEL} times at most")));
    }
    context.next_channel.fetch_max(channel + 1, Ordering::Relaxed);
    Ok(channel)
}
