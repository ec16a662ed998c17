//! Safe code cannot reach memory that was freed, unmapped or handed out again.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use symheap::{
    AllReduce, BarrierMode, DeviceSlice, Epilogue, Error, Graph, KernelArgs, LaunchShape, Method,
};

use crate::harness::{Rank, job, simulator};

const MIB: usize = 1 << 20;

impl Rank {
    /// The whole MiB of device memory in use, once all that can be freed has been.
    fn mib_in_use(&self) -> usize {
        drop(self.runtime.alloc::<u8>(1).unwrap());
        self.runtime.memory_in_use().unwrap().0 / MIB
    }

    fn capture_sum(&self, call: AllReduce<'_>) -> Graph {
        self.stream.capture(|| self.communicator.all_reduce(&call, &self.stream).map(drop)).unwrap()
    }

    #[track_caller]
    fn assert_refuses(&self, graph: &Graph) {
        let refusal = self.stream.replay(graph).unwrap_err().to_string();
        assert_eq!(refusal, "invalid graph: it uses memory that was freed or unregistered");
    }
}

#[test]
fn a_graph_refuses_to_run_once_any_memory_of_any_of_its_steps_is_freed() {
    job(2, simulator(), |rank| {
        let (communicator, stream) = (&rank.communicator, &rank.stream);
        let others = [8, 8, 8, 4].map(|len| rank.runtime.alloc::<f32>(len).unwrap());
        let [a, b, c, half] = others.each_ref().map(|buffer| buffer.as_slice());
        let fused = |gamma| AllReduce::new(a, a).epilogue(Epilogue::new(b, gamma).norm_out(c));
        let freed = rank.world.alloc::<f32>(8).unwrap();
        let view = freed.as_slice();
        let uses: [&dyn Fn() -> symheap::Result<()>; 8] = [
            &|| stream.fill(view, 0),
            &|| stream.copy(a, view),
            &|| communicator.all_reduce(&AllReduce::new(view, a), stream).map(drop),
            &|| communicator.all_reduce(&AllReduce::new(a, view.as_ordinary()), stream).map(drop),
            &|| communicator.all_reduce(&fused(view), stream).map(drop),
            &|| communicator.epilogue_alone(&fused(view), stream),
            &|| communicator.all_gather(half, view, stream),
            &|| communicator.reduce_scatter(view, half, stream),
        ];
        let graphs = uses.map(|work| stream.capture(work).unwrap());
        let unrelated = rank.capture_sum(AllReduce::in_place(a));
        graphs.iter().for_each(|graph| stream.replay(graph).unwrap());

        freed.free().unwrap();
        graphs.iter().for_each(|graph| rank.assert_refuses(graph));
        stream.upload(a, &[1.0; 8]).unwrap();
        stream.replay(&unrelated).unwrap();
        assert_eq!(stream.download(a).unwrap(), [2.0; 8]);
    });
}

#[test]
fn a_graph_of_copies_refuses_to_run_once_its_session_buffer_is_destroyed() {
    job(2, simulator(), |rank| {
        let input = rank.runtime.alloc::<u8>(64).unwrap();
        let buffer = rank.communicator.session_buffer(256, 1).unwrap();
        buffer.set_overlap_from(0);
        let gather = || {
            let session = buffer.open(&rank.stream)?;
            session.all_gather(&input)?.wait()?;
            session.end()
        };
        let graph = rank.stream.capture(gather).unwrap();
        rank.stream.replay(&graph).unwrap();
        buffer.destroy().unwrap();
        rank.assert_refuses(&graph);
    });
}

