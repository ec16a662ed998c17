//! Planted faults: `--inject KIND:rank=R,call=N`. They show that the checks can fail, and that the
//! blame is right. Only the victim knows of them: the diagnosis never does.

use std::{str::FromStr, thread, time::Duration};

use clap::{Args, ValueEnum};
use symheap::{DelayPoint, DeviceSlice, Error, Result, Stream, testing::Tamper};

use super::{
    context::{Context, Rank},
    defects::{Defect, DefectivePart},
    failure::{Failure, Outcome},
    values,
};

#[derive(Clone, Debug, Args)]
pub struct Faults {
    /// Plant a fault: skip, stall, close, block, freeze, stop, kill, drop_signal, mismatch, slow or
    /// corrupt; in `check` also drop_rank, swap_shards or stale. `diagnose`, `check` and `bench` take
    /// bad_gpu, slow_gpu, slow_link, slow_nic and slow_host, which need no call. Calls count from 0.
    /// It may be repeated
    #[arg(long, value_name = "KIND:rank=R,call=N[,ms=M][,peer=P]")]
    inject: Vec<Fault>,
}

impl Faults {
    pub fn all(&self) -> &[Fault] {
        &self.inject
    }

    /// Those whose victim is `rank`, in the order in which to plant them.
    pub fn of_rank(&self, rank: usize) -> Self {
        let mut inject = self.inject.clone();
        inject.retain(|fault| fault.rank == rank && fault.defect().is_none());
        inject.sort_by_key(|fault| (fault.kind, fault.call));
        // Delays add up, but a second flip of a bit would undo the first.
        inject.dedup_by(|a, b| a.kind != Kind::Slow && (a.kind, a.call) == (b.kind, b.call));
        Self { inject }
    }

    /// Those that change how call `number` is issued.
    pub fn altering(&self, number: u64) -> impl Iterator<Item = &Fault> {
        self.inject.iter().filter(move |fault| fault.alters(number))
    }

    /// Those that spoil the finished output of call `number`.
    pub fn spoiling(&self, number: u64) -> impl Iterator<Item = &Fault> {
        self.inject.iter().filter(move |fault| fault.kind.spoils_output() && fault.call == number)
    }

    /// Comes just before call `number`. The stream must not be held.
    pub fn plant(&self, number: u64, rank: &Rank) -> Outcome {
        self.altering(number).try_for_each(|fault| fault.plant(rank))
    }

    /// Checks that they fit, and has `context` plant the defects among them.
    pub fn arm(&self, context: &mut Context) -> Outcome {
        context.defects = self.inject.iter().filter_map(Fault::defect).collect();
        self.check_fit(context)
    }

    /// Whether they are for this job.
    pub fn check_fit(&self, context: &Context) -> Outcome {
        for fault in &self.inject {
            fault.check_fits(context)?;
            let delays = self.inject.iter().filter(|own| match own.kind {
                Kind::Slow | Kind::SlowGpu => own.rank == fault.rank,
                kind => matches!(kind, Kind::SlowLink | Kind::SlowNic | Kind::SlowHost),
            });
            if delays.map(|own| own.lateness).sum::<Duration>() >= context.common.timeout {
                let why = "--inject slow is not below --timeout, so it would be a hang";
                return Err(Failure::Usage(why.into()));
            }
        }
        // A rank that gets further than another waits for it, and so notices.
        let last_call = |rank| {
            let own = self.inject.iter().filter(|own| own.rank == rank && own.kind.halts_rank());
            own.map(|fault| fault.call).min()
        };
        match last_call(0) {
            Some(call) if (1..context.job.size()).all(|rank| last_call(rank) == Some(call)) => {
                let why = format!("--inject halts every rank at call {call}, so none would notice");
                Err(Failure::Usage(why))
            }
            _ => Ok(()),
        }
    }

    /// Whether a job of that many `calls` can plant them, now that the machine is known.
    pub fn check_are_planted(&self, context: &Context, calls: u64) -> Outcome {
        self.inject.iter().try_for_each(|fault| fault.check_is_planted(context, calls))
    }
}

