//! Queueing all-reduces and their epilogues.

use symheap_kernels::{
    EpilogueSpec,
    abi::{AloneArgs, EPILOGUE_SHARED_BYTES, EpilogueArgs, FusedTail, VECTOR_BYTES, WARP_LANES},
};

use super::{
    Communicator, Conduct,
    call_log::Label,
    launch::{IS_PROFILED, Launch, Spec},
};
use crate::{
    AllReduce, DeviceSlice, Dtype, Epilogue, Error, LaunchShape, Method, Pattern, Plan, Result,
    Stream,
    backend::Function,
    plan::{Fusion, Grid, Request},
};

/// A block of an epilogue alone takes as many short rows as make this many pieces.
const ALONE_PIECES: u32 = 32;
/// Three such blocks fit on an SM, and so overlap each other's steps.
const ALONE_THREADS: u32 = 320;

impl Communicator {
    /// How `call` would run, or why it would not. Local, and the same on all ranks.
    pub fn supports(&self, call: &AllReduce<'_>) -> Result<Plan> {
        self.planner.plan(&call.request(&self.group)?)
    }

    /// Compiles and loads every kernel that plain sums by `methods` may need for `dtypes`. Collective.
    ///
    /// Otherwise a call compiles its kernel on first use, while its peers wait.
    pub fn prepare(&self, methods: &[Method], dtypes: &[Dtype]) -> Result<()> {
        self.prepare_patterns(methods, dtypes, &[Pattern::AllReduce])
    }

    /// The same for `patterns`, with `fp32_acc` on and operands on 16-byte boundaries.
    pub fn prepare_patterns(
        &self,
        methods: &[Method],
        dtypes: &[Dtype],
        patterns: &[Pattern],
    ) -> Result<()> {
        let list = || {
            let mut specs = Vec::new();
            for (&method, &dtype) in methods.iter().flat_map(|m| dtypes.iter().map(move |d| (m, d)))
            {
                for kernel in self.planner.kernels(method, dtype)? {
                    specs.push(Spec::AllReduce(kernel));
                    for quantizer in patterns.iter().filter_map(|pattern| pattern.quantizer()) {
                        let epilogue = EpilogueSpec { quantizer, ragged: false };
                        specs.push(Spec::Epilogue(epilogue, dtype));
                        specs.extend(kernel.fused(epilogue).map(Spec::AllReduce));
                    }
                }
            }
            Ok(specs)
        };
        self.load_together(list())
    }

