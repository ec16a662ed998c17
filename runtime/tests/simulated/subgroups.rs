//! Groups that only their members form.
