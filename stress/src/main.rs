//! `stress` checks and times symheap's collectives, and says which rank is at fault when one hangs.

mod app;
mod apply;
mod barrier;
mod bench;
mod check;
mod cli;
mod console;
mod failure;
mod faults;
mod files;
mod gather;
mod info;
mod job;
mod junit;
mod launcher;
mod libraries;
mod oracle;
mod publisher;
mod report;
mod session;
mod summary;
mod sweep;
mod tensor_file;
mod tune;

fn main() -> std::process::ExitCode {
    app::run().into()
}
