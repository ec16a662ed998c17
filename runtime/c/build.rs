//! The number in the library's name never changes, since its interface only grows.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsymheap.so.1");
    // Its threads and its handler for exit must outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
