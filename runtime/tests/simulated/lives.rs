//! What happens around the calls of a real job: it closes early, checkpoints, forks, or is interrupted.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use symheap::{BarrierMode, Communicator, Error, Result, Runtime, Stream, VerdictKind};

use crate::harness::{SHORT_TIMEOUT, idle_until_verdict, job, on_threads, simulator};

/// A test that waited for this timeout would never end.
const HOUR: Duration = Duration::from_secs(3600);

fn meet(communicator: &Communicator, stream: &Stream) -> Result<()> {
    communicator.barrier(BarrierMode::Hybrid, stream)?;
    communicator.synchronize(stream)
}

fn start(runtime: &Runtime) -> (Communicator, Stream) {
    let communicator = runtime.world().communicator().scratch_bytes(256 << 10).create().unwrap();
    communicator.prepare_collectives(&[]).unwrap();
    (communicator, runtime.stream().unwrap())
}

#[track_caller]
fn text_of<T>(outcome: Result<T>) -> String {
    match outcome.map(drop) {
        Err(Error::Verdict(verdict)) => verdict.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_rank_that_runs_out_of_data_and_closes_is_named_by_its_number_in_the_whole_job() {
    let texts = on_threads(2, |rank, bootstrap| {
        let runtime = simulator().timeout(HOUR).outer_rank(6 + rank).init(bootstrap).unwrap();
        let (communicator, stream) = start(&runtime);
        meet(&communicator, &stream).unwrap();
        text_of(if rank == 1 { runtime.destroy() } else { meet(&communicator, &stream) })
    });
    let first = texts[0].lines().next().unwrap();
    assert!(first.starts_with("not_issued: rank 1 (rank 7 of the whole job, "), "{first}");
    assert!(first.ends_with("never issued the call: it has closed"), "{first}");
    assert_eq!(texts[0], texts[1]);
}

#[test]
fn ranks_that_wait_for_one_that_abandons_the_job_hear_of_it_in_a_call_and_in_a_vote() {
    for is_vote in [false, true] {
        on_threads(4, |rank, bootstrap| {
            let runtime = simulator().timeout(HOUR).setup_timeout(HOUR).init(bootstrap).unwrap();
            let (communicator, stream) = start(&runtime);
            let text = match rank {
                2 => return runtime.abandon(),
                _ if is_vote => text_of(runtime.world().alloc::<u8>(1)),
                _ => text_of(meet(&communicator, &stream)),
            };
            assert!(text.starts_with("died: rank 2 ") && text.contains("abandoned"), "{text}");
        });
    }
}

#[test]
fn blame_passes_through_a_rank_that_waits_in_an_allocation_on_a_subgroup() {
    job(3, simulator().timeout(SHORT_TIMEOUT), |rank| {
        let pair = rank.world.split((rank.number > 0).into()).unwrap();
        rank.communicator.prepare_collectives(&[]).unwrap();
        let error = match rank.number {
            0 => meet(&rank.communicator, &rank.stream).unwrap_err(),
            1 => pair.alloc::<u8>(1).map(drop).unwrap_err(),
            _ => idle_until_verdict(&rank.communicator),
        };
        let Error::Verdict(verdict) = error else { panic!("{error}") };
        assert_eq!((verdict.kind, &verdict.culprits[..]), (VerdictKind::NotIssued, &[2][..]));
        let chain = verdict.evidence.chain.iter().map(|link| (&link.waiters[..], link.awaited));
        assert_eq!(chain.collect::<Vec<_>>(), [(&[0][..], 1), (&[1][..], 2)]);
        assert_eq!(verdict.evidence.waiting, [0, 1]);
    });
}

#[test]
fn a_checkpoint_may_outlast_the_timeout_if_its_rank_says_so_and_the_usual_one_comes_back() {
    // Beyond both ten timeouts and a vote's own margin.
    let (timeout, checkpoint) = (SHORT_TIMEOUT * 3 / 5, Duration::from_millis(3600));
    job(3, simulator().timeout(timeout), |rank| {
        let pair = rank.world.split((rank.number < 2).into()).unwrap();
        rank.communicator.prepare_collectives(&[]).unwrap();
        if rank.number == 0 {
            let _guard = rank.communicator.timeout(HOUR).unwrap();
            thread::sleep(checkpoint);
        }
        // Rank 1 waits on the host, and rank 2 on the device.
        pair.host_all_gather(()).unwrap();
        meet(&rank.communicator, &rank.stream).unwrap();

        let text = text_of(match rank.number {
            0 => Err(idle_until_verdict(&rank.communicator)),
            _ => meet(&rank.communicator, &rank.stream),
        });
        assert!(text.contains("the timeout was 0.3 s") && text.contains("timeout()"), "{text}");
    });
}

#[test]
fn a_shorter_timeout_holds_for_the_calls_made_under_it() {
    job(2, simulator().timeout(HOUR), |rank| {
        rank.communicator.prepare_collectives(&[]).unwrap();
        assert!(matches!(
            rank.communicator.timeout(Duration::ZERO).map(drop),
            Err(Error::InvalidArgument { .. })
        ));
        if rank.number == 0 {
            let _guard = rank.communicator.timeout(SHORT_TIMEOUT).unwrap();
            rank.communicator.barrier(BarrierMode::Hybrid, &rank.stream).unwrap();
        }
        let text = idle_until_verdict(&rank.communicator).to_string();
        assert!(text.starts_with("not_issued: rank 1 ") && text.contains("was 0.5 s"), "{text}");
    });
}

#[test]
fn abort_ends_calls_and_votes_on_splits_but_nothing_above() {
    let (done, pause) = (Barrier::new(2), Duration::from_millis(200));
    on_threads(2, |rank, bootstrap| {
        let runtime = simulator().timeout(HOUR).setup_timeout(HOUR).init(bootstrap).unwrap();
        let (world, stream) = start(&runtime);
        let middle = runtime.world().split(0).unwrap();
        let inner = middle.split(0).unwrap();
        let [on_middle, on_inner] = [&middle, &inner]
            .map(|group| group.communicator().scratch_bytes(256 << 10).create().unwrap());
        on_inner.prepare_collectives(&[]).unwrap();
        if rank == 0 {
            thread::scope(|scope| {
                let call = scope.spawn(|| meet(&on_inner, &stream));
                let vote = scope.spawn(|| inner.host_all_gather(()).map(drop));
                while !(call.is_finished() && vote.is_finished()) {
                    thread::sleep(pause);
                    on_middle.abort();
                }
                assert_eq!(
                    [call, vote].map(|own| own.join().unwrap()),
                    [0, 1].map(|_| Err(Error::Aborted))
                );
            });
        }
        done.wait();
        meet(&world, &stream).unwrap();
    });
}

#[test]
fn every_wait_on_the_host_can_be_interrupted() {
    let done = Barrier::new(2);
    on_threads(2, |rank, bootstrap| {
        let is_wanted = Arc::new(AtomicBool::new(false));
        let builder = simulator().timeout(HOUR).setup_timeout(HOUR).interrupt_when(Arc::new({
            let is_wanted = Arc::clone(&is_wanted);
            move || is_wanted.swap(false, Ordering::Relaxed)
        }));
        let runtime = builder.init(bootstrap).unwrap();
        let (communicator, stream) = start(&runtime);
        let (world, split) = (runtime.world(), runtime.world().split(0).unwrap());
        let (data, freed) = (runtime.alloc::<u8>(1).unwrap(), split.alloc::<u8>(1).unwrap());
        if rank == 0 {
            let interrupted = |wait: &mut dyn FnMut() -> Result<()>| {
                is_wanted.store(true, Ordering::Relaxed);
                assert_eq!(wait(), Err(Error::Interrupted));
            };
            interrupted(&mut || meet(&communicator, &stream));
            interrupted(&mut || stream.download(&data).map(drop));
            interrupted(&mut || stream.upload(&data, &[1]));
            let mut freed = Some(freed);
            interrupted(&mut || freed.take().unwrap().free());
            interrupted(&mut || world.host_all_gather(()).map(drop));
            assert_eq!(world.host_all_gather(()), Err(Error::Aborted));
        }
        done.wait();
        // The call that was queued goes on.
        if rank == 1 {
            communicator.barrier(BarrierMode::Hybrid, &stream).unwrap();
        }
        communicator.synchronize(&stream).unwrap();
        done.wait();
    });
}

#[test]
fn a_forked_child_is_refused_work_and_may_close_everything_without_harm() {
    on_threads(2, |rank, bootstrap| {
        let runtime = simulator().init(bootstrap).unwrap();
        let (communicator, stream) = start(&runtime);
        // SAFETY: the child takes no lock of another thread's, and ends without unwinding.
        match if rank == 0 { unsafe { libc::fork() } } else { -1 } {
            -1 => assert_eq!(rank, 1),
            0 => {
                let is_refused = matches!(meet(&communicator, &stream), Err(Error::Unsupported(_)));
                communicator.abort();
                let is_closed = communicator.destroy().and(runtime.destroy()).is_ok();
                // SAFETY: it ends the child.
                unsafe { libc::_exit(if is_refused && is_closed { 0 } else { 1 }) }
            }
            child => {
                let mut status = -1;
                // SAFETY: the pointer is to a live local.
                unsafe { libc::waitpid(child, &mut status, 0) };
                assert_eq!(status, 0);
            }
        }
        meet(&communicator, &stream).unwrap();
        runtime.destroy().unwrap();
    });
}

#[test]
fn a_rank_that_is_late_once_in_each_step_of_16_calls_is_a_straggler() {
    let found = on_threads(2, |rank, bootstrap| {
        let runtime = simulator().init(bootstrap).unwrap();
        let (communicator, stream) = start(&runtime);
        for call in 0..16 * 24 {
            if (rank, call % 16) == (1, 0) {
                thread::sleep(Duration::from_millis(150));
            }
            meet(&communicator, &stream).unwrap();
        }
        Vec::from_iter(communicator.waits().unwrap().stragglers().iter().map(|late| late.rank))
    });
    assert_eq!(found, [[1], [1]]);
}

#[test]
fn the_last_puts_of_a_rank_that_drops_its_stream_at_once_still_arrive() {
    on_threads(2, |_, bootstrap| {
        let runtime = simulator().domain_size(1).init(bootstrap).unwrap();
        let (communicator, _) = start(&runtime);
        for _ in 0..30 {
            let stream = runtime.stream().unwrap();
            communicator.barrier(BarrierMode::Hybrid, &stream).unwrap();
            drop(stream);
            while communicator.dump_state().finished < communicator.dump_state().enqueued {
                assert_eq!(communicator.poll_error(), None);
                thread::sleep(Duration::from_millis(1));
            }
        }
    });
}

#[test]
fn all_ranks_that_have_dropped_the_communicator_are_named_at_once() {
    on_threads(3, |rank, bootstrap| {
        let runtime = simulator().timeout(HOUR).init(bootstrap).unwrap();
        let ((kept, stream), (dropped, _)) = (start(&runtime), start(&runtime));
        let text = if rank == 1 {
            text_of(meet(&dropped, &stream))
        } else {
            drop(dropped);
            idle_until_verdict(&kept).to_string()
        };
        assert!(text.starts_with("not_issued: ranks 0, 2 "), "{text}");
        assert!(text.contains("it has dropped the communicator"), "{text}");
    });
}
