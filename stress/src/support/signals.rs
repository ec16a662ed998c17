//! What the process does when it is told to end.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use libc::{SIG_IGN, SIGHUP, SIGINT, SIGTERM, c_int, sighandler_t};

static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);

/// What is on disk is always fit to be left, so only the exit code remains to be set.
pub fn exit_when_signalled(code: u8) {
    static CODE: AtomicU8 = AtomicU8::new(0);
    extern "C" fn exit(_signal: c_int) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(CODE.load(Ordering::Relaxed).into()) }
    }
    CODE.store(code, Ordering::Relaxed);
    for signal in [SIGINT, SIGTERM] {
        // SAFETY: the handler does nothing but exit.
        unsafe { libc::signal(signal, exit as *const () as sighandler_t) };
    }
}

/// From now on a signal only sets [`was_signalled`], so that the process can end its children first.
pub fn note_when_signalled() {
    extern "C" fn note(_signal: c_int) {
        WAS_SIGNALLED.store(true, Ordering::Relaxed);
    }
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // SAFETY: the handler does nothing but store to an atomic.
        unsafe {
            // Under nohup, a hang-up must stay ignored.
            if libc::signal(signal, note as *const () as sighandler_t) == SIG_IGN {
                libc::signal(signal, SIG_IGN);
            }
        }
    }
}

pub fn was_signalled() -> bool {
    WAS_SIGNALLED.load(Ordering::Relaxed)
}
