//! Descriptions of the kernels other than all-reduce.

use crate::{Dtype, Fabric, Program};

/// One file of cuda/all_gather, cuda/reduce_scatter or cuda/barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    /// Into outputs that peers map.
    GatherByPush,
    /// Through the workspace.
    GatherByPull,
    /// From inputs that peers map.
    ScatterByPull(Dtype),
    /// Through the workspace.
    ScatterByPush(Dtype),
    /// Inside the domain, then along rails.
    Barrier,
    /// Among all ranks, over the network.
    FlatBarrier,
}

impl Collective {
    /// The largest block.
    pub const MAX_THREADS: u32 = crate::abi::threads_with(80);

    /// Those that a group of one domain, or of several, can use.
    pub fn all(dtypes: &[Dtype], across_domains: bool) -> Vec<Self> {
        let mut all = vec![Self::Barrier, Self::GatherByPull];
        all.push(if across_domains { Self::FlatBarrier } else { Self::GatherByPush });
        all.extend(dtypes.iter().copied().map(Self::ScatterByPush));
        all.extend(dtypes.iter().copied().map(Self::ScatterByPull).filter(|_| !across_domains));
        all
    }

    /// The kernel for domains of `ranks`, named as the program is.
    pub fn program(self, ranks: usize, across_domains: bool) -> Program {
        let scope = if across_domains { "AcrossDomains" } else { "OneDomain" };
        let (header, function) = match self {
            Self::GatherByPush => ("all_gather/push", "gather_by_push".into()),
            Self::GatherByPull => ("all_gather/pull", format!("gather_by_pull<{scope}>")),
            Self::ScatterByPull(of) => {
                ("reduce_scatter/pull", format!("scatter_by_pull<{}>", of.cuda_name()))
            }
            Self::ScatterByPush(of) => {
                ("reduce_scatter/push", format!("scatter_by_push<{}, {scope}>", of.cuda_name()))
            }
            Self::Barrier => ("barrier/barrier", format!("global_barrier<{scope}, false>")),
            Self::FlatBarrier => ("barrier/barrier", format!("global_barrier<{scope}, true>")),
        };
        let words =
            function.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let name =
            format!("symheap_{}_x{ranks}", words.collect::<Vec<_>>().join("_")).to_lowercase();
        let arguments = if matches!(self, Self::Barrier | Self::FlatBarrier) {
            "CallArgs"
        } else {
            "BatchArgs"
        };
        let source = format!(
            "#include \"{header}.cuh\"
using namespace symheap;
SYMHEAP_KERNEL({name}, {arguments}, {}) {{ {function}(args); }}
",
            Self::MAX_THREADS
        );
        Program {
            uses_network: across_domains,
            ..Program::new(&name, &source, ranks, Fabric::Unicast)
        }
    }
}
