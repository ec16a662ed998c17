//! The one path from a plan's steps to a stream.

use std::{
    fmt,
    sync::{LazyLock, atomic::Ordering},
};

use symheap_kernels::{
    Delivery,
    abi::{EpilogueArgs, ExpertArgs},
};

use super::{
    Communicator, DelayPoint, Epilogue, Tamper, arguments::Arguments, options::LaunchOptions,
    workspace::Workspace,
};
use crate::{
    context::Token,
    memory::{DeviceSlice, Tensor},
    plan::{Call, Planner, Rows, Spec, Step},
    stream::{Access, Stream},
    types::{Error, LaunchShape, Result},
};

/// Profilers that read NVTX ranges announce themselves by this variable.
static IS_PROFILED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());

/// Steps, and all the memory that they can name. They must have been planned for that memory.
pub(super) struct Submission<'a> {
    /// For profilers.
    pub name: fmt::Arguments<'a>,
    pub workspace: &'a Workspace,
    pub steps: &'a [Step],
    pub operands: &'a [DeviceSlice<'a, u8>],
    /// With the tensor that takes the sum plus the residual, which is one of the operands.
    pub epilogue: Option<(&'a Epilogue<'a>, Tensor<'a>)>,
    pub options: LaunchOptions,
}

impl Submission<'_> {
    pub fn epilogue_arguments(&self) -> Result<EpilogueArgs> {
        let arguments = self.epilogue.map(|(epilogue, output)| epilogue.arguments(output));
        arguments.ok_or_else(|| Error::invalid("call", "it has no epilogue"))
    }

    /// The input is the first operand.
    pub fn expert_arguments(&self) -> Result<ExpertArgs> {
        let arguments = self.epilogue.and_then(|(own, _)| own.expert_arguments(self.operands[0]));
        arguments.ok_or_else(|| Error::invalid("call", "it has no MoE finalize"))
    }

    fn tokens(&self) -> impl Iterator<Item = &Token> {
        let of_epilogue = self.epilogue.into_iter().flat_map(|(epilogue, _)| epilogue.memory());
        let memory = self.operands.iter().copied().chain(of_epilogue.flatten());
        memory.filter_map(|view| view.origin.token())
    }
}

impl Communicator {
    /// Admits the steps, orders them after the communicator's earlier calls, counts them for the
    /// watchdog, takes the tokens of their memory, and queues them.
    pub(super) fn submit(&self, submission: &Submission<'_>, stream: &Stream) -> Result<()> {
        let access = self.admit(stream)?;
        let _range = IS_PROFILED.then(|| nvtx::range!("symheap::{}", submission.name));
        let steps = submission.steps;
        // A kernel that fails to compile must leave nothing queued or counted.
        steps.iter().filter_map(Step::kernel).try_for_each(|spec| self.function(spec).map(drop))?;

        let calls = steps.iter().filter(|step| matches!(step, Step::Call(_))).count() as u64;
        let meets_peers = calls > 0 || steps.iter().any(|own| matches!(own, Step::Transfer { .. }));
        let _turn =
            meets_peers.then(|| self.recorder.order.take_turn(&access, calls)).transpose()?;
        let of_peers = [&self.token, &submission.workspace.memory.token];
        access.keep(submission.tokens().chain(of_peers.into_iter().filter(|_| meets_peers)));
        steps.iter().try_for_each(|step| self.queue(step, submission, &access))
    }

