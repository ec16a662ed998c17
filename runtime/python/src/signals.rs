//! Python's signal handlers, Ctrl-C's above all, run in the middle of a wait.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;

use crate::error::{Outcome, invalid};

thread_local! {
    /// What a handler has raised, until the call that it interrupted raises it in turn.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Runs the handlers that are due. True if the wait must end.
pub fn has_handler_raised() -> bool {
    if RAISED.with_borrow(Option::is_none) && !IS_IN_HANDLER.replace(true) {
        let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
        IS_IN_HANDLER.set(false);
        RAISED.set(raised);
    }
    RAISED.with_borrow(Option::is_some)
}

pub fn take_raised() -> Option<PyErr> {
    RAISED.take()
}

/// Whether a call of this thread is waiting underneath the code that runs now.
#[pyfunction]
pub fn is_in_signal_handler() -> bool {
    IS_IN_HANDLER.get()
}

/// That call holds locks, and its ranks expect no other before it ends.
pub fn refuse_handler() -> Outcome<()> {
    if is_in_signal_handler() {
        return Err(invalid("call", "a signal handler cannot make it while another call waits"));
    }
    Ok(())
}
