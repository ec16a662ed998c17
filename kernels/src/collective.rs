//! The kernels other than all-reduce: a row of the table, specialised for a group.

use crate::{
    abi::threads_with,
    description::{Description, Usage},
    dtype::Dtype,
    fabric::Fabric,
    program::Program,
    reduction::Reduction,
    table::{COLLECTIVE_REGISTERS, Collective, Delivery},
    template::{Template, scope},
};

impl Collective {
    /// The largest block of any of them.
    pub const MAX_THREADS: u32 = threads_with(COLLECTIVE_REGISTERS);

    /// Those that a group of one domain, or of several, can use.
    pub fn all(dtypes: &[Dtype], across_domains: bool) -> Vec<Self> {
        Self::every(dtypes).filter(|own| own.description().domains.admits(across_domains)).collect()
    }

    /// Its largest block in domains of `ranks`.
    pub fn max_threads(self, ranks: usize) -> u32 {
        self.description().max_threads(ranks)
    }

    /// The kernel for domains of `ranks`, named as the program is. If it reduces, it sums.
    pub fn program(self, ranks: usize, across_domains: bool) -> Program {
        self.program_for(Reduction::Sum, ranks, 1 + usize::from(across_domains))
    }

    /// The same for any `reduction`, among so many `domains`.
    pub fn program_for(self, reduction: Reduction, ranks: usize, domains: usize) -> Program {
        let arithmetic = self.dtype().map(|dtype| (reduction, dtype));
        specialise(&self.description(), arithmetic, Fabric::Unicast, ranks, domains)
    }

    /// The same over any `fabric`, for one that works on the callers' buffers. If it reduces, it sums.
    pub fn program_over(self, fabric: Fabric, ranks: usize) -> Program {
        let arithmetic = self.dtype().map(|dtype| (Reduction::Sum, dtype));
        specialise(&self.description(), arithmetic, fabric, ranks, 1)
    }
}

impl Delivery {
    /// The kernel for `domains` of `ranks` each, named as the program is.
    pub fn program(self, ranks: usize, domains: usize) -> Program {
        let arithmetic = match self {
            Self::Reduce { reduction, dtype, .. } => Some((reduction, dtype)),
            _ => None,
        };
        specialise(&self.description(), arithmetic, Fabric::Unicast, ranks, domains)
    }
}

impl Description {
    /// Its largest block in domains of `ranks`, without staging or an epilogue.
    pub fn max_threads(&self, ranks: usize) -> u32 {
        threads_with((self.registers)(Usage::among(ranks as u64, 1)))
    }
}

fn specialise(
    row: &Description,
    arithmetic: Option<(Reduction, Dtype)>,
    fabric: Fabric,
    ranks: usize,
    domains: usize,
) -> Program {
    let policies = [scope(domains > 1), ("Fabric", format!("{fabric:?}"))];
    let words = || row.function.split(['<', ',', ' ', '>']).filter(|word| !word.is_empty());
    // `scatter_by_pull<T, Fabric>` becomes `scatter_by_pull_bf16_unicast`.
    let spelled = words().map(|word| match (word, arithmetic) {
        ("T", Some((reduction, dtype))) => format!("{dtype}{}", reduction.suffix()),
        _ => policies.iter().find(|own| own.0 == word).map_or(word, |own| &own.1).into(),
    });
    let spelled: Vec<String> = spelled.collect();
    let name = format!("symheap_{}_x{ranks}", spelled.join("_").to_lowercase());
    let mut template = Template {
        name: &name,
        headers: vec![row.header],
        // A header need not know the policies that its function does not take.
        policies: policies.into_iter().filter(|own| words().any(|word| word == own.0)).collect(),
        entry: row.entry,
        function: row.function,
        max_threads: row.max_threads(ranks),
        has_fast_path: false,
    };
    if let Some((reduction, dtype)) = arithmetic {
        reduction.add_to(&mut template, dtype, domains);
    }
    let program = Program::new(&name, &template.fill(), ranks, fabric);
    Program { uses_network: domains > 1, ..program }
}
