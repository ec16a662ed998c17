use std::time::Duration;

use symheap::{AllReduce, DeviceSlice, Dtype, Error, Method, bf16};

use crate::harness::{SHORT_TIMEOUT, job, simulator};

#[test]
fn when_a_rank_never_arrives_no_other_reports_success() {
    job(3, simulator().timeout(SHORT_TIMEOUT), |rank| {
        let buffer = rank.world.alloc::<f32>(1000).unwrap();
        for (method, count) in Method::all().zip([1000, 0].into_iter().cycle()) {
            let communicator = rank.world.communicator().create().unwrap();
            communicator.prepare(&[method], &[Dtype::Fp32]).unwrap();
            let call =
                AllReduce::in_place(buffer.as_slice().slice(..count).unwrap()).method(method);
            let hold = rank.stream.hold(Duration::from_secs(60)).unwrap();
            for _ in 0..if rank.number == 2 { 1 } else { 50 } {
                communicator.all_reduce(&call, &rank.stream).unwrap();
            }
            drop(hold);
            match communicator.synchronize(&rank.stream) {
                Ok(()) => assert_eq!(rank.number, 2, "{method}"),
                Err(Error::Timeout(wait)) => {
                    assert_eq!((wait.rank, wait.call), (rank.number, Some(1)), "{method}");
                    let again = communicator.all_reduce(&call, &rank.stream);
                    assert_eq!(again, Err(Error::Timeout(wait)));
                }
                Err(other) => panic!("{method}: {other}"),
            }
            communicator.destroy().unwrap();
        }
    });
}

#[test]
fn ranks_that_disagree_all_fail_and_touch_no_buffer() {
    job(2, simulator().timeout(SHORT_TIMEOUT), |rank| {
        let buffer = rank.world.alloc::<f32>(1000).unwrap();
        let part = |range: std::ops::Range<usize>| buffer.as_slice().slice(range).unwrap();
        let usual = AllReduce::in_place(part(0..500)).method(Method::TwoShot);
        let others = [
            AllReduce::in_place(part(0..498)).method(Method::TwoShot),
            AllReduce::in_place(part(4..504)).method(Method::TwoShot),
            AllReduce::in_place(part(0..250).cast::<bf16>().unwrap()).method(Method::TwoShot),
            usual.method(Method::OneShot),
        ];
        for other in others {
            let communicator = rank.world.communicator().create().unwrap();
            rank.stream.upload(&buffer, &[1.0; 1000]).unwrap();
            communicator.all_reduce(&[usual, other][rank.number], &rank.stream).unwrap();
            assert!(communicator.synchronize(&rank.stream).is_err());
            communicator.destroy().unwrap();
            assert_eq!(rank.stream.download(&buffer).unwrap(), [1.0; 1000]);
        }
    });
}

#[test]
fn abort_ends_a_wait_that_would_last_an_hour() {
    job(2, simulator().timeout(Duration::from_secs(3600)), |rank| {
        let buffer = rank.runtime.alloc::<f32>(8).unwrap();
        if rank.number == 0 {
            rank.communicator.all_reduce(&AllReduce::in_place(&buffer), &rank.stream).unwrap();
            rank.communicator.abort();
            assert_eq!(rank.communicator.synchronize(&rank.stream), Err(Error::Aborted));
        }
    });
}

#[test]
fn bad_buffers_get_typed_errors_and_leave_the_communicator_usable() {
    fn blamed<T>(result: symheap::Result<T>) -> String {
        match result.map(drop) {
            Err(Error::InvalidArgument { argument, .. }) => argument,
            other => panic!("{other:?}"),
        }
    }
    job(1, simulator(), |rank| {
        let buffer = rank.world.alloc::<f32>(16).unwrap();
        let part = |range: std::ops::Range<usize>| buffer.as_slice().slice(range).unwrap();
        let run = |call| rank.communicator.all_reduce(&call, &rank.stream);
        assert_eq!(blamed(run(AllReduce::new(part(0..8), part(8..15)))), "output");
        assert_eq!(blamed(run(AllReduce::new(part(0..8), part(4..12)))), "output");
        assert_eq!(
            blamed(run(AllReduce::new(part(0..8), part(8..12).cast::<bf16>().unwrap()))),
            "output"
        );
        assert_eq!(blamed(buffer.as_slice().slice(9..17)), "range");
        assert_eq!(blamed(part(0..8).as_bytes().slice(1..9).unwrap().typed(Dtype::Bf16)), "slice");
        // SAFETY: the view is never made.
        assert_eq!(blamed(unsafe { DeviceSlice::<f32>::from_raw(0, 4) }), "address");
        assert_eq!(blamed(rank.world.alloc::<f32>(usize::MAX)), "len");
        assert_eq!(blamed(rank.world.communicator().scratch_bytes(1).create()), "scratch_bytes");

        let other = simulator().init(symheap::ThreadBootstrap::alone()).unwrap();
        let foreign = other.alloc::<f32>(8).unwrap();
        assert_eq!(blamed(run(AllReduce::new(&foreign, part(0..8)))), "input");
        assert_eq!(rank.sum(Method::Auto, &[3.0], part(0..1), part(1..2)), [3.0]);
    });
}