/// In the order in which one call's faults are planted. A call takes only the last of `DropSignal`
/// to `Block`, each of which ends it before the one above could strike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Kind {
    /// The call, and every later one, is late.
    Slow,
    /// The process gets SIGKILL.
    Kill,
    /// The process gets SIGSTOP.
    Stop,
    /// The host thread never issues the call.
    Stall,
    /// The rank returns instead of issuing the call, and closes as if it had run out of data.
    Close,
    /// The call has another element count.
    Mismatch,
    /// The call omits one signal to one peer.
    DropSignal,
    /// The call's kernel does not go on until abort.
    Freeze,
    /// The call's number is used up without running it.
    Skip,
    /// The call is queued behind device work that does not end until abort.
    Block,
    /// The output is the sum of an earlier call's data.
    Stale,
    /// The output lacks the last rank's contribution.
    DropRank,
    /// The output's two halves change places.
    SwapShards,
    /// One bit of the output is flipped.
    Corrupt,
    /// This and the rest are defects of a part, which `defects.rs` plants.
    BadGpu,
    SlowGpu,
    SlowLink,
    SlowNic,
    SlowHost,
}

impl Kind {
    /// Whether it spoils a finished output. Any other fault takes a second rank to notice it.
    pub fn spoils_output(self) -> bool {
        matches!(self, Self::Corrupt | Self::DropRank | Self::SwapShards | Self::Stale)
    }

    /// Whether its victim then waits for no other rank in any call.
    fn halts_rank(self) -> bool {
        use Kind::*;
        matches!(self, Stop | Stall | Close | Freeze | Skip | Block)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    pub rank: usize,
    pub call: u64,
    /// For the slow kinds.
    pub lateness: Duration,
    /// For `slow_link`.
    peer: Option<usize>,
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "the form is KIND:rank=R,call=N[,ms=M][,peer=P]";
        let (kind, fields) = text.split_once(':').ok_or(FORM)?;
        let kind = Kind::from_str(&kind.trim().replace('-', "_"), true).map_err(|_| {
            let kinds = Kind::value_variants().iter().filter_map(Kind::to_possible_value);
            let kinds: Vec<_> = kinds.map(|kind| kind.get_name().to_owned()).collect();
            format!("unknown fault '{kind}'; the faults are {}", kinds.join(", "))
        })?;
        let (mut rank, mut peer, mut lateness) = (None, None, Duration::from_millis(20));
        let mut call = (kind >= Kind::BadGpu).then_some(0);
        for field in fields.split(',') {
            let (name, value) = field.split_once('=').ok_or(FORM)?;
            let number = || {
                value.trim().parse::<u64>().map_err(|_| format!("{name} must be a whole number"))
            };
            match name.trim() {
                "rank" => rank = Some(number()? as usize),
                "peer" if kind == Kind::SlowLink => peer = Some(number()? as usize),
                "peer" => return Err("only slow_link has a peer".into()),
                "call" => call = Some(number()?),
                "ms" => lateness = values::milliseconds(value)?,
                other => return Err(format!("unknown field '{other}'; {FORM}")),
            }
        }
        if kind == Kind::SlowLink && (peer.is_none() || peer == rank) {
            return Err("slow_link needs peer=P, the rank at the link's other end".into());
        }
        Ok(Self { kind, rank: rank.ok_or(FORM)?, call: call.ok_or(FORM)?, lateness, peer })
    }
}

impl Fault {
    fn defect(&self) -> Option<Defect> {
        let part = match self.kind {
            Kind::BadGpu => DefectivePart::BadGpu,
            Kind::SlowGpu => DefectivePart::SlowGpu,
            Kind::SlowLink => DefectivePart::SlowLink { peer: self.peer? },
            Kind::SlowNic => DefectivePart::SlowNic,
            Kind::SlowHost => DefectivePart::SlowHost,
            _ => return None,
        };
        Some(Defect { part, rank: self.rank, first_call: self.call, delay: self.lateness })
    }

    fn alters(&self, number: u64) -> bool {
        !self.kind.spoils_output()
            && (number == self.call || (self.kind == Kind::Slow && number > self.call))
    }

