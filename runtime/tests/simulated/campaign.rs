//! Random faults in the lives that real jobs lead. `SYMHEAP_CAMPAIGN=0..300` runs those seeds.

use std::{collections::BTreeMap, sync::Barrier, thread, time::Duration};

use rand::{
    Rng, SeedableRng,
    seq::{IndexedRandom, index},
};
use rand_chacha::ChaCha8Rng;
use symheap::{AllReduce, Dtype, Error, Method, Result, ThreadBootstrap, Verdict, VerdictKind};

use crate::harness::{SHORT_TIMEOUT, campaign_seeds, idle_until_verdict, on_threads, simulator};

const CASES_AT_ONCE: usize = 4;

/// What a culprit does instead of its next call.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Sleeps,
    Closes,
    DestroysCommunicator,
    Aborts,
    Abandons,
    BlocksItsStream,
}

/// Where the others wait for it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Call,
    Graph,
    /// One whose replays the host cannot count, like PyTorch's.
    ForeignGraph,
    /// One rank waits for the culprits in a call on a subgroup, and the rest for that rank.
    BehindSubgroupCall,
    /// The same, with an allocation on the subgroup.
    BehindSubgroupSetUp,
    /// A collective step of another library.
    Library,
}

#[derive(Debug)]
struct Case {
    ranks: usize,
    method: Method,
    healthy_calls: u64,
    place: Place,
    faults: BTreeMap<usize, Fault>,
    /// The innocent member of the subgroup.
    middleman: usize,
}

impl Case {
    fn new(seed: u64) -> Self {
        use {Fault::*, Place::*};
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let places = [Call, Graph, ForeignGraph, BehindSubgroupCall, BehindSubgroupSetUp, Library];
        let (place, ranks) = (places[seed as usize % places.len()], random.random_range(4..=5));
        let possible: &[Fault] = match place {
            Call | Graph => {
                &[Sleeps, Closes, DestroysCommunicator, Aborts, Abandons, BlocksItsStream]
            }
            ForeignGraph | BehindSubgroupCall => &[Sleeps, Closes, Abandons, BlocksItsStream],
            BehindSubgroupSetUp | Library => &[Sleeps, Closes, Abandons],
        };
        let count = random.random_range(2..=3);
        let chosen = index::sample(&mut random, ranks, count).into_vec();
        let faults = chosen[1..].iter().map(|&rank| (rank, *possible.choose(&mut random).unwrap()));
        Self {
            ranks,
            faults: faults.collect(),
            method: *[Method::OneShotLl, Method::TwoShot].choose(&mut random).unwrap(),
            healthy_calls: random.random_range(1..5),
            place,
            middleman: chosen[0],
        }
    }

