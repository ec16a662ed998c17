//! Every reduction of every type, through all-reduce, reduce-scatter and reduce.

use half::{bf16, f16};
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use symheap::{AllReduce, DeviceSlice, Dtype, Epilogue, Error, Method, Operation, Reduction};

use crate::harness::{Rank, campaign_seeds, job, simulator};

/// One element, exactly.
#[derive(Clone, Copy, Debug)]
enum Value {
    Float(f64),
    Integer(i128),
}

fn decode(dtype: Dtype, bytes: &[u8]) -> Value {
    let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match dtype {
        Dtype::Bf16 => Value::Float(bf16::from_bits(bits as u16).into()),
        Dtype::Fp16 => Value::Float(f16::from_bits(bits as u16).into()),
        Dtype::Fp32 => Value::Float(f32::from_bits(bits as u32).into()),
        Dtype::Fp64 => Value::Float(f64::from_bits(bits)),
        Dtype::Int8 => Value::Integer((bits as i8).into()),
        Dtype::Int32 => Value::Integer((bits as i32).into()),
        Dtype::Int64 => Value::Integer((bits as i64).into()),
        _ => Value::Integer(bits.into()),
    }
}

fn encode(dtype: Dtype, value: Value) -> Vec<u8> {
    let bits: u64 = match (value, dtype) {
        (Value::Integer(value), _) => value as u64,
        (Value::Float(value), _) if value.is_nan() => u64::MAX >> (65 - 8 * dtype.size()),
        (Value::Float(value), Dtype::Bf16) => bf16::from_f32(value as f32).to_bits().into(),
        (Value::Float(value), Dtype::Fp16) => f16::from_f32(value as f32).to_bits().into(),
        (Value::Float(value), Dtype::Fp32) => (value as f32).to_bits().into(),
        (Value::Float(value), _) => value.to_bits(),
    };
    bits.to_le_bytes()[..dtype.size()].into()
}

/// In rank order. Below fp64 the accumulator is an f32.
fn reference(reduction: Reduction, dtype: Dtype, terms: &[&[u8]]) -> Vec<u8> {
    use {Reduction::*, Value::*};
    let held = |value: f64| if dtype == Dtype::Fp64 { value } else { (value as f32).into() };
    let combine = |a, b| match (a, b, reduction) {
        (Float(a), Float(b), Sum | Avg) => Float(held(a + b)),
        (Float(a), Float(b), Prod) => Float(held(a * b)),
        (Float(a), Float(b), _) if a.is_nan() || b.is_nan() => Float(f64::NAN),
        (Float(a), Float(b), _) => {
            Float(if a.total_cmp(&b).is_lt() == (reduction == Min) { a } else { b })
        }
        (Integer(a), Integer(b), Sum | Avg) => Integer(a + b),
        (Integer(a), Integer(b), Prod) => Integer(a.wrapping_mul(b)),
        (Integer(a), Integer(b), _) => Integer(if reduction == Min { a.min(b) } else { a.max(b) }),
        _ => unreachable!("one type has one kind of value"),
    };
    let total = terms.iter().map(|term| decode(dtype, term)).reduce(combine).unwrap();
    let divisor = if reduction == Avg { terms.len() } else { 1 };
    let result = match (total, decode(dtype, &encode(dtype, total))) {
        (Float(total), _) => Float(held(total / divisor as f64)),
        (_, Integer(wrapped)) => Integer(wrapped / divisor as i128),
        _ => unreachable!("one type has one kind of value"),
    };
    encode(dtype, result)
}

#[derive(Clone, Copy, Debug)]
struct Case {
    operation: Operation,
    method: Method,
    reduction: Reduction,
    dtype: Dtype,
    is_symmetric: bool,
    in_place: bool,
    /// In elements.
    skew: usize,
    count: usize,
    seed: u64,
}

impl Case {
    fn of(operation: Operation, reduction: Reduction, dtype: Dtype) -> Self {
        let (method, is_symmetric, in_place) = (Method::Auto, false, false);
        Self {
            operation,
            method,
            reduction,
            dtype,
            is_symmetric,
            in_place,
            skew: 0,
            count: 1021,
            seed: 0,
        }
    }