#[test]
fn no_kernel_of_a_graph_runs_once_its_communicator_is_destroyed() {
    job(2, simulator(), |rank| {
        let communicator = rank.world.communicator().create().unwrap();
        let [data, gamma, norm] = [0; 3].map(|_| rank.runtime.alloc::<f32>(3).unwrap());
        let residual = rank.runtime.alloc::<f32>(3).unwrap();
        let epilogue = Epilogue::new(&residual, &gamma).norm_out(&norm);
        let call = AllReduce::in_place(&data).epilogue(epilogue);
        assert!(communicator.supports(&call).unwrap().has_second_kernel());
        let graph = rank.stream.capture(|| communicator.all_reduce(&call, &rank.stream).map(drop));
        communicator.destroy().unwrap();

        rank.stream.upload(&norm, &[7.0; 3]).unwrap();
        rank.stream.replay(&graph.unwrap()).unwrap();
        assert_eq!(rank.stream.download(&norm).unwrap(), [7.0; 3]);
    });
}

#[test]
fn a_graph_refuses_to_run_once_its_memory_is_unregistered() {
    job(2, simulator(), |rank| {
        let buffer = rank.runtime.alloc::<f32>(64).unwrap();
        let registration = rank.world.register(&buffer).unwrap();
        let sum = |view| rank.capture_sum(AllReduce::in_place(view).method(Method::TwoShot));
        let view: DeviceSlice<f32> = registration.as_slice();
        let (direct, staged) = (sum(view), sum(view.as_ordinary()));
        // SAFETY: both graphs are symheap's own.
        unsafe { registration.unregister() }.unwrap();
        rank.assert_refuses(&direct);
        rank.stream.replay(&staged).unwrap();
    });
}

#[test]
fn memory_stays_allocated_for_as_long_as_peers_map_it() {
    job(2, simulator(), |rank| {
        let communicator = rank.world.communicator().create().unwrap();
        let before = rank.mib_in_use();
        // Its own MiB, and the peer's that it maps.
        let mapped = before + 2;
        let new_buffer = || rank.runtime.alloc::<f32>(MIB / 4).unwrap();

        let buffer = new_buffer();
        let call =
            AllReduce::in_place(buffer.as_slice().slice(..64).unwrap()).method(Method::TwoShot);
        communicator.registering(|| communicator.all_reduce(&call, &rank.stream)).unwrap();
        drop(buffer);
        assert_eq!(rank.mib_in_use(), mapped);
        communicator.destroy().unwrap();
        assert_eq!(rank.mib_in_use(), before);

        let buffer = new_buffer();
        assert!(rank.world.register(&buffer).unwrap().is_shared());
        drop(buffer);
        assert_eq!(rank.mib_in_use(), mapped);
    });
}

#[test]
fn memory_is_not_kept_when_a_peer_could_not_share_its_own() {
    job(2, simulator(), |rank| {
        let before = rank.mib_in_use();
        let buffer = rank.runtime.alloc::<u8>(MIB).unwrap();
        // Only aligned memory can be shared.
        let view = buffer.as_slice().slice(rank.number..rank.number + 64).unwrap();
        assert!(!rank.world.register(view).unwrap().is_shared());
        drop(buffer);
        assert_eq!(rank.mib_in_use(), before);
    });
}

#[test]
fn a_graph_keeps_the_buffers_that_it_uses_and_no_others() {
    job(1, simulator(), |rank| {
        let before = rank.mib_in_use();
        let [used, unused] = [1, 4].map(|mib| rank.runtime.alloc::<f32>(mib * MIB / 4).unwrap());
        let graph = rank.capture_sum(AllReduce::in_place(used.as_slice().slice(..4).unwrap()));
        drop((used, unused));
        assert_eq!(rank.mib_in_use(), before + 1);
        rank.stream.replay(&graph).unwrap();
        drop(graph);
        assert_eq!(rank.mib_in_use(), before);
    });
}

#[test]
fn a_graph_outlives_its_dropped_communicator() {
    job(2, simulator(), |rank| {
        let communicator = rank.world.communicator().create().unwrap();
        let data = rank.runtime.alloc::<f32>(4).unwrap();
        let sum = || communicator.all_reduce(&AllReduce::in_place(&data), &rank.stream).map(drop);
        let graph = rank.stream.capture(sum).unwrap();
        drop(communicator);
        rank.mib_in_use();
        rank.stream.upload(&data, &[1.0; 4]).unwrap();
        rank.stream.replay(&graph).unwrap();
        assert_eq!(rank.stream.download(&data).unwrap(), [2.0; 4]);
    });
}

