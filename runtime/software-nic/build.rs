//! NVSHMEM loads only the transports that it ships, so the plug-in takes the name of one.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,nvshmem_transport_ucx.so.3");
}
