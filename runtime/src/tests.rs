//! What the public API neither shows nor lets a test bring about.

use std::{sync::Arc, thread, time::Duration};

use parking_lot::Mutex;

use crate::{
    backend::{Event, Function, Graph, Queue},
    bootstrap::ThreadBootstrap,
    collective::{AllReduce, BarrierMode},
    runtime::Runtime,
    stream::Stream,
    types::{Backend, Error, LaunchShape, Result, VERDICT_TIME},
};

/// Runs nothing, and notes whether each kernel was launched with PDL.
struct Launches(Arc<Mutex<Vec<bool>>>);

fn refuse<T>() -> Result<T> {
    Err(Error::Unsupported("only launches are expected".into()))
}

#[rustfmt::skip]
impl Queue for Launches {
    unsafe fn launch(&self, _: Function, shape: LaunchShape, _: &[u64]) -> Result<()> {
        self.0.lock().push(shape.pdl);
        Ok(())
    }

    fn raw(&self) -> usize { 0 }
    fn synchronize_for(&self, _: Duration) -> Result<bool> { refuse() }
    fn capture_id(&self) -> Result<Option<u64>> { Ok(None) }
    unsafe fn copy(&self, _: u64, _: u64, _: usize) -> Result<()> { refuse() }
    unsafe fn fill(&self, _: u64, _: u8, _: usize) -> Result<()> { refuse() }
    unsafe fn upload(&self, _: u64, _: &[u8]) -> Result<()> { refuse() }
    unsafe fn download(&self, _: &mut [u8], _: u64) -> Result<()> { refuse() }
    fn record(&self, _: &dyn Event) -> Result<()> { refuse() }
    fn wait(&self, _: &dyn Event) -> Result<()> { refuse() }
    fn synchronize(&self) -> Result<()> { refuse() }
    fn begin_capture(&self) -> Result<()> { refuse() }
    fn end_capture(&self) -> Result<Box<dyn Graph>> { refuse() }
    unsafe fn replay(&self, _: &dyn Graph) -> Result<()> { refuse() }
}

#[test]
fn every_collective_uses_pdl_only_if_the_caller_chose_it() -> Result<()> {
    let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
    let (input, output) = (runtime.alloc::<f32>(4)?, runtime.alloc::<f32>(4)?);
    for pdl in [false, true] {
        let launches = Arc::default();
        let stream =
            Stream::new(&runtime.context, Box::new(Launches(Arc::clone(&launches))), false)?;
        let communicator = runtime.world().communicator().pdl(pdl).create()?;
        communicator.all_gather(&input, &output, &stream)?;
        communicator.reduce_scatter(&input, &output, &stream)?;
        communicator.barrier(BarrierMode::Hybrid, &stream)?;
        communicator.all_reduce(&AllReduce::new(&input, &output).pdl(!pdl), &stream)?;
        assert_eq!(*launches.lock(), [pdl, pdl, pdl, !pdl]);
    }
    runtime.destroy()
}

#[test]
fn a_rank_that_compiles_may_outlast_the_step_timeout_but_one_that_sleeps_may_not() {
    let timeout = Duration::from_millis(500);
    let pause = || thread::sleep(4 * timeout + VERDICT_TIME);
    let vote = |bootstrap, is_late: bool, is_compiling: bool| {
        let builder = Runtime::builder().backend(Backend::Sim).timeout(timeout);
        let runtime = builder.step_timeout(timeout).init(bootstrap)?;
        match (is_late, is_compiling) {
            (true, true) => runtime.context.watchdog.shared.while_compiling(pause),
            (true, false) => pause(),
            (false, _) => {}
        }
        runtime.world().host_all_gather(())?;
        runtime.destroy()
    };
    thread::scope(|scope| {
        let jobs = [true, false].map(|is_compiling| {
            let ranks = ThreadBootstrap::world(2).into_iter().zip([false, true]);
            let ranks =
                ranks.map(|(own, is_late)| scope.spawn(move || vote(own, is_late, is_compiling)));
            ranks.collect::<Vec<_>>()
        });
        let [compiling, sleeping] =
            jobs.map(|ranks| ranks.into_iter().map(|own| own.join().unwrap()));
        assert_eq!(compiling.collect::<Vec<_>>(), [Ok(()), Ok(())]);
        let sleeping = Vec::from_iter(sleeping);
        assert!(
            matches!(&sleeping[..], [Err(Error::RanksMissing { ranks, .. }), Err(_)] if *ranks == [1]),
            "{sleeping:?}"
        );
    });
}
