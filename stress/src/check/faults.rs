//! Planted faults: `--inject KIND:rank=R,call=N`. They show that the checks can fail, and that the
//! blame is right. Only the victim knows of them: the diagnosis never does.

use std::{str::FromStr, thread, time::Duration};

use clap::ValueEnum;
use symheap::{AllReduce, DelayPoint, Result, Tensor};

use crate::{
    cli::values,
    oracle::{device::Oracle, host::Inputs, trial::Trial},
    session::Rank,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Kind {
    /// The call's number is used up without running it.
    Skip,
    /// The host thread never issues the call.
    Stall,
    /// The call is queued behind device work that does not end until abort.
    Block,
    /// The call's kernel does not go on until abort.
    Freeze,
    /// The process gets SIGSTOP.
    Stop,
    /// The process gets SIGKILL.
    Kill,
    /// The call omits one signal to one peer.
    DropSignal,
    /// The call has another element count.
    Mismatch,
    /// The call, and every later one, is late.
    Slow,
    /// One bit of the output is flipped.
    Corrupt,
    /// The output lacks the last rank's contribution.
    DropRank,
    /// The output's two halves change places.
    SwapShards,
    /// The output is the sum of an earlier call's data.
    Stale,
}

impl Kind {
    /// Whether it spoils a finished output. Any other fault takes a second rank to notice it.
    pub fn spoils_output(self) -> bool {
        matches!(self, Self::Corrupt | Self::DropRank | Self::SwapShards | Self::Stale)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    pub rank: usize,
    pub call: u64,
    /// For `slow`.
    pub lateness: Duration,
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "the form is KIND:rank=R,call=N[,ms=M]";
        let (kind, fields) = text.split_once(':').ok_or(FORM)?;
        let kind = Kind::from_str(&kind.trim().replace('-', "_"), true).map_err(|_| {
            let kinds = Kind::value_variants().iter().filter_map(Kind::to_possible_value);
            let kinds: Vec<_> = kinds.map(|kind| kind.get_name().to_owned()).collect();
            format!("unknown fault '{kind}'; the faults are {}", kinds.join(", "))
        })?;
        let (mut rank, mut call, mut lateness) = (None, None, Duration::from_millis(20));
        for field in fields.split(',') {
            let (name, value) = field.split_once('=').ok_or(FORM)?;
            let number = || {
                value.trim().parse::<u64>().map_err(|_| format!("{name} must be a whole number"))
            };
            match name.trim() {
                "rank" => rank = Some(number()? as usize),
                "call" => call = Some(number()?),
                "ms" => lateness = values::milliseconds(value)?,
                other => return Err(format!("unknown field '{other}'; {FORM}")),
            }
        }
        Ok(Self { kind, rank: rank.ok_or(FORM)?, call: call.ok_or(FORM)?, lateness })
    }
}

impl Fault {
    /// Whether it changes how call `number` is issued.
    pub fn alters(&self, number: u64) -> bool {
        !self.kind.spoils_output()
            && (number == self.call || (self.kind == Kind::Slow && number > self.call))
    }

    /// Issues a call that it alters. The stream must not be held.
    pub fn issue<'a>(&self, rank: &Rank, call: AllReduce<'a>, trial: &Trial<'a>) -> Result<()> {
        let Rank { communicator, stream, .. } = rank;
        let signal = |signal| -> Result<()> {
            communicator.synchronize(stream)?;
            // SAFETY: `raise` has no preconditions.
            unsafe { libc::raise(signal) };
            Ok(())
        };
        let faulty = match self.kind {
            Kind::Skip => call.skipped(),
            Kind::DropSignal => call.dropping_a_signal(),
            Kind::Block => call.delay(DelayPoint::Launch, Duration::MAX),
            Kind::Freeze => call.delay(DelayPoint::Entry, Duration::MAX),
            Kind::Slow => stream.sleep(self.lateness).map(|()| call)?,
            Kind::Stop => signal(libc::SIGSTOP).map(|()| call)?,
            Kind::Kill => signal(libc::SIGKILL).map(|()| call)?,
            Kind::Mismatch => shortened(call, trial)?,
            Kind::Stall => loop {
                thread::park();
            },
            Kind::Corrupt | Kind::DropRank | Kind::SwapShards | Kind::Stale => call,
        };
        communicator.all_reduce(&faulty, stream).map(drop)
    }

    /// Spoils `trial`'s finished output as a faulty kernel might have.
    pub fn spoil(&self, oracle: &Oracle, trial: &Trial) -> Result<()> {
        let (stream, dtype) = (&oracle.rank.stream, trial.output.dtype());
        let (output, count) = (trial.output.as_bytes(), trial.output.count());
        // The call's number picks which of an epilogue's outputs is corrupted.
        let others = trial.fused.map(|fused| fused.outputs()).unwrap_or_default();
        let other = (self.call as usize % (others.len() + 1)).checked_sub(1).map(|at| others[at].1);
        if let Some(other) = other.filter(|_| self.kind == Kind::Corrupt) {
            let last = other.slice(other.len() - 1..)?;
            return stream.upload(last, &[stream.download(last)?[0] ^ 0x40]);
        }
        let sums = |trial: &Trial, dropped: usize| -> Result<Vec<u8>> {
            let mut inputs = oracle.inputs(trial, 0..count)?;
            inputs.iter_mut().rev().take(dropped).for_each(|input| input.fill(0));
            Ok(Inputs { dtype, ranks: inputs.iter().map(Vec::as_slice).collect() }.ordered_sums())
        };
        let mut bytes = stream.download(output)?;
        match self.kind {
            // The top bit of the exponent, since a bounded method may differ in the lowest ones.
            Kind::Corrupt => bytes[(count / 2 + 1) * dtype.size() - 1] ^= 0x40,
            Kind::SwapShards => bytes.rotate_left(count / 2 * dtype.size()),
            Kind::DropRank => bytes = sums(trial, 1)?,
            Kind::Stale => bytes = sums(&Trial { key: !trial.key, ..*trial }, 0)?,
            _ => {}
        }
        stream.upload(output, &bytes)
    }
}

/// By an element, or with an epilogue by a row.
fn shortened<'a>(call: AllReduce<'a>, trial: &Trial<'a>) -> Result<AllReduce<'a>> {
    let row = trial.fused.map_or(1, |fused| fused.setting.hidden);
    let cut = |tensor: Tensor<'a>| {
        let (bytes, dtype) = (tensor.as_bytes(), tensor.dtype());
        bytes.slice(..bytes.len() - row * dtype.size())?.typed(dtype)
    };
    let call = call.with_operands(cut(call.input())?, cut(call.output())?);
    let Some(mut fused) = trial.fused else { return Ok(call) };
    (fused.residual, fused.norm_out) = (cut(fused.residual)?, cut(fused.norm_out)?);
    Ok(call.epilogue(fused.epilogue()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_parse_in_any_order_and_name_what_is_wrong() {
        let parse = |text: &str| text.parse::<Fault>();
        let slow = Fault { kind: Kind::Slow, rank: 2, call: 7, lateness: Duration::from_millis(3) };
        assert_eq!(parse("Slow:ms=3,call=7, rank=2"), Ok(slow));
        assert!(parse("melt:rank=0,call=1").unwrap_err().contains("corrupt"));
        assert!(parse("stall:rank=0").unwrap_err().contains("call=N"));
        assert!(parse("stall:rank=-1,call=1").unwrap_err().contains("whole number"));
    }
}
