use symheap::{Error, KernelArgs, LaunchShape};

use crate::harness::{SHORT_TIMEOUT, job, simulator};

const SOURCE: &str = r#"
#include "symheap.cuh"
using namespace symheap;

struct SumArgs { u32* sums; };
SYMHEAP_KERNEL(block_sum, SumArgs, 96) {
  u32 value = blockIdx.x * 1000 + threadIdx.x;
  for (u32 distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  u32* warps = &shared_memory<u32>();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 95) args.sums[blockIdx.x] = warps[0] + warps[1] + warps[2];
}

struct WaitArgs { Watch watch; u64* flag; };
SYMHEAP_KERNEL(wait_in_vain, WaitArgs, 32) {
  if (wait(args.watch, args.flag, 0, 5)) *args.flag = 99;
}
"#;

#[test]
fn warps_shuffle_and_each_block_has_its_own_shared_memory() {
    job(1, simulator(), |rank| {
        let kernel = rank.world.kernel(SOURCE, "block_sum").unwrap();
        let sums = rank.runtime.alloc::<u32>(2).unwrap();
        let (shape, arguments) =
            (LaunchShape::new(2, 96).shared_bytes(12), KernelArgs::new().pointer(&sums));
        // SAFETY: the first launch is refused; the second matches `SumArgs`.
        unsafe {
            assert!(kernel.launch(&rank.stream, shape, &arguments.clone().value(0u64)).is_err());
            kernel.launch(&rank.stream, shape, &arguments).unwrap();
        }
        assert_eq!(rank.stream.download(&sums).unwrap(), [4560, 100_560]);
    });
}

#[test]
fn a_users_wait_is_bounded_too() {
    job(1, simulator().timeout(SHORT_TIMEOUT), |rank| {
        let kernel = rank.world.kernel(SOURCE, "wait_in_vain").unwrap();
        let flag = rank.runtime.alloc::<u64>(1).unwrap();
        rank.stream.upload(&flag, &[4]).unwrap();
        let arguments = KernelArgs::new().watch(&rank.communicator).pointer(&flag);
        // SAFETY: the arguments match `WaitArgs`.
        unsafe { kernel.launch(&rank.stream, LaunchShape::new(1, 32), &arguments) }.unwrap();
        let Err(Error::Timeout(wait)) = rank.communicator.synchronize(&rank.stream) else {
            panic!()
        };
        assert_eq!((wait.call, wait.expected, wait.seen), (None, 5, 4));
        assert_eq!(rank.stream.download(&flag).unwrap(), [4]);
    });
}

#[test]
fn source_that_does_not_compile_gives_the_compilers_message() {
    job(1, simulator(), |rank| {
        let error = rank.world.kernel("int x = undeclared_name;", "nothing").err().unwrap();
        assert!(error.to_string().contains("undeclared_name"), "{error}");
    });
}
