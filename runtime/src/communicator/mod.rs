//! Communicators: request -> plan -> launch.

mod builder;
mod call_log;
mod health;
mod ledger;
mod rails;
mod recorder;
mod registrar;
mod tuned;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

pub use builder::CommunicatorBuilder;
use call_log::Label;
use parking_lot::Mutex;
use rails::Rails;
use recorder::Recorder;
use registrar::Registrar;
use symheap_kernels::{
    KernelSpec,
    abi::{CallArgs, MAX_DOMAIN_RANKS, Phase, Watch},
};
pub use tuned::RuleSource;

use crate::{
    AllReduce, DelayPoint, Dtype, Group, LaunchShape, Machine, Method, Plan, Result, Stream,
    SymmetricBuffer, backend::Function, memory::Origin, plan::Planner,
};

const HEAD_WORDS: usize = size_of::<CallArgs>() / size_of::<u64>();
/// `CallArgs`, then its three windows.
const MAX_ARGUMENT_WORDS: usize = HEAD_WORDS + 3 * (1 + MAX_DOMAIN_RANKS);

/// Profilers that read NVTX ranges announce themselves by this variable.
static IS_PROFILED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());

/// Runs collectives over a group, in a workspace of fixed size.
///
/// All members must make the same calls in the same order. Calls run one after another, even when
/// they are queued on different streams; separate communicators run concurrently.
///
/// Dropping it waits for nobody, and so leaves the workspace taken until the runtime is destroyed.
pub struct Communicator {
    group: Group,
    planner: Planner,
    workspace: SymmetricBuffer<u8>,
    recorder: Arc<Recorder>,
    rails: Rails,
    is_watched: bool,
    kernels: Mutex<HashMap<KernelSpec, Function>>,
    machine: Machine,
    rule_source: RuleSource,
    registrar: Registrar,
}

impl Communicator {
    /// The ranks that take part.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The largest grid that is sure to be resident at once, on every member.
    pub fn max_blocks(&self) -> u32 {
        self.planner.max_blocks
    }

    /// The key under which a [`Tuning`](crate::Tuning) holds rules for this communicator.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Where the rules of `auto` came from.
    pub fn rule_source(&self) -> &RuleSource {
        &self.rule_source
    }

    /// What `auto` does, by ascending size: the largest message of each range, and its plan.
    pub fn auto_plans(&self, dtype: Dtype, symmetric: bool) -> Result<Vec<(usize, Plan)>> {
        self.planner.auto_plans(dtype, symmetric)
    }

    /// How `call` would run, or why it would not. Local, and the same on all ranks.
    pub fn supports(&self, call: &AllReduce<'_>) -> Result<Plan> {
        self.planner.plan(&call.request(&self.group)?)
    }

    /// Why `method` cannot run here, whatever the operands; nothing if it can.
    pub fn why_unsupported(&self, method: Method) -> Option<String> {
        self.planner.kernels(method, Dtype::Bf16).err().map(|reason| reason.to_string())
    }

    /// Compiles and loads every kernel that `methods` may need for `dtypes`. Collective.
    ///
    /// Otherwise a call compiles its kernel on first use, while its peers' deadlines run.
    pub fn prepare(&self, methods: &[Method], dtypes: &[Dtype]) -> Result<()> {
        let load_all = || {
            let mut specs = Vec::new();
            for (&method, &dtype) in methods.iter().flat_map(|m| dtypes.iter().map(move |d| (m, d)))
            {
                specs.extend(self.planner.kernels(method, dtype)?);
            }
            // Ranks start at different kernels, so that they share the compiling.
            let first = self.group.rank() * specs.len() / self.group.size();
            specs.rotate_left(first);
            specs.iter().try_for_each(|spec| self.function(spec).map(drop))
        };
        self.group.vote("prepare its kernels", load_all())
    }

