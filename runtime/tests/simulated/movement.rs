//! Broadcast, all-to-all, and sends and receives: bytes that must arrive as they left.

use rand::{Rng, RngCore, SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use symheap::{
    Counts, DeviceBuffer, DeviceSlice, Error, Result, RuntimeBuilder, SymmetricBuffer, Transfer,
    testing::SimulatedDevice,
};

use crate::harness::{Rank, integers, job, job_with_options, simulator};

const GUARD: u8 = 0x5a;

/// Many words are all ones, which an inbox takes for empty.
fn bytes(key: [usize; 3], len: usize) -> Vec<u8> {
    let seed = key.iter().fold(0, |seed, &part| seed * 1000 + part as u64);
    let mut data = vec![0; len];
    ChaCha8Rng::seed_from_u64(seed).fill_bytes(&mut data);
    data.chunks_mut(8).step_by(3).for_each(|word| word.fill(0xff));
    data
}

/// Memory of both kinds. Its first half holds inputs, and its second outputs between guards.
struct Pools {
    symmetric: SymmetricBuffer<u8>,
    ordinary: DeviceBuffer<u8>,
    half: usize,
}

impl Pools {
    fn new(rank: &Rank, most_bytes: usize) -> Self {
        let half = (most_bytes + 64).next_multiple_of(16);
        let (symmetric, ordinary) = (rank.world.alloc(2 * half), rank.runtime.alloc(2 * half));
        Self { symmetric: symmetric.unwrap(), ordinary: ordinary.unwrap(), half }
    }

    /// Runs `call(input, output)` on each kind of memory, and checks the output and all around it.
    fn check(
        &self,
        rank: &Rank,
        [given, expected]: [&[u8]; 2],
        call: impl Fn(DeviceSlice<u8>, DeviceSlice<u8>) -> Result<()>,
    ) {
        let (symmetric, ordinary) = (self.symmetric.as_slice(), self.ordinary.as_slice());
        for (pool, skew) in
            [(symmetric, 0), (symmetric, 3), (ordinary, 0), (ordinary, rank.number % 5)]
        {
            let (input, start) =
                (pool.slice(skew..skew + given.len()).unwrap(), self.half + 16 + skew);
            rank.stream.fill(pool, GUARD).unwrap();
            rank.stream.upload(input, given).unwrap();
            let mut all = rank.stream.download(pool).unwrap();
            all[start..][..expected.len()].copy_from_slice(expected);
            call(input, pool.slice(start..start + expected.len()).unwrap()).unwrap();
            rank.communicator.synchronize(&rank.stream).unwrap();
            let is_right = rank.stream.download(pool).unwrap() == all;
            let (votes, shape) =
                (rank.world.host_all_gather(is_right).unwrap(), rank.world.shape());
            assert!(
                !votes.contains(&false),
                "{} bytes, skew {skew}, {shape:?}: {votes:?}",
                given.len()
            );
        }
    }
}

fn in_every_shape(body: impl Fn(&Rank) + Sync) {
    for (domains, size) in [(1, 1), (1, 3), (3, 1), (2, 3)] {
        job(domains * size, simulator().domain_size(size), &body);
    }
}

#[test]
fn a_broadcast_of_any_size_reaches_all_from_any_root() {
    in_every_shape(|rank @ Rank { number, communicator, stream, .. }| {
        let pools = Pools::new(rank, 300_001);
        for (turn, len) in [0, 1, 16, 4099, 4096, 300_001, 300_000].into_iter().enumerate() {
            let root = turn % rank.world.size();
            let [own, roots] = [*number, root].map(|of| bytes([turn, of, 0], len));
            pools.check(rank, [&own, &roots], |from, to| {
                communicator.broadcast(from, to, root, stream)
            });
            pools.check(rank, [&own, &roots], |from, to| {
                stream.copy(to, from)?;
                communicator.broadcast(to, to, root, stream)
            });
        }
    });
}

#[test]
fn an_all_to_all_of_any_size_transposes_the_slices() {
    in_every_shape(|rank @ Rank { number, communicator, stream, .. }| {
        let ranks = rank.world.size();
        let pools = Pools::new(rank, ranks * 70_001);
        for len in [0, 1, 16, 1021, 70_001, 70_000] {
            let given: Vec<u8> = (0..ranks).flat_map(|to| bytes([len, *number, to], len)).collect();
            let expected: Vec<u8> =
                (0..ranks).flat_map(|of| bytes([len, of, *number], len)).collect();
            pools.check(rank, [&given, &expected], |from, to| {
                communicator.all_to_all(from, to, stream)
            });
        }
    });
}

/// What `from` sends to `to` in that turn. A third are empty, and some take many chunks.
fn count(turn: usize, from: usize, to: usize) -> usize {
    let mut random = ChaCha8Rng::seed_from_u64((turn * 10_000 + from * 100 + to) as u64);
    let most = [0, 300, 60_000][random.random_range(0..3)];
    random.random_range(0..=most)
}

/// One rank's counts and data in that turn: what it sends, and what it receives.
fn exchange(turn: usize, rank: usize, ranks: usize) -> [(Vec<usize>, Vec<u8>); 2] {
    [true, false].map(|sends| {
        let pairs = (0..ranks).map(|peer| if sends { (rank, peer) } else { (peer, rank) });
        let data =
            pairs.clone().flat_map(|(from, to)| bytes([turn, from, to], count(turn, from, to)));
        (pairs.map(|(from, to)| count(turn, from, to)).collect(), data.collect())
    })
}

#[test]
fn an_all_to_all_with_counts_moves_what_they_say() {
    in_every_shape(|rank @ Rank { communicator, stream, .. }| {
        let pools = Pools::new(rank, rank.world.size() * 60_000);
        for turn in 0..4 {
            let [(sent, given), (received, expected)] =
                exchange(turn, rank.number, rank.world.size());
            pools.check(rank, [&given, &expected], |from, to| {
                communicator.all_to_all_v(
                    from,
                    Counts::Host(&sent),
                    to,
                    Counts::Host(&received),
                    stream,
                )
            });
        }
    });
}

#[test]
fn a_graph_takes_new_counts_from_the_device_in_each_replay() {
    in_every_shape(|Rank { number, runtime, world, communicator, stream }| {
        let (ranks, capacity) = (world.size(), world.size() * 60_000);
        let [input, output] = [0; 2].map(|_| runtime.alloc::<u8>(capacity).unwrap());
        let [sent, received] = [0; 2].map(|_| runtime.alloc::<i64>(ranks).unwrap());
        let [from, to] = [&sent, &received].map(|counts| Counts::Device(counts.as_slice()));
        let graph = stream.capture(|| {
            communicator.all_to_all(&sent, &received, stream)?;
            communicator.all_to_all_v(&input, from, &output, to, stream)
        });
        let graph = graph.unwrap();
        for turn in 0..4 {
            let [(counts, given), (_, mut expected)] = exchange(turn, *number, ranks);
            stream.upload(&sent, &Vec::from_iter(counts.iter().map(|&own| own as i64))).unwrap();
            stream.upload(input.as_slice().slice(..given.len()).unwrap(), &given).unwrap();
            stream.fill(&output, GUARD).unwrap();
            stream.replay(&graph).unwrap();
            expected.resize(capacity, GUARD);
            assert!(stream.download(&output).unwrap() == expected, "turn {turn}");
        }
    });
}

#[test]
fn counts_on_the_device_that_do_not_fit_are_an_error_and_write_nothing() {
    let cases = [(2, 3, "output"), (2, -1, "output"), (2, 1 << 62, "output"), (3, 2, "input")];
    for (sent, received, operand) in cases {
        job(1, simulator(), |Rank { runtime, communicator, stream, .. }| {
            let (memory, counts) =
                (runtime.alloc::<u32>(32).unwrap(), runtime.alloc::<i64>(2).unwrap());
            let before: Vec<u32> = (0..32).collect();
            stream.upload(&memory, &before).unwrap();
            stream.upload(&counts, &[sent, received]).unwrap();
            // Each has room for two rows of four, and a little more.
            let [input, output] =
                [0..9, 12..21].map(|range| memory.as_slice().slice(range).unwrap());
            let [from, to] =
                [0, 1].map(|at| Counts::DeviceRows(counts.as_slice().slice(at..=at).unwrap(), 4));
            communicator.all_to_all_v(input, from, output, to, stream).unwrap();
            let failure = communicator.synchronize(stream).unwrap_err().to_string();
            assert_eq!(
                failure,
                format!(
                    "invalid {operand}_counts: one is negative, or together they exceed the {operand}"
                )
            );
            assert_eq!(stream.download(&memory).unwrap(), before);
        });
    }
}

/// Every rank sends every rank `repeats` messages in one group, which each lists in its own order.
fn check_shuffled_group(rank: &Rank, repeats: usize, shrink: usize) {
    let (own, ranks) = (rank.number, rank.world.size());
    let message = |turn, from, to| bytes([turn, from, to], count(turn, from, to) / shrink);
    let mut sides: Vec<_> =
        (0..ranks).flat_map(|peer| [(peer, true), (peer, false)].repeat(repeats)).collect();
    sides.shuffle(&mut ChaCha8Rng::seed_from_u64(own as u64));
    let (mut given, mut expected, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for (at, &side @ (peer, is_send)) in sides.iter().enumerate() {
        let turn = sides[..at].iter().filter(|&&earlier| earlier == side).count();
        let (all, data) = match is_send {
            true => (&mut given, message(turn, own, peer)),
            false => (&mut expected, message(turn, peer, own)),
        };
        places.push(all.len()..all.len() + data.len());
        all.extend(data);
    }
    Pools::new(rank, repeats * ranks * 60_000 / shrink).check(
        rank,
        [&given, &expected],
        |from, to| {
            let transfer = |(&(peer, is_send), place): (
                &(usize, bool),
                &std::ops::Range<usize>,
            )| match is_send {
                true => Transfer::send(from.slice(place.clone()).unwrap(), peer),
                false => Transfer::recv(to.slice(place.clone()).unwrap(), peer),
            };
            rank.communicator
                .transfer(&Vec::from_iter(sides.iter().zip(&places).map(transfer)), &rank.stream)
        },
    );
}

#[test]
fn a_group_matches_its_messages_in_order_however_it_lists_them() {
    in_every_shape(|rank| check_shuffled_group(rank, 3, 1));
}

#[test]
fn more_messages_than_a_launch_takes_pass_on_one_block() {
    let device = SimulatedDevice { block_threads: 32, ..SimulatedDevice::default() };
    let builder: RuntimeBuilder = simulator().domain_size(3).simulated_device(device);
    job_with_options(
        18,
        builder,
        |usual| usual.max_sms(1),
        |rank| check_shuffled_group(rank, 1, 20),
    );
}

#[test]
fn a_group_progresses_together_and_others_need_not_take_part() {
    // Rank 0 lists rank 1 first, which sends only after rank 2 has got rid of its message.
    job_with_options(
        4,
        simulator(),
        |usual| usual.max_sms(1),
        |Rank { number, runtime, communicator, stream, .. }| {
            let [first, second] = [0; 2].map(|_| runtime.alloc::<u8>(100_000).unwrap());
            stream.fill(&first, *number as u8).unwrap();
            match number {
                0 => communicator
                    .transfer(&[Transfer::recv(&first, 1), Transfer::recv(&second, 2)], stream),
                1 => {
                    communicator.recv(&second, 2, stream).and(communicator.send(&first, 0, stream))
                }
                2 => communicator.send(&first, 0, stream).and(communicator.send(&first, 1, stream)),
                _ => Ok(()),
            }
            .unwrap();
            // Collectives go on as if nothing had been.
            communicator.broadcast(&first, &first, 0, stream).unwrap();
            communicator.synchronize(stream).unwrap();
            assert_eq!(stream.download(&first).unwrap(), [1; 100_000]);
            assert!(*number > 1 || stream.download(&second).unwrap() == [2; 100_000]);
        },
    );
}

#[test]
fn bad_arguments_are_named_and_queue_nothing() {
    job(2, simulator(), |Rank { number, runtime, communicator, stream, .. }| {
        let (memory, on_device) =
            (runtime.alloc::<u8>(64).unwrap(), runtime.alloc::<i64>(3).unwrap());
        let part = |range: std::ops::Range<usize>| memory.as_slice().slice(range).unwrap();
        let (low, high, middle, peer) = (part(0..32), part(32..64), part(16..48), 1 - number);
        let with_counts = |from, to| communicator.all_to_all_v(low, from, high, to, stream);
        let (even, inside) = (Counts::Host(&[4, 4]), Counts::Device(part(32..48).cast().unwrap()));
        let refusals = [
            (communicator.broadcast(low, low, 2, stream), "root: 2 is not one of 2 ranks"),
            (communicator.broadcast(low, middle, 0, stream), "output: it overlaps the input"),
            (communicator.all_to_all(low, low, stream), "output: it overlaps the input"),
            (
                communicator.all_to_all(part(0..3), part(4..7), stream),
                "input: 3 elements are not 2 equal",
            ),
            (communicator.all_to_all(low, part(32..34), stream), "output: it has 2 elements"),
            (
                with_counts(Counts::Host(&[4]), even),
                "input_counts: there must be one for each of 2",
            ),
            (
                with_counts(even, Counts::Device(on_device.as_slice())),
                "output_counts: there must be one",
            ),
            (with_counts(even, Counts::Host(&[usize::MAX, 4])), "output_counts: they add up to"),
            (with_counts(even, Counts::Host(&[5, 5])), "output_counts: this rank sends itself 4"),
            (with_counts(inside, even), "input_counts: they overlap the output"),
            (communicator.send(low, 2, stream), "peer: 2 is not one of 2 ranks"),
            (communicator.send(low, *number, stream), "peer: a rank's sends to itself"),
            (
                communicator
                    .transfer(&[Transfer::send(low, peer), Transfer::recv(middle, peer)], stream),
                "data: a receive overlaps",
            ),
        ];
        for (outcome, expected) in refusals {
            let error @ Error::InvalidArgument { .. } = outcome.unwrap_err() else {
                panic!("{expected}")
            };
            assert!(error.to_string().starts_with(&format!("invalid {expected}")), "{error}");
        }
        communicator.transfer(&[], stream).unwrap();
        assert_eq!(communicator.dump_state().enqueued, Some(0));
    });
}

/// As two stages of a pipeline do, when one sends several tensors and waits for their gradient.
#[test]
fn a_receive_does_not_hold_up_the_sends_that_are_grouped_with_it() {
    const COUNTS: [usize; 4] = [40_000, 3, 0, 90_001];
    for size in [2, 1] {
        job(2, simulator().domain_size(size), |rank @ Rank { communicator, stream, .. }| {
            let tensors = COUNTS.map(|count| rank.runtime.alloc::<f32>(count).unwrap());
            let reply = rank.runtime.alloc::<f32>(3).unwrap();
            let values = |at: usize| integers(at, 0, COUNTS[at]);
            let stage = |at: usize| stream.upload(&tensors[at], &values(at)).unwrap();
            if rank.number == 0 {
                (0..COUNTS.len()).for_each(stage);
                let sends = tensors.iter().map(|own| Transfer::send(own, 1));
                let all = Vec::from_iter(sends.chain([Transfer::recv(&reply, 1)]));
                communicator.transfer(&all, stream).unwrap();
                assert_eq!(stream.download(&reply).unwrap(), values(1));
            } else {
                communicator.recv(&tensors[0], 0, stream).unwrap();
                let rest = Vec::from_iter(tensors[1..].iter().map(|own| Transfer::recv(own, 0)));
                communicator.transfer(&rest, stream).unwrap();
                communicator.send(&tensors[1], 0, stream).unwrap();
            }
            assert!(
                (0..COUNTS.len()).all(|at| stream.download(&tensors[at]).unwrap() == values(at))
            );
        });
    }
}
