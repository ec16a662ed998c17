//! The library has no SONAME, so that it can also be installed under NCCL's.

fn main() {
    // Its threads and its handler for exit must outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
