//! What kind of NIC to play, and which faults to plant.

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

/// Each rank takes one block of the card's kernel, and all must be resident in the card's share.
const MAX_RANKS: i64 = 32;

/// The rig's flags. The card saves them for the plug-ins.
#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// The number of ranks
    #[arg(long, value_parser = value_parser!(u32).range(2..=MAX_RANKS))]
    pub ranks: u32,
    /// The number of hosts, over which the ranks are divided evenly
    #[arg(long, value_parser = value_parser!(u32).range(2..=MAX_RANKS))]
    pub hosts: u32,
    /// The transport to imitate
    #[arg(long, default_value = "plain", ignore_case = true)]
    pub(crate) personality: Personality,
    /// Read sources late, land a put in pieces, and reorder whatever no fence separates
    #[arg(long)]
    pub(crate) hostile: bool,
    /// Fixes the hostile choices
    #[arg(long, default_value_t = 0)]
    pub(crate) seed: u64,
    /// Lose put number N, from 0, of those that rank R sends to rank P, and the signal after it
    #[arg(long, value_name = "rank=R,peer=P,put=N", value_parser = DroppedPut::parse)]
    pub(crate) drop_put: Option<DroppedPut>,
    /// Delay all that is sent by the ranks with place R in their hosts
    #[arg(long, value_name = "rail=R,ms=M", value_parser = SlowRail::parse)]
    pub(crate) slow_rail: Option<SlowRail>,
    /// Hold up the proxy thread of rank R when it comes to its put number N
    #[arg(long, value_name = "rank=R,put=N,ms=M", value_parser = StalledProxy::parse)]
    pub(crate) stall_proxy: Option<StalledProxy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Personality {
    /// A fence only orders, and a signal needs nothing more to be believed
    Plain,
    /// InfiniBand without GDRCopy: each signal that arrives costs a round trip to the proxy
    Ibrc,
    /// libfabric on EFA: a fence waits until all that came before it has landed
    Efa,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DroppedPut {
    pub rank: u64,
    pub peer: u64,
    pub put: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SlowRail {
    pub rail: u64,
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StalledProxy {
    pub rank: u64,
    pub put: u64,
    pub duration: Duration,
}

impl DroppedPut {
    fn parse(text: &str) -> Result<Self, String> {
        fields(text, ["rank", "peer", "put"]).map(|[rank, peer, put]| Self { rank, peer, put })
    }
}

impl SlowRail {
    fn parse(text: &str) -> Result<Self, String> {
        let [rail, ms] = fields(text, ["rail", "ms"])?;
        Ok(Self { rail, delay: milliseconds(ms)? })
    }
}

impl StalledProxy {
    fn parse(text: &str) -> Result<Self, String> {
        let [rank, put, ms] = fields(text, ["rank", "put", "ms"])?;
        Ok(Self { rank, put, duration: milliseconds(ms)? })
    }
}

/// NVSHMEM's own kernels wait for the NIC without a deadline, so no delay may be long.
fn milliseconds(ms: u64) -> Result<Duration, String> {
    const LONGEST: u64 = 20_000;
    (ms <= LONGEST).then(|| Duration::from_millis(ms)).ok_or(format!("ms is above {LONGEST}"))
}

/// The values of `a=1,b=2`, in the order of `names`.
fn fields<const N: usize>(text: &str, names: [&str; N]) -> Result<[u64; N], String> {
    let mut values = [None; N];
    for field in text.split(',') {
        let (name, value) = field.split_once('=').ok_or(format!("'{field}' has no '='"))?;
        let at = names.iter().position(|&known| known == name.trim());
        let at = at.ok_or(format!("'{name}' is none of {}", names.join(", ")))?;
        values[at] = Some(value.trim().parse().map_err(|cause| format!("{name}: {cause}"))?);
    }
    match values.iter().position(Option::is_none) {
        Some(at) => Err(format!("{} is missing", names[at])),
        None => Ok(values.map(Option::unwrap_or_default)),
    }
}

impl Options {
    /// Refuses a fault that could never happen.
    pub fn validate(&self) -> Result<(), String> {
        let Self { ranks, hosts, .. } = *self;
        if !ranks.is_multiple_of(hosts) {
            return Err(format!("{ranks} ranks cannot be divided evenly over {hosts} hosts"));
        }
        let dropping = self.drop_put.into_iter().flat_map(|fault| [fault.rank, fault.peer]);
        let mut named = dropping.chain(self.stall_proxy.map(|fault| fault.rank));
        if let Some(rank) = named.find(|&rank| rank >= ranks.into()) {
            return Err(format!("there is no rank {rank} among {ranks}"));
        }
        match self.slow_rail {
            Some(SlowRail { rail, .. }) if rail >= self.rails() => {
                Err(format!("there is no rail {rail} among {}", self.rails()))
            }
            _ => Ok(()),
        }
    }

    /// The ranks of one host.
    pub(crate) fn rails(&self) -> u64 {
        (self.ranks / self.hosts).into()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use clap::Parser;

    use super::*;

    pub fn parse(flags: &str) -> Result<Options, String> {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            options: Options,
        }
        let words = "nic --ranks 4 --hosts 2".split(' ').chain(flags.split_whitespace());
        let options = Line::try_parse_from(words).map_err(|error| error.to_string())?.options;
        options.validate().map(|()| options)
    }

    #[test]
    fn a_faults_fields_come_in_any_order() {
        let fault = parse("--drop-put put=9,rank=1,peer=3").unwrap().drop_put;
        assert_eq!(fault, Some(DroppedPut { rank: 1, peer: 3, put: 9 }));
    }

    #[test]
    fn faults_that_cannot_happen_are_refused() {
        for (flags, cause) in [
            ("--drop-put rank=1,peer=3", "put is missing"),
            ("--drop-put rank=1,peer=4,put=0", "no rank 4 among 4"),
            ("--slow-rail rail=2,ms=1", "no rail 2 among 2"),
            ("--slow-rail lane=0,ms=1", "none of rail, ms"),
            ("--stall-proxy rank=0,put=0,ms=99999", "above 20000"),
        ] {
            let refusal = parse(flags).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