    /// Queues an all-reduce on `stream`. It waits for nothing and allocates nothing, so it can be
    /// captured in a graph. A call that returns an error queues nothing.
    pub fn all_reduce(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<Plan> {
        if self.registrar.is_active() {
            self.register_and_launch(call, stream)
        } else {
            self.launch(call, stream)
        }
    }

    fn launch(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<Plan> {
        let _open = self.group.context().enter()?;
        stream.check_owner(self.group.context())?;
        self.poll_error().map_or(Ok(()), Err)?;
        let plan = self.supports(call)?;
        let _range = IS_PROFILED.then(|| nvtx::range!("symheap::all_reduce {plan}"));
        let function = self.function(&plan.kernel)?;
        let mut words = [0; MAX_ARGUMENT_WORDS];
        let arguments = self.arguments(call, &plan, &mut words);
        debug_assert_eq!(size_of_val(arguments), function.argument_bytes);

        let _turn = self.recorder.order.take_turn(stream, 1)?;
        if let Some((DelayPoint::Launch, duration)) = call.delay {
            stream.sleep(duration)?;
        }
        let shape = LaunchShape { pdl: call.pdl && self.planner.sm >= 90, ..plan.shape() };
        // SAFETY: the plan keeps the kernel within the workspace and the operands, all of which
        // outlive queued work; peers that disagree about the operands never get past its barrier.
        unsafe { stream.queue().launch(function, shape, arguments) }?;
        Ok(plan)
    }

    /// Waits for all members' devices, then frees the workspace. Collective. Replaying a graph
    /// that used the communicator does nothing afterwards.
    pub fn destroy(self) -> Result<()> {
        self.workspace.free()?;
        self.recorder.poison()?;
        self.registrar.close()
    }

    pub(crate) fn watch(&self) -> Watch {
        self.recorder.watch()
    }

    fn function(&self, spec: &KernelSpec) -> Result<Function> {
        let mut kernels = self.kernels.lock();
        if let Some(&function) = kernels.get(spec) {
            return Ok(function);
        }
        let program = if self.is_watched { spec.program() } else { spec.program().unwatched() };
        let function = self.group.context().load(&program, &spec.name())?;
        kernels.insert(*spec, function);
        Ok(function)
    }

    fn arguments<'w>(
        &self,
        call: &AllReduce<'_>,
        plan: &Plan,
        words: &'w mut [u64; MAX_ARGUMENT_WORDS],
    ) -> &'w [u64] {
        let (delay_phase, delay) = match call.delay {
            Some((DelayPoint::Entry, duration)) => (Phase::Entry, duration),
            Some((DelayPoint::Middle, duration)) => (Phase::Exit, duration),
            _ => (Phase::Entry, Default::default()),
        };
        let (head, windows) = words.split_at_mut(HEAD_WORDS);
        head.copy_from_slice(bytemuck::cast_slice(&[CallArgs {
            watch: self.watch(),
            counters: self.recorder.counters(),
            fingerprint: plan.fingerprint(call.input.count()),
            label: Label::encode(plan, !call.is_skipped),
            input: call.input.as_bytes().address(),
            output: call.output.as_bytes().address(),
            bytes: call.input.as_bytes().len() as u64,
            rank: self.group.domain().rank() as u32,
            rounds: if call.is_skipped { 0 } else { plan.grid.rounds },
            span: plan.grid.span,
            shard: plan.grid.shard,
            scratch: plan.grid.scratch.into(),
            delay_phase: delay_phase as u32,
            delay_us: delay.as_micros().try_into().unwrap_or(u32::MAX),
            drops_signal: call.drops_signal.into(),
            flags: self.planner.layout.flags,
            staging: self.planner.layout.staging,
            inbox: self.planner.layout.inbox,
            rail: self.rails.arguments(plan),
        }]));

        let window_words = 1 + self.planner.ranks;
        let operands = [call.input, call.output].map(|operand| operand.as_bytes().origin);
        let origins = [
            Some(self.workspace.as_slice().origin),
            plan.direct[0].and(Some(operands[0])),
            plan.direct[1].and(Some(operands[1])),
        ];
        for (window, origin) in windows.chunks_mut(window_words).zip(origins) {
            match origin {
                Some(Origin::Symmetric { offset, .. }) => fill(window, self.group.window(offset)),
                Some(Origin::Registered { mapping, offset }) => {
                    fill(
                        &mut window[1..],
                        mapping.addresses.iter().map(|start| start + offset as u64),
                    );
                }
                _ => {}
            }
        }
        &words[..HEAD_WORDS + origins.len() * window_words]
    }
}

fn fill(words: &mut [u64], values: impl Iterator<Item = u64>) {
    words.iter_mut().zip(values).for_each(|(word, value)| *word = value);
}
