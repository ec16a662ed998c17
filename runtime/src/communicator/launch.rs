//! What all collectives share: loading a kernel, filling in its arguments, and queueing it.

use std::{sync::LazyLock, time::Duration};

use parking_lot::RwLockReadGuard;
use symheap_kernels::{
    Collective, EpilogueSpec, KernelSpec,
    abi::{BatchTail, CallArgs, MAX_DOMAIN_RANKS, Phase},
};

use super::{Communicator, call_log::Label};
use crate::{
    DelayPoint, DeviceSlice, Dtype, LaunchShape, Result, Stream, backend::Function, memory::Origin,
    plan::Grid,
};

const HEAD_WORDS: usize = size_of::<CallArgs>() / size_of::<u64>();
const MAX_TAIL_WORDS: usize = size_of::<BatchTail>() / size_of::<u64>();
/// `CallArgs`, its three windows, and what the kernel takes besides.
const MAX_ARGUMENT_WORDS: usize = HEAD_WORDS + 3 * (1 + MAX_DOMAIN_RANKS) + MAX_TAIL_WORDS;

/// Profilers that read NVTX ranges announce themselves by this variable.
pub(super) static IS_PROFILED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());

/// Any of the library's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Spec {
    AllReduce(KernelSpec),
    Epilogue(EpilogueSpec, Dtype),
    Collective(Collective),
}

/// How one rank makes a call. Ranks need not agree on it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Conduct {
    pub pdl: bool,
    pub completes_late: bool,
    pub delay: Option<(DelayPoint, Duration)>,
}

/// A planted fault, which only the `testing` feature can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "testing"), expect(dead_code))]
pub enum Tamper {
    /// The call uses up its number and does nothing else.
    Skip,
    /// It omits one signal to one peer.
    DropSignal,
    /// It is late.
    Delay(DelayPoint, Duration),
}

