use std::{ops::Range, thread, time::Duration};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use symheap::{
    AllReduce, Backend, Communicator, CommunicatorBuilder, DeviceSlice, Element, Error, Group,
    Method, Runtime, RuntimeBuilder, Stream, ThreadBootstrap, Verdict,
};

pub const SHORT_TIMEOUT: Duration = Duration::from_millis(500);

pub fn simulator() -> RuntimeBuilder {
    Runtime::builder().backend(Backend::Sim).heap_bytes(32 << 20)
}

/// The seeds that `SYMHEAP_CAMPAIGN=0..300` names, or else the `usual` few.
pub fn campaign_seeds(usual: Range<u64>) -> Range<u64> {
    let seeds = std::env::var("SYMHEAP_CAMPAIGN").map_or(usual, |range| {
        let (first, end) = range.split_once("..").expect("a range such as 0..300");
        first.parse().unwrap()..end.parse().unwrap()
    });
    assert!(!seeds.is_empty());
    seeds
}

/// Runs `body` once for each rank, and returns the results in rank order.
pub fn on_threads<T: Send>(
    ranks: usize,
    body: impl Fn(usize, ThreadBootstrap) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let ranks = ThreadBootstrap::world(ranks).into_iter().enumerate();
        let threads: Vec<_> =
            ranks.map(|(rank, own)| scope.spawn(move || body(rank, own))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub struct Rank {
    pub number: usize,
    pub runtime: Runtime,
    pub world: Group,
    pub communicator: Communicator,
    pub stream: Stream,
}

pub fn job<T: Send>(
    ranks: usize,
    builder: RuntimeBuilder,
    body: impl Fn(&Rank) -> T + Sync,
) -> Vec<T> {
    job_with_options(ranks, builder, |options| options, body)
}

pub fn job_with_options<T: Send>(
    ranks: usize,
    builder: RuntimeBuilder,
    options: impl Fn(CommunicatorBuilder) -> CommunicatorBuilder + Sync,
    body: impl Fn(&Rank) -> T + Sync,
) -> Vec<T> {
    on_threads(ranks, |number, bootstrap| {
        let runtime = builder.clone().init(bootstrap).unwrap();
        let (world, stream) = (runtime.world(), runtime.stream().unwrap());
        let communicator = options(world.communicator()).create().unwrap();
        let rank = Rank { number, runtime, world, communicator, stream };
        let result = body(&rank);
        let has_verdict = matches!(rank.communicator.poll_error(), Some(Error::Verdict(_)));
        let destroyed = rank.runtime.destroy();
        assert_eq!(destroyed.is_err(), has_verdict, "{destroyed:?}");
        result
    })
}

/// Does nothing that another rank could see, until the job has a verdict.
pub fn idle_until_verdict(communicator: &Communicator) -> Error {
    for _ in 0..6000 {
        if let Some(verdict @ Error::Verdict(_)) = communicator.poll_error() {
            return verdict;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("no verdict in a minute");
}

/// Whole numbers, so that every method must sum them exactly.
pub fn integers(seed: usize, rank: usize, count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64((seed * 1000 + rank) as u64);
    (0..count).map(|_| random.random_range(-1000..=1000) as f32).collect()
}

pub fn sum_of_integers(seed: usize, ranks: usize, count: usize) -> Vec<f32> {
    let add = |sum: Vec<f32>, terms: Vec<f32>| sum.iter().zip(terms).map(|(a, b)| a + b).collect();
    (0..ranks).map(|rank| integers(seed, rank, count)).reduce(add).unwrap()
}

impl Rank {
    /// The job's verdict. A rank whose own calls succeeded waits for it on the host.
    pub fn verdict(&self) -> Verdict {
        let outcome = self.communicator.synchronize(&self.stream);
        match outcome.and_then(|()| self.world.vote("wait for the verdict", Ok(()))) {
            Err(Error::Verdict(verdict)) => *verdict,
            other => panic!("rank {}: {other:?}", self.number),
        }
    }

    /// Sums `values` from `input` into `output`, and returns the result.
    pub fn sum<T: Element>(
        &self,
        method: Method,
        values: &[T],
        input: DeviceSlice<T>,
        output: DeviceSlice<T>,
    ) -> Vec<T> {
        self.stream.upload(input, values).unwrap();
        self.communicator
            .all_reduce(&AllReduce::new(input, output).method(method), &self.stream)
            .unwrap();
        self.communicator.synchronize(&self.stream).unwrap();
        self.stream.download(output).unwrap()
    }

    /// Checks every method at each of `counts`: on both kinds of memory, aligned and not, in place
    /// and not, and with the elements around the output watched.
    pub fn check_all_methods(&self, counts: &[usize]) {
        const MARGIN: usize = 4;
        let room = (counts.iter().max().unwrap() + 3 * MARGIN).next_multiple_of(MARGIN);
        let symmetric = self.world.alloc::<f32>(2 * room).unwrap();
        let ordinary = self.runtime.alloc::<f32>(2 * room).unwrap();
        let placements = [
            (symmetric.as_slice(), 0, false),
            (symmetric.as_slice(), 0, true),
            (symmetric.as_slice(), 1, false),
            (ordinary.as_slice(), self.number % MARGIN, true),
            (ordinary.as_slice(), (self.number + 1) % MARGIN, false),
        ];
        let cases = Method::all()
            .flat_map(|m| counts.iter().flat_map(move |&n| placements.map(|p| (m, n, p))));
        for (seed, (method, count, (pool, skew, in_place))) in cases.enumerate() {
            let guarded = pool.slice(skew..skew + count + 2 * MARGIN).unwrap();
            let output = guarded.slice(MARGIN..MARGIN + count).unwrap();
            let input = if in_place {
                output
            } else {
                pool.slice(room + skew..room + skew + count).unwrap()
            };
            self.stream.fill(guarded, 0).unwrap();
            self.sum(method, &integers(seed, self.number, count), input, output);
            let sums = sum_of_integers(seed, self.world.size(), count);
            let expected = [&[0.0; MARGIN][..], &sums, &[0.0; MARGIN]].concat();
            let found = self.stream.download(guarded).unwrap();
            assert!(
                found == expected,
                "{method}, {count} elements, skew {skew}, in place {in_place}"
            );
        }
    }
}
