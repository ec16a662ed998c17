//! Compiling and loading a communicator's kernels, on first use or ahead of it.

use symheap_kernels::{Collective, EpilogueSpec};

use super::{AllReduce, Communicator};
use crate::{
    backend::Function,
    plan::{Plan, Spec},
    types::{Dtype, Method, Pattern, Result},
};

impl Communicator {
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

    /// Compiles and loads the kernels of the barrier, all-gather, and reduce-scatter of `dtypes`.
    /// Collective. Otherwise each is compiled on first use.
    pub fn prepare_collectives(&self, dtypes: &[Dtype]) -> Result<()> {
        let all = Collective::all(dtypes, self.planner.domains > 1);
        self.load_together(Ok(all.into_iter().map(Spec::Collective).collect()))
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
