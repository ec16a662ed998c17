//! Verdicts on roots, reductions, and sends and receives.

use std::time::Duration;

use symheap::{
    AllReduce, BarrierMode, Counts, DeviceSlice, Dtype, Error, Operation, Reduction, Result,
    Transfer, Verdict, VerdictKind, testing::Tamper,
};

use crate::harness::{Rank, idle_until_verdict, job, simulator};

/// For verdicts that need no timeout, and for those that do.
const NEVER: Duration = Duration::from_secs(3600);
const SOON: Duration = Duration::from_secs(2);

/// The one verdict of a job of so many domains of so many ranks, in which each rank queues `calls`.
fn verdict_of(
    (domains, size): (usize, usize),
    timeout: Duration,
    operations: &[(Operation, Reduction)],
    calls: impl Fn(&Rank, [DeviceSlice<f32>; 2]) -> Result<()> + Sync,
) -> Verdict {
    let builder = simulator().domain_size(size).timeout(timeout);
    let mut verdicts = job(domains * size, builder, |rank| {
        for &(operation, reduction) in operations {
            rank.communicator.prepare_operation(operation, reduction, Dtype::Fp32).unwrap();
        }
        let buffers = [0; 2].map(|_| rank.runtime.alloc::<f32>(96).unwrap());
        match calls(rank, buffers.each_ref().map(|own| own.as_slice())).err() {
            Some(Error::Verdict(verdict)) => *verdict,
            Some(other) => panic!("{other}"),
            None => match idle_until_verdict(&rank.communicator) {
                Error::Verdict(verdict) => *verdict,
                other => panic!("{other}"),
            },
        }
    });
    verdicts.dedup();
    assert_eq!(verdicts.len(), 1);
    verdicts.remove(0)
}

#[track_caller]
fn assert_says(verdict: &Verdict, kind: VerdictKind, culprits: &[usize], words: &str) {
    assert_eq!((verdict.kind, &verdict.culprits[..]), (kind, culprits), "{verdict}");
    assert!(verdict.to_string().contains(words), "{verdict}");
}

const SENDS: &[(Operation, Reduction)] =
    &[(Operation::Send, Reduction::Sum), (Operation::Barrier, Reduction::Sum)];
const SHAPES: [(usize, usize); 2] = [(1, 3), (3, 1)];

#[test]
fn another_root_reduction_or_operation_is_named() {
    let sum_of = |operation| (operation, Reduction::Sum);
    for shape in SHAPES {
        let verdict =
            verdict_of(shape, NEVER, &[sum_of(Operation::Broadcast)], |rank, [data, _]| {
                rank.communicator.broadcast(data, data, rank.number / 2, &rank.stream)
            });
        assert_says(
            &verdict,
            VerdictKind::ArgumentsDiffer,
            &[2],
            "root: 0 on ranks 0-1; 1 on rank 2",
        );

        let operations = [sum_of(Operation::AllToAll), sum_of(Operation::Broadcast)];
        let verdict =
            verdict_of(shape, NEVER, &operations, |rank, [input, output]| match rank.number {
                0 => rank.communicator.broadcast(input, output, 0, &rank.stream),
                _ => rank.communicator.all_to_all(input, output, &rank.stream),
            });
        assert_says(
            &verdict,
            VerdictKind::ArgumentsDiffer,
            &[0],
            "operation: all_to_all on ranks 1-2",
        );
    }
    let verdict = verdict_of(SHAPES[0], NEVER, &[], |rank, [data, _]| {
        let reduction = if rank.number == 1 { Reduction::Max } else { Reduction::Sum };
        let call = AllReduce::in_place(data).reduction(reduction);
        rank.communicator.prepare_calls(&[call])?;
        rank.communicator.all_reduce(&call, &rank.stream).map(drop)
    });
    assert_says(
        &verdict,
        VerdictKind::ArgumentsDiffer,
        &[1],
        "reduction: sum on ranks 0, 2; max on rank 1",
    );
}

#[test]
fn split_sizes_that_differ_are_named_with_both_sides() {
    for shape in SHAPES {
        let verdict = verdict_of(
            shape,
            NEVER,
            &[(Operation::AllToAllV, Reduction::Sum)],
            |rank, [input, output]| {
                let expected = if rank.number == 2 { [5, 8, 8] } else { [8; 3] };
                let [from, to] = [&[8; 3], &expected].map(|counts| Counts::Host(counts));
                rank.communicator.all_to_all_v(input, from, output, to, &rank.stream)
            },
        );
        let words = "bytes: 32 sent on rank 0; 20 expected on rank 2";
        assert_says(&verdict, VerdictKind::ArgumentsDiffer, &[0, 2], words);
    }
}

#[test]
fn a_send_that_nobody_receives_names_the_receiver() {
    for shape in SHAPES {
        let verdict = verdict_of(shape, SOON, SENDS, |rank, [data, _]| match rank.number {
            0 => rank.communicator.send(data, 2, &rank.stream),
            _ => Ok(()),
        });
        assert_says(&verdict, VerdictKind::NotIssued, &[2], "has not started the matching receive");
        assert_eq!((verdict.evidence.operation, verdict.call), (Some(Operation::Send), None));
    }
}

#[test]
fn a_pipeline_is_followed_to_the_stage_that_sends_nothing() {
    let verdict = verdict_of(SHAPES[0], SOON, SENDS, |rank, [data, _]| match rank.number {
        0 => Ok(()),
        own => rank.communicator.recv(data, own - 1, &rank.stream),
    });
    assert_says(&verdict, VerdictKind::NotIssued, &[0], "has not started the matching send");
    assert_eq!(verdict.evidence.waiting, [1, 2]);
}

#[test]
fn a_rank_that_goes_on_to_a_collective_without_its_receive_is_named() {
    let verdict = verdict_of(
        SHAPES[0],
        SOON,
        SENDS,
        |Rank { number, communicator, stream, .. }, [data, _]| {
            if *number == 0 {
                communicator.send(data, 1, stream)?;
            }
            communicator.barrier(BarrierMode::Hybrid, stream)
        },
    );
    let words = "matching receive, but waits for rank 0 in call 0 (barrier)";
    assert_says(&verdict, VerdictKind::NotIssued, &[1], words);
}

#[test]
fn ranks_that_all_send_first_are_told_to_group_their_messages() {
    let verdict = verdict_of(SHAPES[0], SOON, SENDS, |rank, [data, _]| {
        rank.communicator.send(data, (rank.number + 1) % 3, &rank.stream)
    });
    assert_says(&verdict, VerdictKind::NotIssued, &[0, 1, 2], "issue them together");
}

#[test]
fn a_chunk_that_is_never_announced_is_a_lost_signal() {
    for shape in SHAPES {
        let verdict = verdict_of(
            shape,
            SOON,
            SENDS,
            |Rank { number, communicator, stream, .. }, [own, theirs]| {
                if *number == 1 {
                    communicator.tamper_with_next_call(Tamper::DropSignal);
                }
                let ring = [
                    Transfer::send(own, (number + 1) % 3),
                    Transfer::recv(theirs, (number + 2) % 3),
                ];
                communicator.transfer(&ring, stream)
            },
        );
        assert_says(&verdict, VerdictKind::SignalLost, &[1], "phase: transfer");
    }
}
