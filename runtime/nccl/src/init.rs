//! Creating a communicator from a unique id: its ranks meet, and symheap or the real NCCL gets it.

use std::{ffi::c_int, panic, ptr, sync::Arc, thread};

use parking_lot::Mutex;
use symheap::{Error, Result};
use symheap_ffi::{
    Meeting, Out, UniqueId,
    cuda::{self, Context},
    invalid,
};

use crate::{
    abi::{Comm, Config, Id, SUCCESS, Status},
    choice::{Choice, Survey, choose},
    communicator::{COMMUNICATORS, Communicator},
    process::Offer,
    real,
    settings::Settings,
    status::say,
};

/// A call of `ncclCommInitRank`, with what it must remember until the end of a group.
pub struct Init {
    comm: *mut Comm,
    config: Option<Config>,
    context: Option<Context>,
    place: Place,
}

#[derive(Clone, Copy)]
struct Place {
    id: UniqueId,
    rank: usize,
    ranks: usize,
    device: usize,
    settings: Settings,
}

enum Outcome {
    Served(Box<Communicator>),
    /// With an id of the real NCCL's.
    Declined(Id),
}

impl Init {
    /// # Safety
    /// `comm` must be null, or writable until the init has run.
    pub unsafe fn new(
        comm: *mut Comm,
        ranks: c_int,
        id: &Id,
        rank: c_int,
        config: Option<Config>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Out::new(comm, "comm") }?.set(ptr::null_mut());
        let id = UniqueId::from_bytes(&id.0);
        let id = id.ok_or_else(|| invalid("commId", "it is not from this ncclGetUniqueId"))?;
        let (rank, ranks) = Meeting::check_place(rank, ranks)?;
        let mut settings = Settings::from_environment()?;
        settings.max_sms = settings.max_sms.or_else(|| config.as_ref()?.max_ctas());
        let place = Place { id, rank, ranks, device: cuda::current_device()?, settings };
        Ok(Self { comm, config, context: Context::current(), place })
    }

    /// Runs a group's inits, one communicator after another. The status may be the real NCCL's.
    pub fn run_all(mut inits: Vec<Self>) -> Result<Status> {
        let mut status = SUCCESS;
        while let Some(id) = inits.first().map(|init| init.place.id) {
            let together = Vec::from_iter(inits.extract_if(.., |init| init.place.id == id));
            let outcomes = attend_together(&Vec::from_iter(together.iter().map(|init| init.place)));
            for (init, outcome) in together.into_iter().zip(outcomes) {
                let own = init.finish(outcome?)?;
                status = if status == SUCCESS { own } else { status };
            }
        }
        Ok(status)
    }

    fn finish(self, outcome: Outcome) -> Result<Status> {
        let id = match outcome {
            Outcome::Served(communicator) => {
                // SAFETY: promised to `new`, which has refused null.
                unsafe { self.comm.write(COMMUNICATORS.insert(*communicator)?) };
                return Ok(SUCCESS);
            }
            Outcome::Declined(id) => id,
        };
        self.context.map_or(Ok(()), Context::make_current)?;
        let (comm, rank, ranks) = (self.comm, self.place.rank as c_int, self.place.ranks as c_int);
        // SAFETY: these are the program's own arguments, but for an id that NCCL made.
        let status = unsafe {
            match self.config.as_ref().map(Config::as_ptr) {
                Some(config) => real::call!(ncclCommInitRankConfig(comm, ranks, id, rank, config)),
                None => real::call!(ncclCommInitRank(comm, ranks, id, rank)),
            }
        };
        status.ok_or_else(|| Error::Unsupported("this NCCL is older than 2.14".into()))
    }
}

/// Ranks of one communicator wait for each other, so several of them need a thread each.
fn attend_together(places: &[Place]) -> Vec<Result<Outcome>> {
    if let [only] = places {
        return vec![only.attend()];
    }
    thread::scope(|scope| {
        let threads = Vec::from_iter(places.iter().map(|place| scope.spawn(|| place.attend())));
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes.map(|own| own.unwrap_or_else(|payload| panic::resume_unwind(payload))).collect()
    })
}

impl Place {
    fn attend(&self) -> Result<Outcome> {
        let patience = self.settings.setup_timeout();
        let meeting = &mut Meeting::join(self.id, self.rank, self.ranks, patience)?;
        let offer = Offer::for_device(self.device);
        let surveys: Vec<Survey> = meeting.all_gather(&offer.survey()?)?;
        let obstacle = match choose(&surveys) {
            Ok(choice) => match self.serve(choice, offer, meeting)? {
                Ok(communicator) => return Ok(Outcome::Served(communicator.into())),
                Err(error) => error,
            },
            Err(reason) => Error::Unsupported(reason),
        };
        match (surveys.iter().position(|survey| !survey.has_nccl), obstacle) {
            (None, obstacle) => self.decline(&obstacle, meeting).map(Outcome::Declined),
            (Some(rank), Error::Unsupported(reason)) => Err(Error::Unsupported(format!(
                "only NCCL could serve this communicator, and rank {rank} has none: {reason}"
            ))),
            (Some(_), error) => Err(error),
        }
    }

    /// The inner result is a failure on all ranks or on none. The outer one is this rank's own.
    fn serve(
        &self,
        choice: Choice,
        offer: Offer,
        meeting: &mut Meeting,
    ) -> Result<Result<Communicator>> {
        let (membership, job_ranks) = match (choice, &offer) {
            (Choice::StartJob, Offer::Claim(claim)) => {
                (claim.start(meeting, self.id.token(), &self.settings), (0..self.ranks).collect())
            }
            (Choice::Subset(job_ranks), Offer::Member(own)) => (Ok(Arc::clone(own)), job_ranks),
            _ => unreachable!("the choice follows from this rank's offer"),
        };
        let created = (membership.clone())
            .and_then(|own| Communicator::create(own, &job_ranks, self.settings.max_sms));
        let failures: Vec<Option<Error>> = meeting.all_gather(&created.as_ref().err())?;
        let Some(error) = failures.into_iter().flatten().next() else { return Ok(created) };
        if let (Offer::Claim(_), Ok(unused)) = (&offer, membership) {
            unused.abandon();
        }
        Ok(Err(error))
    }

    /// Rank 0 warns, and gets an id from the real NCCL for all.
    fn decline(&self, obstacle: &Error, meeting: &mut Meeting) -> Result<Id> {
        let mut id = Id([0; _]);
        let mut status = None;
        if self.rank == 0 {
            warn_of_declining(obstacle);
            // SAFETY: the pointer is to a live local.
            status = unsafe { real::call!(ncclGetUniqueId(&raw mut id)) };
        }
        let own = (status == Some(SUCCESS)).then_some(&id.0[..]);
        let first = meeting.all_gather::<Option<Vec<u8>>>(&own)?.swap_remove(0);
        let id = first.and_then(|bytes| bytes.try_into().ok());
        id.map(Id).ok_or_else(|| Error::System("NCCL could not make a unique id on rank 0".into()))
    }
}

/// Once for each `obstacle`, since a program may make hundreds of communicators alike.
pub fn warn_of_declining(obstacle: &Error) {
    static WARNED_OF: Mutex<Vec<Error>> = Mutex::new(Vec::new());
    let mut warned_of = WARNED_OF.lock();
    if !warned_of.contains(obstacle) {
        say(format_args!("warning: NCCL serves a communicator instead: {obstacle}"));
        warned_of.push(obstacle.clone());
    }
}
