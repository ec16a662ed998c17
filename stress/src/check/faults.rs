//! Planted faults: `--inject KIND:rank=R,call=N`. They show that the checks can fail.

use std::str::FromStr;

use clap::ValueEnum;
use symheap::Result;

use crate::oracle::{
    device::{Oracle, Trial},
    host::Inputs,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Kind {
    /// The host thread never issues the call.
    Stall,
    /// One bit of the output is flipped.
    Corrupt,
    /// The output lacks the last rank's contribution.
    DropRank,
    /// The output's two halves change places.
    SwapShards,
    /// The output is the sum of an earlier call's data.
    Stale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    pub rank: usize,
    pub call: u64,
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "the form is KIND:rank=R,call=N";
        let (kind, fields) = text.split_once(':').ok_or(FORM)?;
        let kind = Kind::from_str(&kind.trim().replace('-', "_"), true).map_err(|_| {
            let kinds = Kind::value_variants().iter().filter_map(Kind::to_possible_value);
            let kinds: Vec<_> = kinds.map(|kind| kind.get_name().to_owned()).collect();
            format!("unknown fault '{kind}'; the faults are {}", kinds.join(", "))
        })?;
        let (mut rank, mut call) = (None, None);
        for field in fields.split(',') {
            let (name, value) = field.split_once('=').ok_or(FORM)?;
            let slot = match name.trim() {
                "rank" => &mut rank,
                "call" => &mut call,
                other => return Err(format!("unknown field '{other}'; {FORM}")),
            };
            *slot = Some(
                value
                    .trim()
                    .parse::<u64>()
                    .map_err(|_| format!("{name} must be a whole number"))?,
            );
        }
        Ok(Self { kind, rank: rank.ok_or(FORM)? as usize, call: call.ok_or(FORM)? })
    }
}

impl Fault {
    /// Spoils `trial`'s finished output as a faulty kernel might have.
    pub fn spoil(&self, oracle: &Oracle, trial: &Trial) -> Result<()> {
        let (stream, dtype) = (&oracle.rank.stream, trial.output.dtype());
        let (output, count) = (trial.output.as_bytes(), trial.output.count());
        let sums = |trial: &Trial, dropped: usize| -> Result<Vec<u8>> {
            let mut inputs = oracle.inputs(trial, 0..count)?;
            inputs.iter_mut().rev().take(dropped).for_each(|input| input.fill(0));
            Ok(Inputs { dtype, ranks: inputs.iter().map(Vec::as_slice).collect() }.ordered_sums())
        };
        let mut bytes = stream.download(output)?;
        match self.kind {
            Kind::Stall => {}
            // The top bit of the exponent, since a bounded method may differ in the lowest ones.
            Kind::Corrupt => bytes[(count / 2 + 1) * dtype.size() - 1] ^= 0x40,
            Kind::SwapShards => bytes.rotate_left(count / 2 * dtype.size()),
            Kind::DropRank => bytes = sums(trial, 1)?,
            Kind::Stale => bytes = sums(&Trial { key: !trial.key, ..*trial }, 0)?,
        }
        stream.upload(output, &bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_parse_in_any_order_and_name_what_is_wrong() {
        let parse = |text: &str| text.parse::<Fault>();
        assert_eq!(
            parse("Stall:call=7, rank=2"),
            Ok(Fault { kind: Kind::Stall, rank: 2, call: 7 })
        );
        assert!(parse("melt:rank=0,call=1").unwrap_err().contains("corrupt"));
        assert!(parse("stall:rank=0").unwrap_err().contains("call=N"));
        assert!(parse("stall:rank=-1,call=1").unwrap_err().contains("whole number"));
    }
}