    /// A second rank must be there to notice most faults.
    fn check_fits(&self, context: &Context) -> Outcome {
        let (Self { kind, rank, .. }, ranks) = (*self, context.job.size());
        let (rank, command) = (rank.max(self.peer.unwrap_or(0)), context.report.command);
        Err(Failure::Usage(match kind {
            _ if rank >= ranks => {
                format!("--inject names rank {rank}, but the last is {}", ranks - 1)
            }
            _ if self.defect().is_some() => match command {
                "diagnose" | "check" | "bench" => return Ok(()),
                _ => "a defect of a part can be planted only in diagnose, check and bench".into(),
            },
            _ if matches!(command, "diagnose" | "bench") => format!(
                "{command} takes only bad_gpu, slow_gpu, slow_link, slow_nic and slow_host for --inject"
            ),
            _ if ranks == 1 && !kind.spoils_output() => {
                "--inject needs a second rank, to notice this fault".into()
            }
            Kind::DropRank | Kind::SwapShards | Kind::Stale if command != "check" => {
                "of the faults that spoil an output, this command has only corrupt".into()
            }
            _ => return Ok(()),
        }))
    }

    /// Whether a job of that many `calls` can plant it, now that the machine is known.
    pub fn check_is_planted(&self, context: &Context, calls: u64) -> Outcome {
        if self.call >= calls {
            let last = calls.saturating_sub(1);
            return Err(Failure::Usage(format!(
                "--inject names call {}, but the last is {last}",
                self.call
            )));
        }
        if context.report.shared_gpu && matches!(self.kind, Kind::Stop | Kind::Kill) {
            let why =
                "stopping or killing a rank can leave a shared GPU unusable; use --backend sim";
            return Err(Error::Unsupported(why.into()).into());
        }
        Ok(())
    }

    /// Comes just before a call that it alters. The stream must not be held.
    pub fn plant(&self, rank: &Rank) -> Outcome {
        let Rank { runtime, communicator, stream } = rank;
        let tamper = |tamper| {
            communicator.tamper_with_next_call(tamper);
            Ok(())
        };
        let signal = |signal| {
            communicator.synchronize(stream)?;
            // SAFETY: `raise` has no preconditions.
            unsafe { libc::raise(signal) };
            Ok(())
        };
        let planted = match self.kind {
            Kind::Skip => tamper(Tamper::Skip),
            Kind::DropSignal => tamper(Tamper::DropSignal),
            Kind::Block => tamper(Tamper::Delay(DelayPoint::Launch, Duration::MAX)),
            Kind::Freeze => tamper(Tamper::Delay(DelayPoint::Entry, Duration::MAX)),
            Kind::Slow => stream.sleep(self.lateness),
            Kind::Stop => signal(libc::SIGSTOP),
            Kind::Kill => signal(libc::SIGKILL),
            Kind::Stall => loop {
                thread::park();
            },
            Kind::Close => return Err(Failure::PlantedReturn),
            // A gather of one byte, where the others make whatever call they make.
            Kind::Mismatch => {
                let (input, output) =
                    (runtime.alloc::<u8>(1)?, runtime.alloc(communicator.group().size())?);
                communicator.all_gather(&input, &output, stream)
            }
            _ => Ok(()),
        };
        Ok(planted?)
    }
}

/// In a float that is the top bit of the exponent, which no error bound can hide.
pub fn flip_last_byte(stream: &Stream, memory: DeviceSlice<u8>) -> Result<()> {
    let last = memory.slice(memory.len() - 1..)?;
    stream.upload(last, &[stream.download(last)?[0] ^ 0x40])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_parse_in_any_order_and_name_what_is_wrong() {
        let parse = |text: &str| text.parse::<Fault>();
        let lateness = Duration::from_millis(3);
        let slow = Fault { kind: Kind::Slow, rank: 2, call: 7, lateness, peer: None };
        let link = Fault { kind: Kind::SlowLink, call: 0, peer: Some(1), ..slow };
        assert_eq!(parse("slow-link:peer=1,rank=2,ms=3"), Ok(link));
        assert!(parse("slow_link:rank=1,peer=1").unwrap_err().contains("other end"));
        assert_eq!(parse("Slow:ms=3,call=7, rank=2"), Ok(slow));
        assert!(parse("melt:rank=0,call=1").unwrap_err().contains("corrupt"));
        assert!(parse("stall:rank=0").unwrap_err().contains("call=N"));
        assert!(parse("stall:rank=-1,call=1").unwrap_err().contains("whole number"));
    }
}
