//! Compiling and loading a communicator's kernels, on first use or ahead of it.

use symheap_kernels::{Collective, Delivery, EpilogueSpec, RowKernel};

use super::{AllReduce, Communicator};
use crate::{
    backend::Function,
    plan::{Spec, Step},
    types::{Dtype, Method, Operation, Pattern, Reduction, Result},
};

impl Communicator {
    /// Compiles and loads every kernel that plain sums by `methods` may need for `dtypes`. Collective.
    ///
    /// Otherwise a call compiles its kernel on first use, while its peers wait.
    pub fn prepare(&self, methods: &[Method], dtypes: &[Dtype]) -> Result<()> {
        self.prepare_patterns(methods, dtypes, &[Pattern::AllReduce])
    }

    /// The same for `patterns`, with `fp32_acc` on, operands on 16-byte boundaries and a whole residual.
    pub fn prepare_patterns(
        &self,
        methods: &[Method],
        dtypes: &[Dtype],
        patterns: &[Pattern],
    ) -> Result<()> {
        let sum = |kernel| Spec::AllReduce(kernel, Reduction::Sum);
        let list = || {
            let mut specs = Vec::new();
            for (&method, &dtype) in methods.iter().flat_map(|m| dtypes.iter().map(move |d| (m, d)))
            {
                for kernel in self.first.planner.kernels(method, Reduction::Sum, dtype)? {
                    specs.push(sum(kernel));
                    for &pattern in patterns {
                        let Some(quantizer) = pattern.quantizer() else { continue };
                        let epilogue = EpilogueSpec { quantizer, ragged: false };
                        specs.push(Spec::Rows(RowKernel::Epilogue, epilogue, dtype));
                        if pattern == Pattern::MoeNorm {
                            specs.push(Spec::Rows(RowKernel::Experts, epilogue, dtype));
                        }
                        specs.extend(kernel.fused(epilogue).map(|own| Spec::fused(own, pattern)));
                    }
                }
            }
            Ok(specs)
        };
        self.load_together(list())
    }

    /// The same for exactly these calls, whatever their options.
    pub fn prepare_calls(&self, calls: &[AllReduce<'_>]) -> Result<()> {
        let steps: Result<Vec<_>> = calls.iter().map(|call| self.steps_of(call)).collect();
        self.load_together(steps.map(|all| all.iter().flatten().filter_map(Step::kernel).collect()))
    }

    /// Compiles and loads the kernels of the barrier, all-gather, and reduce-scatter of `dtypes`.
    /// Collective. Otherwise each is compiled on first use.
    pub fn prepare_collectives(&self, dtypes: &[Dtype]) -> Result<()> {
        let all = Collective::all(dtypes, self.first.planner.domains > 1);
        self.load_together(Ok(all
            .into_iter()
            .flat_map(|own| self.forms_of(own, Reduction::Sum))
            .collect()))
    }

    /// For operands in the heap, and for others.
    fn forms_of(&self, collective: Collective, reduction: Reduction) -> [Spec; 2] {
        [
            self.first.planner.kernel_in_heap(collective, reduction),
            Spec::Collective(collective, reduction),
        ]
    }

    /// Compiles and loads every kernel that `operation` may need, by `auto` if it has methods.
    /// `reduction` and `dtype` matter only if it reduces. Collective.
    pub fn prepare_operation(
        &self,
        operation: Operation,
        reduction: Reduction,
        dtype: Dtype,
    ) -> Result<()> {
        let crosses = self.first.planner.domains > 1;
        let of_kinds = |kinds: &[Collective], reduction| {
            let usable = kinds.iter().filter(|own| own.description().domains.admits(crosses));
            usable.flat_map(|&own| self.forms_of(own, reduction)).collect()
        };
        let both_ways =
            |of: &dyn Fn(bool) -> Delivery| [true, false].map(of).map(Spec::Delivery).into();
        let transfer = Spec::Delivery(Delivery::Transfer);
        let specs = || {
            Ok(match operation {
                Operation::AllReduce => {
                    (self.first.planner.kernels(Method::Auto, reduction, dtype)?)
                        .into_iter()
                        .map(|kernel| Spec::AllReduce(kernel, reduction))
                        .collect()
                }
                Operation::AllGather => {
                    of_kinds(&[Collective::GatherByPush, Collective::GatherByPull], Reduction::Sum)
                }
                Operation::ReduceScatter => of_kinds(
                    &[Collective::ScatterByPull(dtype), Collective::ScatterByPush(dtype)],
                    reduction,
                ),
                Operation::Barrier => {
                    of_kinds(&[Collective::Barrier, Collective::FlatBarrier], Reduction::Sum)
                }
                Operation::Broadcast => both_ways(&|staged| Delivery::Broadcast { staged }),
                Operation::Reduce => {
                    both_ways(&|staged| Delivery::Reduce { staged, reduction, dtype })
                }
                Operation::AllToAll if !crosses => {
                    both_ways(&|staged| Delivery::AllToAll { staged })
                }
                Operation::AllToAll | Operation::AllToAllV => {
                    vec![Spec::Collective(Collective::Barrier, Reduction::Sum), transfer]
                }
                Operation::Send | Operation::Recv => vec![transfer],
            })
        };
        self.load_together(specs())
    }

    pub(super) fn function(&self, spec: Spec) -> Result<Function> {
        let mut kernels = self.kernels.lock();
        if let Some(&function) = kernels.get(&spec) {
            return Ok(function);
        }
        let (ranks, domains) = (self.first.planner.ranks, self.first.planner.domains);
        let program = match spec {
            Spec::AllReduce(spec, reduction) => spec.program_for(reduction, domains),
            Spec::Pooled(spec, reduction) => spec.program_pooled(reduction, domains),
            Spec::AfterExperts(spec) => spec.program_after_experts(domains),
            Spec::Sharded(spec) => spec.program_sharded(),
            Spec::Rows(kernel, spec, dtype) => spec.program_of(kernel, dtype),
            Spec::Collective(own, reduction) => own.program_for(reduction, ranks, domains),
            Spec::Multicast(own, fabric) => own.program_over(fabric, ranks),
            Spec::Delivery(own) => own.program(ranks, domains),
        };
        let program = if self.is_watched { program } else { program.unwatched() };
        let function = self.group.context().load(&program, &program.name)?;
        kernels.insert(spec, function);
        Ok(function)
    }

    /// Collective.
    fn load_together(&self, specs: Result<Vec<Spec>>) -> Result<()> {
        let load_all = |mut specs: Vec<Spec>| {
            // Ranks start at different kernels, so that they share the compiling.
            let first = self.group.rank() * specs.len() / self.group.size();
            specs.rotate_left(first);
            specs.into_iter().try_for_each(|spec| self.function(spec).map(drop))
        };
        self.group.vote("prepare its kernels", specs.and_then(load_all))
    }
}