    /// Any bits, and many extreme ones. But where the order of a float's terms is not fixed, values
    /// that every order gets exactly right.
    fn input(self, rank: usize, ranks: usize, elements: usize, is_ordered: bool) -> Vec<u8> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed * 100 + rank as u64);
        let (dtype, top) = (self.dtype, 1 << (8 * self.dtype.size() - 1));
        let element = |_| match self.reduction {
            Reduction::Sum | Reduction::Avg if dtype.is_float() && !is_ordered => {
                encode(dtype, Value::Float(f64::from(random.random_range(-1..=1) * ranks as i32)))
            }
            Reduction::Prod if dtype.is_float() && !is_ordered => {
                encode(dtype, Value::Float(*[-1.0, 1.0, 1.0, 2.0].choose(&mut random).unwrap()))
            }
            _ => {
                let any = [
                    -1,
                    0,
                    top,
                    top - 1,
                    random.random::<u64>().into(),
                    random.random::<u64>().into(),
                ];
                encode(
                    dtype,
                    Value::Integer(
                        any[random.random_range(if self.seed.is_multiple_of(2) {
                            0..6
                        } else {
                            4..6
                        })],
                    ),
                )
            }
        };
        (0..elements).flat_map(element).collect()
    }

    fn check(self, rank: &Rank) {
        let Rank { number, world, communicator, stream, .. } = rank;
        let (ranks, size, bytes) =
            (world.size(), self.dtype.size(), self.count * self.dtype.size());
        let slices = if self.operation == Operation::ReduceScatter { ranks } else { 1 };
        let room = (slices * bytes + 64).next_multiple_of(16);
        let (symmetric, ordinary) =
            (world.alloc::<u8>(2 * room).unwrap(), rank.runtime.alloc::<u8>(2 * room).unwrap());
        let pool = if self.is_symmetric { symmetric.as_slice() } else { ordinary.as_slice() };
        let input = pool.slice(self.skew * size..).unwrap().slice(..slices * bytes).unwrap();
        let own = if slices > 1 { number * bytes } else { 0 };
        let start = self.skew * size + if self.in_place { own } else { room };
        let output = pool.slice(start..start + bytes).unwrap();

        let is_ordered =
            world.shape().0 == 1 && (self.method.is_ordered() || self.method == Method::Auto);
        let inputs: Vec<_> =
            (0..ranks).map(|r| self.input(r, ranks, slices * self.count, is_ordered)).collect();
        stream.fill(pool, 0x5a).unwrap();
        stream.upload(input, &inputs[*number]).unwrap();
        let mut expected = stream.download(pool).unwrap();
        let root = self.seed as usize % ranks;
        if self.operation != Operation::Reduce || root == *number {
            for at in (0..bytes).step_by(size) {
                let terms: Vec<_> = inputs.iter().map(|input| &input[own + at..][..size]).collect();
                expected[start + at..][..size].copy_from_slice(&reference(
                    self.reduction,
                    self.dtype,
                    &terms,
                ));
            }
        }

        let [input, output] =
            [input, output].map(|own: DeviceSlice<u8>| own.typed(self.dtype).unwrap());
        match self.operation {
            Operation::Reduce => communicator.reduce(input, output, root, self.reduction, stream),
            Operation::ReduceScatter => {
                communicator.reduce_scatter_with(input, output, self.reduction, stream)
            }
            _ => {
                let call =
                    AllReduce::new(input, output).reduction(self.reduction).method(self.method);
                communicator.all_reduce(&call, stream).map(drop)
            }
        }
        .unwrap();
        communicator.synchronize(stream).unwrap();
        let found = stream.download(pool).unwrap();
        let wrong = found.iter().zip(&expected).position(|(found, expected)| found != expected);
        // Together, so that no rank is left waiting for one that has failed.
        let wrong = world.host_all_gather(wrong).unwrap();
        assert!(wrong.iter().all(Option::is_none), "{self:?} on {:?}: {wrong:?}", world.shape());
        symmetric.free().unwrap();
    }
}

const SHAPES: [(usize, usize); 10] =
    [(1, 3), (2, 1), (1, 2), (2, 4), (1, 1), (1, 16), (3, 1), (1, 5), (4, 4), (1, 8)];

