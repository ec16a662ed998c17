//! The copy floor: all ranks copy their message at once. No collective can move fewer bytes.

use symheap::{DeviceSlice, Kernel, KernelArgs, LaunchShape, Result};

use crate::{
    oracle::{collective::Kind, trial::Trial},
    support::{context::Rank, failure::Outcome},
    timing::{measure::Bench, timer::Timing},
};

const VECTOR_BYTES: usize = 16;
const THREADS: u32 = 512;

pub struct CopyFloor<'a> {
    rank: &'a Rank,
    kernel: Kernel,
}

impl<'a> CopyFloor<'a> {
    /// Collective.
    pub fn new(rank: &'a Rank) -> Result<Self> {
        let world = rank.communicator.group();
        let kernel =
            world.vote("prepare the copy", world.kernel(include_str!("copy.cu"), "copy"))?;
        Ok(Self { rank, kernel })
    }

    /// The faster of the driver's copy and a kernel's, so that the floor flatters nobody.
    pub fn time(&self, bench: &Bench, trials: &[Trial]) -> Outcome<Timing> {
        let (stream, Bench { oracle, timer, repeats }) = (&self.rank.stream, bench);
        let by_driver = timer.time(oracle, "copy by the driver", *repeats, trials, |t| {
            let [to, from] = ends_of(t)?;
            stream.copy(to, from)
        })?;
        if !ends_of(&trials[0])?[0].len().is_multiple_of(VECTOR_BYTES) {
            return Ok(by_driver);
        }
        let by_kernel =
            timer.time(oracle, "copy by a kernel", *repeats, trials, |trial| self.launch(trial))?;
        Ok(if by_kernel.median < by_driver.median { by_kernel } else { by_driver })
    }

    fn launch(&self, trial: &Trial) -> Result<()> {
        let [to, from] = ends_of(trial)?;
        let vectors = (from.len() / VECTOR_BYTES) as u64;
        let max_blocks = self.rank.communicator.max_blocks();
        let blocks = vectors.div_ceil(THREADS.into()).clamp(1, max_blocks.into()) as u32;
        let mut shape = LaunchShape::new(blocks, THREADS);
        shape.pdl = self.rank.runtime.topology().ranks().iter().all(|rank| rank.device.sm >= 90);
        let arguments = KernelArgs::new().pointer(to).pointer(from).value(vectors);
        // SAFETY: the arguments are `CopyArgs`, and both operands are aligned and this long.
        unsafe { self.kernel.launch(&self.rank.stream, shape, &arguments) }
    }
}

/// Where the floor's copy goes, and where it comes from. Where a rank needs to read or else to write
/// only a small part of the message, that is one half of the message and the other.
fn ends_of<'a>(trial: &Trial<'a>) -> Result<[DeviceSlice<'a, u8>; 2]> {
    let message = match trial.collective.kind {
        Kind::AllGather | Kind::Broadcast => trial.output.as_bytes(),
        Kind::ReduceScatter | Kind::Reduce => trial.input.as_bytes(),
        _ => return Ok([trial.output.as_bytes(), trial.input.as_bytes()]),
    };
    let half = message.len() / 2;
    Ok([message.slice(half..2 * half)?, message.slice(..half)?])
}
