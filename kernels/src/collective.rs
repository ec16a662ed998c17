//! The kernels other than all-reduce: a row of the table, specialised for a group.

use crate::{
    abi::threads_with,
    description::Usage,
    dtype::Dtype,
    fabric::Fabric,
    program::Program,
    table::{COLLECTIVE_REGISTERS, Collective},
    template::{Policy, Template, scope},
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
        threads_with((self.description().registers)(Usage::among(ranks as u64, 1)))
    }

    /// The kernel for domains of `ranks`, named as the program is.
    pub fn program(self, ranks: usize, across_domains: bool) -> Program {
        let row = self.description();
        let element = self.dtype().map(|dtype| ("T", dtype.cuda_name().into()));
        // A header need not know the policies that its function does not take.
        let is_taken = |(alias, _): &Policy| words(row.function).any(|word| word == *alias);
        let policies = element.into_iter().chain([scope(across_domains)]);
        let policies: Vec<_> = policies.filter(is_taken).collect();
        let name = format!("symheap_{}_x{ranks}", spelled_out(row.function, &policies));
        let template = Template {
            name: &name,
            headers: vec![row.header],
            policies,
            entry: row.entry,
            function: row.function,
            max_threads: self.max_threads(ranks),
            has_fast_path: false,
        };
        let program = Program::new(&name, &template.fill(), ranks, Fabric::Unicast);
        Program { uses_network: across_domains, ..program }
    }
}

/// A function's name, and then its template arguments.
fn words(function: &str) -> impl Iterator<Item = &str> {
    function.split(['<', ',', ' ', '>']).filter(|word| !word.is_empty())
}

/// `scatter_by_pull<T>` becomes `scatter_by_pull_bf16`.
fn spelled_out(function: &str, policies: &[Policy]) -> String {
    let words = words(function).map(|word| {
        policies.iter().find(|(alias, _)| *alias == word).map_or(word, |(_, policy)| policy)
    });
    words.collect::<Vec<_>>().join("_").to_lowercase()
}
