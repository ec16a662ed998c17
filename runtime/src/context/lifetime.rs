//! When device memory may be freed, unmapped or handed out again.
//!
//! Three things can still use memory after its owner has let go of it:
//!
//! - Work that is queued. Every release waits for the device first, so such work needs no bookkeeping.
//! - A graph. It holds a [`Token`] for each piece of memory that it uses. Dropping the owner then
//!   releases nothing. An explicit, collective release revokes the token, and the graph refuses to run.
//! - A peer that maps it. Its token is held here until all members have unmapped it.

use std::{
    collections::HashMap,
    mem::{self, ManuallyDrop},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::{
    backend::{Device, MemoryKind},
    process::{Interrupt, Process},
    types::{Error, Result},
};

/// A claim on some memory. Clones are the same claim.
#[derive(Clone, Default)]
pub(crate) struct Token(Arc<Claim>);

#[derive(Default)]
struct Claim {
    is_revoked: AtomicBool,
    /// What it depends on.
    parts: Vec<Token>,
    _allocation: Option<Allocation>,
}

impl Token {
    /// One claim on all of `parts`.
    pub fn joining<'a>(parts: impl IntoIterator<Item = &'a Token>) -> Self {
        Self(Arc::new(Claim { parts: parts.into_iter().cloned().collect(), ..Claim::default() }))
    }

    /// The same for all clones.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn is_revoked(&self) -> bool {
        self.0.is_revoked.load(Ordering::Relaxed) || self.0.parts.iter().any(Self::is_revoked)
    }
}

/// Memory outside the symmetric heap.
struct Allocation {
    lifetimes: Arc<Lifetimes>,
    address: u64,
    kind: MemoryKind,
}

/// Freeing waits for running kernels, which may wait for peers, and `Drop` must not. So dropped
/// memory is only noted, and freed by a later allocation or by teardown.
struct Dropped {
    address: u64,
    kind: MemoryKind,
    /// The claims on all memory that were live when it was dropped.
    claims: Vec<Weak<Claim>>,
}

/// This rank's side of one registration.
struct Registered {
    imports: Vec<u64>,
    /// It claims the exported memory, and a mere drop must not free what a peer may be using.
    token: ManuallyDrop<Token>,
}

/// While it is held, teardown cannot start.
pub(crate) type Open<'a> = RwLockReadGuard<'a, bool>;

/// While it is held, a stream is being captured, and nothing may wait for the device.
pub(crate) struct Capture<'a>(&'a AtomicUsize);

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

pub(crate) struct Lifetimes {
    device: Arc<dyn Device>,
    interrupt: Interrupt,
    /// The one that owns the memory.
    pub process: Process,
    is_closed: RwLock<bool>,
    /// Read by steps that would wreck a capture, and written to begin one.
    capture_gate: RwLock<()>,
    captures: AtomicUsize,
    /// Read from a graph's check of its tokens until it is queued, and written to revoke one.
    replay_gate: RwLock<()>,
    claims_on_all: Mutex<Vec<Weak<Claim>>>,
    dropped: Mutex<Vec<Dropped>>,
    /// By the id of the registration's token.
    mapped: Mutex<HashMap<usize, Registered>>,
}

impl Lifetimes {
    pub fn new(device: Arc<dyn Device>, interrupt: Interrupt) -> Arc<Self> {
        Arc::new(Self {
            device,
            interrupt,
            process: Process::here(),
            is_closed: RwLock::default(),
            capture_gate: RwLock::default(),
            captures: 0.into(),
            replay_gate: RwLock::default(),
            claims_on_all: Mutex::default(),
            dropped: Mutex::default(),
            mapped: Mutex::default(),
        })
    }

