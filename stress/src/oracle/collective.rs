//! The collectives that `check`, `bench` and `apply` run, and the shapes of their operands.

use std::{fmt, str::FromStr};

use clap::Args;
use symheap::{Dtype, Error, Method, Operation, Reduction};

use crate::support::{
    context::Context,
    failure::{Failure, Outcome},
    values::{self, Choice},
};

/// Mirrored by collectives.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    /// Each rank gets the input of the one before it, around a ring.
    SendRecv,
    AllToAllV,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Broadcast,
        Self::Reduce,
        Self::AllToAll,
        Self::SendRecv,
        Self::AllToAllV,
    ];

    pub fn operation(self) -> Operation {
        match self {
            Self::AllReduce => Operation::AllReduce,
            Self::AllGather => Operation::AllGather,
            Self::ReduceScatter => Operation::ReduceScatter,
            Self::Broadcast => Operation::Broadcast,
            Self::Reduce => Operation::Reduce,
            Self::AllToAll => Operation::AllToAll,
            Self::SendRecv => Operation::Send,
            Self::AllToAllV => Operation::AllToAllV,
        }
    }

    pub fn name(self) -> &'static str {
        if self == Self::SendRecv { "send_recv" } else { self.operation().name() }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce)
    }

    /// As in NCCL.
    pub fn works_in_place(self) -> bool {
        !matches!(self, Self::AllToAll | Self::SendRecv | Self::AllToAllV)
    }

    /// The slices of the input and of the output.
    pub fn slices(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllGather => [1, ranks],
            Self::ReduceScatter => [ranks, 1],
            Self::AllToAll | Self::AllToAllV => [ranks, ranks],
            _ => [1, 1],
        }
    }

    /// Those of the larger operand, whose size is the message's, as in nccl-tests.
    pub fn most_slices(self, ranks: usize) -> usize {
        self.slices(ranks).into_iter().fold(1, usize::max)
    }

    /// The part of the message that crosses each rank's link, by nccl-tests' convention.
    pub fn bus_share(self, ranks: usize) -> f64 {
        let of_others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * of_others,
            Self::Broadcast | Self::Reduce | Self::SendRecv => 1.0,
            _ => of_others,
        }
    }
}

impl FromStr for Kind {
    type Err = String;

    /// Also as nccl-tests spells them.
    fn from_str(text: &str) -> Result<Self, String> {
        let letters = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_lowercase();
        Self::ALL.into_iter().find(|own| letters(own.name()) == letters(text)).ok_or_else(|| {
            format!(
                "unknown collective '{text}'; they are {}",
                Self::ALL.map(Self::name).join(", ")
            )
        })
    }
}

/// What a call does, but for its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Collective {
    pub kind: Kind,
    /// These two are the sum and 0 where they do not apply.
    pub reduction: Reduction,
    pub root: usize,
}

impl Collective {
    pub const SUM: Self = Self { kind: Kind::AllReduce, reduction: Reduction::Sum, root: 0 };

    /// Whether of `dtype` it is the all-reduce that epilogues and all other libraries take.
    pub fn is_plain_sum(self, dtype: Dtype) -> bool {
        self.kind == Kind::AllReduce && self.reduction.is_plain_sum(dtype)
    }

    /// For `stress apply`.
    pub fn flags(self) -> String {
        let mut flags = format!("--collective {}", self.kind.name());
        flags.extend(self.kind.reduces().then(|| format!(" --op {}", self.reduction)));
        flags.extend(self.kind.has_root().then(|| format!(" --root {}", self.root)));
        flags
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.name())?;
        if self.kind.reduces() {
            write!(f, " {}", self.reduction)?;
        }
        if self.kind.has_root() {
            write!(f, ", root {}", self.root)?;
        }
        Ok(())
    }
}

#[derive(Debug, Args)]
pub struct CollectiveArgs {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, all_to_all, send_recv, or all; in
    /// check also all_to_all_v
    #[arg(long, default_value = "all_reduce", value_delimiter = ',', value_name = "C,...")]
    collective: Vec<Choice<Kind>>,
    /// sum, prod, min, max, avg or all
    #[arg(short, long, default_value = "sum", value_delimiter = ',', value_name = "OP,...")]
    op: Vec<Choice<Reduction>>,
    /// The root of broadcast and reduce
    #[arg(short, long, default_value_t = 0, value_name = "RANK")]
    root: usize,
}

impl CollectiveArgs {
    /// Every combination that the flags name. It warns of those that have no effect.
    pub fn list(&self, context: &mut Context) -> Outcome<Vec<Collective>> {
        let (ranks, command) = (context.job.size(), context.report.command);
        if self.root >= ranks {
            let why = format!("--root names rank {}, but the last is {}", self.root, ranks - 1);
            return Err(Failure::Usage(why));
        }
        let mut kinds = values::chosen(&self.collective, Kind::ALL);
        if command != "check" {
            if self.collective.contains(&Choice::One(Kind::AllToAllV)) {
                return Err(Failure::Usage("only check runs all_to_all_v".into()));
            }
            kinds.retain(|&kind| kind != Kind::AllToAllV);
        }
        for (flag, is_used, why) in [
            ("op", kinds.iter().any(|kind| kind.reduces()), "nothing in this run reduces"),
            ("root", kinds.iter().any(|kind| kind.has_root()), "nothing in this run has a root"),
            ("method", kinds.contains(&Kind::AllReduce), "only all_reduce has methods"),
        ] {
            if !is_used {
                context.warn_if_given(&[flag], why);
            }
        }
        let reductions = values::chosen(&self.op, Reduction::ALL.iter().copied());
        let of_kind = |kind: Kind| {
            let root = if kind.has_root() { self.root } else { 0 };
            let reductions = if kind.reduces() { &reductions[..] } else { &[Reduction::Sum] };
            reductions.iter().map(move |&reduction| Collective { kind, reduction, root })
        };
        Ok(kinds.into_iter().flat_map(of_kind).collect())
    }

    /// The types for fused patterns, which follow nothing but an all-reduce's sum.
    pub fn check_takes_epilogue(
        collectives: &[Collective],
        context: &Context,
    ) -> Outcome<Vec<Dtype>> {
        if let Some(other) = collectives.iter().find(|&&own| own != Collective::SUM) {
            return Err(Failure::Usage(format!(
                "a fused --pattern follows all_reduce sum, not {other}"
            )));
        }
        context.common.float_dtypes("a fused --pattern")
    }

    /// For a run in which [`runs`](Self::runs) has passed over everything.
    pub fn nothing_runs() -> Failure {
        Error::Unsupported("no method of this run can do its reductions and types".into()).into()
    }

    /// Whether `method` runs `collective` on `dtype`. Only all-reduce has methods, so the other
    /// collectives go with the first of `methods`. A combination that cannot run is an error if
    /// the flags name it, and is passed over if it comes from an `all`.
    pub fn runs(
        &self,
        context: &Context,
        methods: &[Method],
        (method, collective, dtype): (Method, Collective, Dtype),
    ) -> Outcome<bool> {
        if collective.kind != Kind::AllReduce {
            return Ok(methods.first() == Some(&method));
        }
        let is_named = context.methods.contains(&Choice::One(method))
            && self.op.contains(&Choice::One(collective.reduction))
            && context.common.names(dtype);
        match method.check(collective.reduction, dtype) {
            Err(refusal) if is_named => Err(refusal.into()),
            outcome => Ok(outcome.is_ok()),
        }
    }
}
