//! Vector clocks: what each thread is known to come after.

use std::rc::Rc;

use super::super::abi::Proxy;

/// A CUDA thread, or a rank's stream or NIC. A thread's number is reused by the rank's next kernel.
pub(super) type Actor = usize;

/// For each actor, the time up to which its accesses are ordered before the holder's. Then the
/// same again for each other proxy: what a fence for that proxy has covered.
#[derive(Clone)]
pub(super) struct VectorClock(Rc<[u32]>);

const PROXIES: usize = 3;

impl VectorClock {
    pub fn nothing(actors: usize) -> Self {
        Self(vec![0; PROXIES * actors].into())
    }

    fn actors(&self) -> usize {
        self.0.len() / PROXIES
    }

    pub fn covers(&self, proxy: Proxy, actor: Actor, time: u32) -> bool {
        self.0[proxy as usize * self.actors() + actor] >= time
    }

    pub fn time_of(&self, actor: Actor) -> u32 {
        self.0[actor]
    }

    pub fn learn(&mut self, actor: Actor, time: u32) {
        Rc::make_mut(&mut self.0)[actor] = time;
    }

    pub fn join(&mut self, other: &Self) {
        if !self.is(other) {
            let own = Rc::make_mut(&mut self.0);
            own.iter_mut().zip(&*other.0).for_each(|(own, other)| *own = (*own).max(*other));
        }
    }

    pub fn fence(&mut self, proxy: Proxy) {
        let actors = self.actors();
        Rc::make_mut(&mut self.0).copy_within(..actors, proxy as usize * actors);
    }

    /// Cheap, and never true of two that differ.
    pub fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}