    pub fn enter(&self) -> Result<Open<'_>> {
        self.process.refuse_child()?;
        let is_closed = self.is_closed.read_recursive();
        if *is_closed { Err(Error::Closed) } else { Ok(is_closed) }
    }

    pub fn refuse_work(&self) {
        *self.is_closed.write() = true;
    }

    /// Refuses more work, waits for what is queued, and releases all that only this rank could use.
    pub fn close(&self) -> Result<()> {
        self.refuse_work();
        self.wait_for_device()?;
        // SAFETY: the device is idle, and stays so.
        unsafe { self.device.unload_all() }?;
        let registrations: Vec<usize> = self.mapped.lock().keys().copied().collect();
        // SAFETY: the same.
        registrations.into_iter().try_for_each(|id| unsafe { self.close_imports(id) })?;
        self.free(mem::take(&mut *self.dropped.lock()))
    }

    /// Waits until no step that would wreck a capture is under way.
    pub fn begin_capture(&self) -> Capture<'_> {
        let _gate = self.capture_gate.write();
        self.captures.fetch_add(1, Ordering::Relaxed);
        Capture(&self.captures)
    }

    /// Runs `work`, which may wait for the device, unless some thread is capturing.
    pub fn outside_capture<T>(&self, action: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _gate = self.capture_gate.read_recursive();
        if self.captures.load(Ordering::Acquire) > 0 {
            let reason = format!("cannot {action} while a graph is being captured");
            return Err(Error::invalid("call", reason));
        }
        work()
    }

    /// The address of new memory, and the claim that keeps it.
    pub fn allocate(self: &Arc<Self>, bytes: usize, kind: MemoryKind) -> Result<(u64, Token)> {
        let _open = self.enter()?;
        let address = self.outside_capture("allocate", || {
            let is_unclaimed =
                |block: &mut Dropped| block.claims.iter().all(|claim| claim.strong_count() == 0);
            let blocks: Vec<_> = self.dropped.lock().extract_if(.., is_unclaimed).collect();
            if !blocks.is_empty() {
                self.wait_for_device()?;
                self.free(blocks)?;
            }
            self.device.alloc(bytes.max(1), kind)
        })?;
        let allocation = Allocation { lifetimes: Arc::clone(self), address, kind };
        let claim = Claim { _allocation: Some(allocation), ..Claim::default() };
        Ok((address, Token(Arc::new(claim))))
    }

    /// A claim on whatever is dropped while it lasts, for work that does not say what it uses.
    pub fn claim_all(&self) -> Token {
        let (token, mut claims) = (Token::default(), self.claims_on_all.lock());
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&token.0));
        token
    }

    /// No token is revoked while the result is held.
    pub fn hold_off_revoking(&self) -> RwLockReadGuard<'_, ()> {
        self.replay_gate.read_recursive()
    }

    /// When it succeeds, no work of this rank uses the memory of `token`, and no graph will.
    pub fn revoke(&self, token: &Token, action: &str) -> Result<()> {
        self.outside_capture(action, || {
            let gate = self.replay_gate.write();
            token.0.is_revoked.store(true, Ordering::Relaxed);
            drop(gate);
            self.wait_for_device()
        })
    }

    /// Holds the token of a registration until [`release_export`](Self::release_export).
    pub fn begin_export(&self, registration: &Token) {
        let mapped =
            Registered { imports: Vec::new(), token: ManuallyDrop::new(registration.clone()) };
        self.mapped.lock().insert(registration.id(), mapped);
    }

    /// Notes a peer's allocation that must be unmapped again.
    pub fn add_import(&self, registration: &Token, base: u64) {
        self.mapped.lock().entry(registration.id()).and_modify(|own| own.imports.push(base));
    }

    /// # Safety
    /// Nothing may use the imports of the registration whose token has this `id` any more.
    pub unsafe fn close_imports(&self, id: usize) -> Result<()> {
        let imports = self.mapped.lock().get_mut(&id).map(|own| mem::take(&mut own.imports));
        // SAFETY: the caller's promise.
        imports.into_iter().flatten().try_for_each(|base| unsafe { self.device.close_import(base) })
    }

    /// Every member must have closed its imports of this registration.
    pub fn release_export(&self, registration: &Token) {
        let released = self.mapped.lock().remove(&registration.id());
        drop(released.map(|mapped| ManuallyDrop::into_inner(mapped.token)));
    }

    /// Every rank must have come through [`close`](Self::close).
    pub fn release_all_exports(&self) {
        let released = mem::take(&mut *self.mapped.lock());
        released.into_values().for_each(|mapped| drop(ManuallyDrop::into_inner(mapped.token)));
    }

    fn wait_for_device(&self) -> Result<()> {
        let device = Arc::clone(&self.device);
        self.interrupt.run(move || device.synchronize())
    }

    /// The device must have been idle since `blocks` were dropped.
    fn free(&self, blocks: Vec<Dropped>) -> Result<()> {
        // SAFETY: nothing claims them, and queued work has ended.
        blocks.iter().try_for_each(|block| unsafe { self.device.free(block.address, block.kind) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { ref lifetimes, address, kind } = *self;
        if lifetimes.process.has_forked() {
            return;
        }
        let block = Dropped { address, kind, claims: lifetimes.claims_on_all.lock().clone() };
        if let Ok(_open) = lifetimes.enter() {
            lifetimes.dropped.lock().push(block);
        } else if lifetimes.device.synchronize().is_ok() {
            let _ = lifetimes.free(vec![block]);
        }
    }
}