/// Each seed is one kernel. The first 50 are every reduction of every type, and 1,500 are those
/// in each of the three collectives and ten shapes.
#[test]
fn campaign_of_reductions_and_types_matches_the_reference() {
    for seed in campaign_seeds(0..20) {
        let n = seed as usize;
        let dtype = Dtype::EVERY[n % 10];
        let reduction = Reduction::ALL[(n + n / 10) % 5];
        let operation = [Operation::AllReduce, Operation::ReduceScatter, Operation::Reduce][n % 3];
        let (domains, size) = SHAPES[(n + 3 * (n / 10 % 15) + n / 150) % 10];
        job(domains * size, simulator().domain_size(size), |rank| {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            // Whole vectors in the heap, or anything elsewhere.
            let is_symmetric = random.random();
            for (count, turn) in [0, 1, 1021, 20_000 / size].into_iter().zip(0..) {
                let (count, skew) =
                    if is_symmetric { (count.next_multiple_of(16), 0) } else { (count, turn) };
                let (in_place, seed) = (random.random(), 4 * seed + turn as u64);
                let case = Case::of(operation, reduction, dtype);
                Case { is_symmetric, in_place, skew, count, seed, ..case }.check(rank);
            }
        });
    }
}

#[test]
fn every_method_does_another_reduction_or_says_why_not() {
    let others = [
        (Reduction::Max, Dtype::Bf16),
        (Reduction::Sum, Dtype::Int32),
        (Reduction::Avg, Dtype::Fp16),
        (Reduction::Min, Dtype::Fp64),
    ];
    job(3, simulator(), |rank| {
        let data = rank.runtime.alloc::<u8>(8).unwrap();
        let mut refused = Vec::new();
        for (method, turn) in Method::all().zip(0..) {
            let is_able =
                |&(reduction, dtype): &(Reduction, Dtype)| {
                    let call = AllReduce::in_place(data.as_slice().typed(dtype).unwrap());
                    match rank.communicator.supports(&call.method(method).reduction(reduction)) {
                        Err(Error::Unsupported(why)) => {
                            assert!(why.starts_with(&format!(
                                "{method} cannot do {reduction} of {dtype}: "
                            )));
                            refused.push(method);
                            false
                        }
                        plan => plan.unwrap().reduction() == reduction,
                    }
                };
            let able: Vec<_> = others.into_iter().filter(is_able).collect();
            if let Some(&(reduction, dtype)) = able.iter().cycle().nth(turn) {
                let case = Case::of(Operation::AllReduce, reduction, dtype);
                // The second takes the fast path, where there is one.
                Case { method, is_symmetric: true, ..case }.check(rank);
                Case { method, is_symmetric: true, count: 64, ..case }.check(rank);
            }
        }
        // Flag-in-data lacks two of them, the switch all four, and the trees one.
        assert_eq!(refused.len(), 4 * 2 + 2 * 4 + 1, "{refused:?}");
    });
}

#[test]
fn an_average_of_the_largest_f16_does_not_overflow_on_its_way() {
    job(4, simulator().domain_size(2), |Rank { runtime, communicator, stream, .. }| {
        let data = runtime.alloc::<f16>(9).unwrap();
        stream.upload(&data, &[f16::MAX; 9]).unwrap();
        communicator
            .all_reduce(&AllReduce::in_place(&data).reduction(Reduction::Avg), stream)
            .unwrap();
        assert_eq!(stream.download(&data).unwrap(), [f16::MAX; 9]);
    });
}

#[test]
fn an_epilogue_follows_only_a_sum_of_floats() {
    job(1, simulator(), |Rank { runtime, communicator, .. }| {
        let buffers = [0; 4].map(|_| runtime.alloc::<f32>(8).unwrap());
        for (reduction, dtype) in [(Reduction::Max, Dtype::Fp32), (Reduction::Sum, Dtype::Int32)] {
            let [data, residual, gamma, norm] =
                buffers.each_ref().map(|own| own.as_slice().typed(dtype).unwrap());
            let call =
                AllReduce::in_place(data).epilogue(Epilogue::new(residual, gamma).norm_out(norm));
            let refusal = communicator.supports(&call.reduction(reduction)).unwrap_err();
            assert!(
                refusal.to_string().ends_with(&format!("not {reduction} of {dtype}")),
                "{refusal}"
            );
        }
    });
}
