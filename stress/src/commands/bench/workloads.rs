//! What `bench` times: each collective, size, type and pattern.

use clap::{Args, value_parser};
use symheap::{Backend, Dtype, Pattern};

use super::sizes::SizeArgs;
use crate::{
    oracle::{
        collective::Collective,
        epilogue::{EpilogueConfig, ShardingArgs},
    },
    support::{
        context::Context,
        values::{self, Choice, MAX_BYTES},
    },
    timing::buffers::Workload,
};

#[derive(Debug, Args)]
pub struct WorkloadArgs {
    #[command(flatten)]
    pub sizes: SizeArgs,
    /// Time these fused patterns, or all, beside the unfused pair of calls
    #[arg(long, value_delimiter = ',', default_value = "kAllReduce", value_name = "P,...")]
    pattern: Vec<Choice<Pattern>>,
    #[command(flatten)]
    sharding: ShardingArgs,
    /// The rows of a fused pattern. Sizes are rounded down to whole rows, but to at least one
    #[arg(long, alias = "hidden-dims", value_delimiter = ',', default_value = "4096", value_parser = values::hidden_size, value_name = "H,...")]
    hidden_dim: Vec<usize>,
    /// The numbers of rows, instead of sizes
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["sizes", "minbytes", "maxbytes", "stepfactor", "stepbytes", "max_nbytes"], value_name = "T,...")]
    token_nums: Vec<u32>,
    /// Round element counts down to multiples of N x world size, but to at least one
    #[arg(long, conflicts_with_all = ["pattern", "token_nums"], value_parser = value_parser!(u32).range(1..=1 << 20), value_name = "N")]
    alignment: Option<u32>,
}

impl WorkloadArgs {
    pub fn is_fused(&self) -> bool {
        values::patterns(&self.pattern).iter().any(|&pattern| pattern != Pattern::AllReduce)
    }

    pub fn warn_about_unused(&self, context: &mut Context) {
        self.sharding.warn_if_unused(context, values::patterns(&self.pattern));
    }

    pub fn list(
        &self,
        backend: Backend,
        collectives: &[Collective],
        dtypes: &[Dtype],
        ranks: usize,
    ) -> Result<Vec<Workload>, String> {
        let (sizes, mut workloads) = (self.sizes.list(backend)?, Vec::new());
        let patterns = values::patterns(&self.pattern);
        let pairs = collectives.iter().flat_map(|&c| patterns.iter().map(move |&p| (c, p)));
        for ((collective, pattern), dtype) in
            pairs.flat_map(|own| dtypes.iter().map(move |&d| (own, d)))
        {
            let slices = collective.kind.most_slices(ranks);
            for &hidden in &self.hidden_dim {
                let setting = EpilogueConfig::of(pattern, hidden, self.sharding);
                if let Some(format) = setting.and_then(|setting| setting.format) {
                    format.check(hidden).map_err(|why| why.to_string())?;
                }
                let granule =
                    setting.map(|_| hidden).or(self.alignment.map(|n| n as usize * ranks));
                let rounded = |count: usize| granule.map_or(count, |n| (count / n).max(1) * n);
                let counts: Vec<usize> = match self.token_nums.is_empty() {
                    true => sizes.iter().map(|bytes| rounded(bytes / dtype.size())).collect(),
                    false => {
                        self.token_nums.iter().map(|&tokens| tokens as usize * hidden).collect()
                    }
                };
                let workload =
                    |count| Workload { collective, count: count / slices, slices, dtype, setting };
                for workload in counts.into_iter().map(workload) {
                    if workload.bytes() > MAX_BYTES {
                        return Err(
                            "--token-nums makes a message larger than the limit of 16 GiB".into()
                        );
                    }
                    if !workloads.contains(&workload) {
                        workloads.push(workload);
                    }
                }
            }
        }
        Ok(workloads)
    }
}