    /// Ends with the error that this rank sees, unless it abandons the job.
    fn live(&self, rank: usize, bootstrap: ThreadBootstrap, start: &Barrier) -> Result<()> {
        let mut builder = simulator().timeout(2 * SHORT_TIMEOUT);
        if self.place == Place::Library {
            // The set-up timeout bounds such a step. Compiling must not fall under it.
            builder =
                builder.setup_timeout(8 * SHORT_TIMEOUT).step_timeout(Duration::from_secs(120));
        }
        let runtime = builder.init(bootstrap)?;
        let (world, stream, data) = (runtime.world(), runtime.stream()?, runtime.alloc::<f32>(64)?);
        let in_subgroup = rank == self.middleman || self.faults.contains_key(&rank);
        let part = world.split(in_subgroup.into())?;
        let create = |group: &symheap::Group| {
            let communicator = group.communicator().scratch_bytes(256 << 10).create()?;
            communicator.prepare(&[self.method], &[Dtype::Fp32]).map(|()| communicator)
        };
        let whole = create(&world)?;
        let inner = (self.place == Place::BehindSubgroupCall).then(|| create(&part)).transpose()?;
        let call = AllReduce::in_place(&data).method(self.method);
        let graph = stream.capture(|| whole.all_reduce(&call, &stream).map(drop))?;
        let sum = || match self.place {
            Place::Graph | Place::ForeignGraph => stream.replay(&graph),
            _ => whole.all_reduce(&call, &stream).map(drop),
        };
        (0..self.healthy_calls).try_for_each(|_| sum())?;
        whole.synchronize(&stream)?;
        if self.place == Place::ForeignGraph {
            whole.lose_count_of_calls();
        }
        start.wait();

        match self.faults.get(&rank) {
            Some(Fault::Sleeps) => return Err(idle_until_verdict(&whole)),
            Some(Fault::Closes) => return runtime.destroy(),
            Some(Fault::DestroysCommunicator) => return whole.destroy(),
            Some(Fault::Aborts) => {
                whole.abort();
                return Err(idle_until_verdict(&whole));
            }
            Some(Fault::Abandons) => {
                runtime.abandon();
                return Ok(());
            }
            Some(Fault::BlocksItsStream) => stream.sleep(Duration::from_secs(60))?,
            None => {}
        }
        match (self.place, &inner) {
            (Place::Library, _) => {
                return Err(world.watched("train", || idle_until_verdict(&whole)));
            }
            (Place::BehindSubgroupSetUp, _) if in_subgroup => drop(part.alloc::<f32>(1)?),
            (_, Some(inner)) if in_subgroup => drop(inner.all_reduce(&call, &stream)?),
            _ => {}
        }
        sum().and_then(|()| whole.synchronize(&stream))?;
        // The verdict frees a blocked stream, whose call can then outrun the news of it.
        let was_blocked = self.faults.values().any(|&fault| fault == Fault::BlocksItsStream);
        if was_blocked { Err(idle_until_verdict(&whole)) } else { Ok(()) }
    }

    fn check(&self, verdict: &Verdict) -> bool {
        let kind_of = |rank| match self.faults.get(rank)? {
            Fault::Abandons => Some(VerdictKind::Died),
            Fault::BlocksItsStream => Some(VerdictKind::NotStarted),
            _ => Some(VerdictKind::NotIssued),
        };
        let mut causes = verdict.evidence.causes.iter();
        let is_right =
            causes.all(|own| own.ranks.iter().all(|rank| kind_of(rank) == Some(own.kind)));
        // A rank that abandons the job is named before a slow one can be told from a stuck one.
        let is_complete = match self.faults.values().any(|&fault| fault == Fault::Abandons) {
            true => verdict.kind == VerdictKind::Died,
            false => verdict.culprits.iter().eq(self.faults.keys()),
        };
        is_right && is_complete
    }

    /// What went wrong, if anything did.
    fn run(&self) -> Option<String> {
        let start = Barrier::new(self.ranks);
        let ends = on_threads(self.ranks, |rank, bootstrap| self.live(rank, bootstrap, &start));
        ends.iter().enumerate().find_map(|(rank, end)| match end {
            Ok(()) if self.faults.get(&rank) == Some(&Fault::Abandons) => None,
            Err(Error::Verdict(verdict)) if self.check(verdict) && *end == ends[self.middleman] => {
                None
            }
            Err(error) => {
                let other = ends[self.middleman].as_ref().err().map(Error::to_string);
                Some(format!("{self:?}: rank {rank}: {error}\nthe middleman: {other:?}"))
            }
            Ok(()) => Some(format!("{self:?}: rank {rank} noticed nothing")),
        })
    }
}

#[test]
fn every_rank_hears_the_same_right_verdict() {
    let seeds = campaign_seeds(0..12);
    let lane = |first| {
        let seeds = seeds.clone().skip(first).step_by(CASES_AT_ONCE);
        seeds.filter_map(|seed| Some(format!("seed {seed}: {}", Case::new(seed).run()?))).collect()
    };
    let misses: Vec<Vec<String>> = thread::scope(|scope| {
        let lanes =
            Vec::from_iter((0..CASES_AT_ONCE).map(|first| scope.spawn(move || lane(first))));
        lanes.into_iter().map(|lane| lane.join().unwrap()).collect()
    });
    assert!(misses.concat().is_empty(), "{}", misses.concat().join("\n"));
}