/// One launch of a kernel that takes `CallArgs`.
pub(super) struct Launch<'a> {
    pub function: Function,
    pub grid: Grid,
    pub label: Label,
    pub fingerprint: u64,
    pub bytes: usize,
    /// The input and the output, and whether peers reach each directly.
    pub operands: [(DeviceSlice<'a, u8>, bool); 2],
    /// What follows `CallArgs` in the kernel's struct.
    pub tail: &'a [u64],
    pub conduct: Conduct,
}

impl Communicator {
    /// Fails unless a call can be queued on `stream`. Hold the guard until it is.
    pub(super) fn admit(&self, stream: &Stream) -> Result<RwLockReadGuard<'_, bool>> {
        let open = self.group.context().enter()?;
        stream.check_owner(self.group.context())?;
        self.poll_error().map_or(Ok(open), Err)
    }

    pub(super) fn function(&self, spec: Spec) -> Result<Function> {
        let mut kernels = self.kernels.lock();
        if let Some(&function) = kernels.get(&spec) {
            return Ok(function);
        }
        let program = match spec {
            Spec::AllReduce(spec) => spec.program(),
            Spec::Epilogue(spec, dtype) => spec.program(dtype),
            Spec::Collective(own) => own.program(self.planner.ranks, self.planner.domains > 1),
        };
        let program = if self.is_watched { program } else { program.unwatched() };
        let function = self.group.context().load(&program, &program.name)?;
        kernels.insert(spec, function);
        Ok(function)
    }

    /// Collective.
    pub(super) fn load_together(&self, specs: Result<Vec<Spec>>) -> Result<()> {
        let load_all = |mut specs: Vec<Spec>| {
            // Ranks start at different kernels, so that they share the compiling.
            let first = self.group.rank() * specs.len() / self.group.size();
            specs.rotate_left(first);
            specs.into_iter().try_for_each(|spec| self.function(spec).map(drop))
        };
        self.group.vote("prepare its kernels", specs.and_then(load_all))
    }

    pub(super) fn with_pdl(&self, shape: LaunchShape, conduct: Conduct) -> LaunchShape {
        LaunchShape { pdl: conduct.pdl && self.planner.sm >= 90, ..shape }
    }

    /// # Safety
    /// The caller must hold the stream's turn, and the grid must keep the kernel within the
    /// workspace and the operands.
    pub(super) unsafe fn queue(&self, launch: &Launch<'_>, stream: &Stream) -> Result<()> {
        let (mut words, mut conduct) = ([0; MAX_ARGUMENT_WORDS], launch.conduct);
        let tamper = self.take_tamper();
        if let Some(Tamper::Delay(point, duration)) = tamper {
            conduct.delay = Some((point, duration));
        }
        let arguments = self.arguments(&Launch { conduct, ..*launch }, tamper, &mut words);
        debug_assert_eq!(size_of_val(arguments), launch.function.argument_bytes);
        if let Some((DelayPoint::Launch, duration)) = conduct.delay {
            stream.sleep(duration)?;
        }
        let shape = self.with_pdl(launch.grid.shape, launch.conduct);
        // SAFETY: the caller's promise. The workspace and the operands outlive queued work, and
        // peers that disagree about the operands never get past the kernel's barrier.
        unsafe { stream.queue().launch(launch.function, shape, arguments) }
    }

    fn take_tamper(&self) -> Option<Tamper> {
        if cfg!(feature = "testing") { self.tamper.lock().take() } else { None }
    }

    fn arguments<'w>(
        &self,
        launch: &Launch<'_>,
        tamper: Option<Tamper>,
        words: &'w mut [u64; MAX_ARGUMENT_WORDS],
    ) -> &'w [u64] {
        let Launch { grid, label, operands: [input, output], conduct, .. } = *launch;
        let is_skipped = tamper == Some(Tamper::Skip);
        let (delay_phase, delay) = match conduct.delay {
            Some((DelayPoint::Entry, duration)) => (Phase::Entry, duration),
            Some((DelayPoint::Middle, duration)) => (Phase::Exit, duration),
            _ => (Phase::Entry, Duration::ZERO),
        };
        let is_registered = |(memory, is_reached): (DeviceSlice<'_, u8>, bool)| {
            is_reached && matches!(memory.origin, Origin::Registered { .. })
        };
        let (head, windows) = words.split_at_mut(HEAD_WORDS);
        head.copy_from_slice(bytemuck::cast_slice(&[CallArgs {
            watch: self.watch(),
            counters: self.recorder.counters(),
            fingerprint: launch.fingerprint,
            label: Label { operation: label.operation.filter(|_| !is_skipped), ..label }.encode(),
            input: input.0.address(),
            output: output.0.address(),
            bytes: launch.bytes as u64,
            rank: self.group.domain().rank() as u32,
            rounds: if is_skipped { 0 } else { grid.rounds },
            span: grid.span,
            shard: grid.shard,
            scratch: grid.scratch.into(),
            delay_phase: delay_phase as u32,
            delay_us: delay.as_micros().try_into().unwrap_or(u32::MAX),
            drops_signal: (tamper == Some(Tamper::DropSignal)).into(),
            completes_late: conduct.completes_late.into(),
            is_registered: [input, output].into_iter().any(is_registered).into(),
            flags: self.planner.layout.flags,
            staging: self.planner.layout.staging,
            inbox: self.planner.layout.inbox,
            rail: self.rails.arguments(label.rail, &grid),
        }]));

        let window_words = 1 + self.planner.ranks;
        let reached = [(self.workspace.as_slice(), true), input, output];
        for (window, (memory, is_reached)) in windows.chunks_mut(window_words).zip(reached) {
            match memory.origin {
                Origin::Symmetric { offset, .. } if is_reached => {
                    fill(window, self.group.window(offset))
                }
                Origin::Registered { mapping, offset } if is_reached => {
                    fill(
                        &mut window[1..],
                        mapping.addresses.iter().map(|start| start + offset as u64),
                    );
                }
                _ => {}
            }
        }
        let end = HEAD_WORDS + reached.len() * window_words;
        words[end..][..launch.tail.len()].copy_from_slice(launch.tail);
        &words[..end + launch.tail.len()]
    }
}

fn fill(words: &mut [u64], values: impl Iterator<Item = u64>) {
    words.iter_mut().zip(values).for_each(|(word, value)| *word = value);
}