    /// The same for exactly these calls, whatever their options.
    pub fn prepare_calls(&self, calls: &[AllReduce<'_>]) -> Result<()> {
        let specs_of = |call| {
            let plan @ Plan { kernel, fusion, .. } = self.supports(call)?;
            let second = fusion.filter(|_| plan.has_second_kernel());
            let second = second.map(|fusion| Spec::Epilogue(fusion.spec, kernel.dtype));
            Ok([Some(Spec::AllReduce(kernel)), second])
        };
        let specs: Result<Vec<_>> = calls.iter().map(specs_of).collect();
        self.load_together(specs.map(|specs| specs.into_iter().flatten().flatten().collect()))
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

    /// Queues only the epilogue of `call`, whose input already holds the sums. Local. The results
    /// have the bits that the fused call gives.
    pub fn epilogue_alone(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<()> {
        let _open = self.admit(stream)?;
        let (Some(epilogue), Some(Fusion { mut spec, .. })) =
            (&call.epilogue, call.request(&self.group)?.fusion)
        else {
            return Err(Error::invalid("call", "it has no epilogue"));
        };
        let sums = call.input.as_bytes();
        spec.ragged |= !sums.address().is_multiple_of(VECTOR_BYTES as u64);
        let function = self.function(Spec::Epilogue(spec, call.input.dtype()))?;
        self.queue_epilogue(function, epilogue.arguments(call.output), sums, call.conduct, stream)
    }

    pub(super) fn launch(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<Plan> {
        let _open = self.admit(stream)?;
        let request = call.request(&self.group)?;
        let routine @ Routine { plan, function, .. } = self.routine_for(&request)?;
        let _range = IS_PROFILED.then(|| nvtx::range!("symheap::all_reduce {plan}"));
        if let (Some(epilogue), Some(fusion), true) =
            (&call.epilogue, plan.fusion, plan.has_second_kernel())
        {
            let request = Request { method: plan.method(), ..request };
            return self
                .launch_in_parts(call, &request, function, (epilogue, fusion), stream)
                .map(|()| plan);
        }
        let Grid { batch_rows, block_pieces, step_rows, warp_pieces, .. } = plan.grid;
        let tail = call.epilogue.as_ref().map(|epilogue| FusedTail {
            epilogue: EpilogueArgs {
                batch_rows,
                block_pieces,
                step_rows,
                warp_pieces,
                ..epilogue.arguments(call.output)
            },
            statistics: self.planner.layout.statistics,
        });
        let operands = [call.input.as_bytes(), call.output.as_bytes()];
        let launch = Launch {
            tail: bytemuck::cast_slice(tail.as_slice()),
            ..routine.launch(operands, call.conduct)
        };
        let _turn = self.recorder.order.take_turn(stream, 1)?;
        // SAFETY: the plan is for these operands.
        unsafe { self.queue(&launch, stream) }.map(|()| plan)
    }

    fn routine_for(&self, request: &Request) -> Result<Routine> {
        match &mut *self.last_routine.lock() {
            Some((known, routine)) if known == request => Ok(*routine),
            last => {
                let plan = self.planner.plan(request)?;
                let function = self.function(Spec::AllReduce(plan.kernel))?;
                Ok(last.insert((*request, Routine::new(plan, function, request.count))).1)
            }
        }
    }

    /// Sums some rows into the workspace, runs the epilogue on them, and goes on with the next.
    fn launch_in_parts(
        &self,
        call: &AllReduce<'_>,
        request: &Request,
        sum: Function,
        (epilogue, fusion): (&Epilogue<'_>, Fusion),
        stream: &Stream,
    ) -> Result<()> {
        let norm = self.function(Spec::Epilogue(fusion.spec, request.dtype))?;
        let (row, tokens) = (fusion.hidden * request.dtype.size(), request.count / fusion.hidden);
        let rows = self.planner.rows_per_part(request.dtype, fusion.hidden);
        let firsts = (0..tokens.max(1)).step_by(rows);

        let _turn = self.recorder.order.take_turn(stream, firsts.len() as u64)?;
        for first in firsts {
            let end = tokens.min(first + rows);
            let input = call.input.as_bytes().slice(first * row..end * row)?;
            let sums =
                self.workspace.as_slice().slice(self.planner.layout.sums.offset as usize..)?;
            let routine = Routine::new(self.planner.plan_part(request, first)?, sum, request.count);
            // SAFETY: the plan is for this part of the input, which the area for sums holds.
            unsafe { self.queue(&routine.launch([input, sums], call.conduct), stream) }?;
            let part = EpilogueArgs {
                first_token: first as u32,
                end_token: end as u32,
                ..epilogue.arguments(call.output)
            };
            self.queue_epilogue(norm, part, sums, call.conduct, stream)?;
        }
        Ok(())
    }

    fn queue_epilogue(
        &self,
        function: Function,
        rows: EpilogueArgs,
        sums: DeviceSlice<'_, u8>,
        conduct: Conduct,
        stream: &Stream,
    ) -> Result<()> {
        let batch_rows = (ALONE_PIECES / rows.row_pieces).max(1);
        let block_pieces = batch_rows * rows.row_pieces;
        let blocks = (rows.end_token - rows.first_token).div_ceil(batch_rows);
        let threads = (block_pieces * WARP_LANES).min(self.planner.max_threads).min(ALONE_THREADS);
        let shape = LaunchShape::new(blocks, threads).shared_bytes(EPILOGUE_SHARED_BYTES);
        let arguments = [AloneArgs {
            epilogue: EpilogueArgs { batch_rows, block_pieces, ..rows },
            sums: sums.address(),
            completes_late: conduct.completes_late.into(),
        }];
        if blocks == 0 {
            return Ok(());
        }
        // Blocks that start early could fill a GPU whose SMs are not divided up, and keep out the
        // peer that the sum before them waits for.
        let conduct = Conduct { pdl: conduct.pdl && !self.competes_for_sms, ..conduct };
        // SAFETY: the epilogue's operands were checked against these rows, which `sums` holds.
        unsafe {
            stream.queue().launch(
                function,
                self.with_pdl(shape, conduct),
                bytemuck::cast_slice(&arguments),
            )
        }
    }
}

/// All of a launch that does not depend on where the operands lie.
#[derive(Clone, Copy)]
pub(super) struct Routine {
    plan: Plan,
    function: Function,
    label: Label,
    fingerprint: u64,
}

impl Routine {
    /// For a call of `count` elements.
    fn new(plan: Plan, function: Function, count: usize) -> Self {
        Self { plan, function, label: Label::of(&plan), fingerprint: plan.fingerprint(count) }
    }

    fn launch<'a>(
        &self,
        [input, output]: [DeviceSlice<'a, u8>; 2],
        conduct: Conduct,
    ) -> Launch<'a> {
        let Self { plan: Plan { grid, direct, .. }, function, label, fingerprint } = *self;
        let operands = [(input, direct[0].is_some()), (output, direct[1].is_some())];
        Launch {
            function,
            grid,
            label,
            fingerprint,
            bytes: input.len(),
            operands,
            tail: &[],
            conduct,
        }
    }
}
