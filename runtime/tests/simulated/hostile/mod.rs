//! Every collective under the hostile simulator, and proof that it catches broken kernels.

mod mutation;
mod ordinary;
mod planted;
mod scenario;
mod sites;
