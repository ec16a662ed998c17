//! What the process does when it is told to end.

use std::sync::atomic::{AtomicU8, Ordering};

/// What is on disk is always fit to be left, so only the exit code remains to be set.
pub fn exit_when_signalled(code: u8) {
    static CODE: AtomicU8 = AtomicU8::new(0);
    extern "C" fn exit(_signal: libc::c_int) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(CODE.load(Ordering::Relaxed).into()) }
    }
    CODE.store(code, Ordering::Relaxed);
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler does nothing but exit.
        unsafe { libc::signal(signal, exit as *const () as libc::sighandler_t) };
    }
}