#[test]
fn a_graph_with_a_users_kernel_keeps_a_buffer_that_it_knows_only_by_address() {
    const SOURCE: &str = r#"
        #include "symheap.cuh"
        struct Args { unsigned *word; };
        SYMHEAP_KERNEL(set, Args, 32) { *args.word = 1; }
    "#;
    job(1, simulator(), |rank| {
        let (kernel, before) = (rank.world.kernel(SOURCE, "set").unwrap(), rank.mib_in_use());
        let buffer = rank.runtime.alloc::<u8>(MIB).unwrap();
        let arguments = KernelArgs::new().value(buffer.as_slice().address());
        // SAFETY: the argument is the kernel's struct, and points into the buffer.
        let launch = || unsafe { kernel.launch(&rank.stream, LaunchShape::new(1, 1), &arguments) };
        let graph = rank.stream.capture(launch).unwrap();
        drop(buffer);
        assert_eq!(rank.mib_in_use(), before + 1);
        drop(graph);
        assert_eq!(rank.mib_in_use(), before);
    });
}

/// Otherwise the graph could record the download, and with it a pointer into a dead vector.
#[test]
fn a_capture_does_not_begin_in_the_middle_of_another_threads_download() {
    job(1, simulator(), |rank| {
        let (buffer, stream) = (rank.runtime.alloc::<u8>(1).unwrap(), &rank.stream);
        // A download that comes too late is refused, and shows nothing.
        let overlaps = |head_start: Duration| {
            let (hold, is_held) =
                (stream.hold(Duration::from_secs(60)).unwrap(), AtomicBool::new(true));
            thread::scope(|scope| {
                let download = scope.spawn(|| stream.download(&buffer));
                thread::sleep(head_start);
                let capture = scope.spawn(|| {
                    let mut began_early = false;
                    let note = || {
                        began_early = is_held.load(Ordering::SeqCst);
                        thread::sleep(2 * head_start);
                        Ok::<_, Error>(())
                    };
                    stream.capture(note).map(|_| began_early).unwrap()
                });
                thread::sleep(head_start);
                is_held.store(false, Ordering::SeqCst);
                drop(hold);
                download.join().unwrap().ok().map(|_| capture.join().unwrap())
            })
        };
        let mut head_starts = [50, 500, 5000].map(Duration::from_millis).into_iter();
        assert_eq!(head_starts.find_map(overlaps), Some(false));
    });
}

#[test]
fn a_call_follows_the_earlier_calls_of_a_stream_that_is_being_captured() {
    job(1, simulator(), |rank| {
        let (buffer, other) =
            (rank.runtime.alloc::<u8>(1).unwrap(), rank.runtime.stream().unwrap());
        let barrier = |stream| rank.communicator.barrier(BarrierMode::Hybrid, stream);
        rank.communicator.prepare_collectives(&[]).unwrap();
        rank.stream.sleep(Duration::from_millis(200)).unwrap();
        rank.stream.fill(&buffer, 1).unwrap();
        barrier(&rank.stream).unwrap();
        rank.stream.capture(|| barrier(&other)).unwrap();
        assert_eq!(other.download(&buffer).unwrap(), [1]);
    });
}

#[test]
fn a_panic_ends_a_capture_and_a_registering_scope() {
    job(2, simulator(), |rank| {
        let (communicator, stream) = (&rank.communicator, &rank.stream);
        let panics = || -> symheap::Result<()> { resume_unwind(Box::new(())) };
        let capture = || communicator.registering(|| stream.capture(panics));
        assert!(catch_unwind(AssertUnwindSafe(capture)).is_err());

        let data = rank.runtime.alloc::<f32>(4).unwrap();
        stream.upload(&data, &[1.0; 4]).unwrap();
        let call = AllReduce::in_place(&data).method(Method::TwoShot);
        assert!(communicator.all_reduce(&call, stream).unwrap().is_staged());
        assert_eq!(stream.download(&data).unwrap(), [2.0; 4]);
    });
}