    /// For the calls that have neither an epilogue nor options of their own.
    pub(super) fn plan_and_submit(
        &self,
        name: &str,
        operands: &[DeviceSlice<'_, u8>],
        stream: &Stream,
        plan: impl Fn(&Planner) -> Result<Vec<Step>>,
    ) -> Result<()> {
        let (workspace, steps) = self.plan_in_workspace(stream, plan)?;
        let pdl = self.pdl && Step::are_kernels(&steps);
        let (name, options) = (format_args!("{name}"), LaunchOptions { pdl, ..Default::default() });
        let submission =
            Submission { name, workspace, steps: &steps, operands, epilogue: None, options };
        self.submit(&submission, stream)
    }

    /// Makes later work on `stream` wait for the communicator's calls so far, on any stream.
    pub(super) fn follow_earlier_calls(&self, stream: &Stream) -> Result<()> {
        self.recorder.order.take_turn(&self.admit(stream)?, 0).map(drop)
    }

    fn admit<'s>(&self, stream: &'s Stream) -> Result<Access<'s>> {
        stream.check_owner(self.group.context())?;
        let access = stream.access()?;
        self.poll_error().map_or(Ok(access), Err)
    }

    fn queue(&self, step: &Step, of: &Submission<'_>, access: &Access<'_>) -> Result<()> {
        match *step {
            Step::Call(ref call) => self.queue_call(call, of, access),
            Step::Rows(ref rows) if rows.tokens.is_empty() => Ok(()),
            Step::Rows(ref rows @ Rows { spec, shape, .. }) => {
                let mut arguments = Arguments::new();
                self.write_rows(&mut arguments, rows, of)?;
                // Blocks that start early could fill a GPU whose SMs are not divided up, and keep
                // out the peer that the sum before them waits for.
                let pdl = of.options.pdl && !self.competes_for_sms;
                self.launch(spec, LaunchShape { pdl, ..shape }, &arguments, access)
            }
            Step::Transfer { shape, ref messages, counted } => {
                let tamper = self.take_tamper();
                match tamper {
                    Some(Tamper::Skip) => return Ok(()),
                    Some(Tamper::Delay(_, duration)) => access.stream.sleep(duration)?,
                    _ => {}
                }
                let mut arguments = Arguments::new();
                self.write_transfer(&mut arguments, messages, counted, of, tamper)?;
                let shape = LaunchShape { pdl: of.options.pdl, ..shape };
                self.launch(Spec::Delivery(Delivery::Transfer), shape, &arguments, access)
            }
            Step::Clear(place) if place.bytes == 0 => Ok(()),
            Step::Clear(place) => {
                let view = self.view(place, of)?;
                // SAFETY: the place is this long and kept.
                unsafe { access.queue().fill(view.address(), 0, view.len()) }
            }
            Step::Copy { from, to, peer } => {
                let (from, to) = (self.view(from, of)?, self.peer_address(to, peer, of)?);
                if to == from.address() {
                    return Ok(());
                }
                // SAFETY: both places are this long and kept, and only this rank writes the target.
                unsafe { access.queue().copy(to, from.address(), from.len()) }
            }
        }
    }

    fn queue_call(&self, call: &Call, of: &Submission<'_>, access: &Access<'_>) -> Result<()> {
        let (mut options, mut arguments) = (of.options, Arguments::new());
        let tamper = self.take_tamper();
        if let Some(Tamper::Delay(point, duration)) = tamper {
            options.delay = Some((point, duration));
        }
        self.write_call(&mut arguments, call, of, options, tamper)?;
        if let Some((DelayPoint::Launch, duration)) = options.delay {
            access.stream.sleep(duration)?;
        }
        if call.spec.uses_multicast() {
            self.has_used_multicast.store(true, Ordering::Relaxed);
        }
        let shape = LaunchShape { pdl: options.pdl, ..call.grid.shape };
        self.launch(call.spec, shape, &arguments, access)
    }

    fn take_tamper(&self) -> Option<Tamper> {
        if cfg!(feature = "testing") { self.tamper.lock().take() } else { None }
    }

    fn launch(
        &self,
        spec: Spec,
        shape: LaunchShape,
        arguments: &Arguments,
        access: &Access<'_>,
    ) -> Result<()> {
        let function = self.function(spec)?;
        let shape = LaunchShape { pdl: shape.pdl && self.first.planner.sm >= 90, ..shape };
        debug_assert_eq!(size_of_val(arguments.words()), function.argument_bytes);
        // SAFETY: the kernel stays within its step's places, which are in bounds and kept. Peers
        // that disagree about them never get past the kernel's barrier.
        unsafe { access.queue().launch(function, shape, arguments.words()) }
    }
}
