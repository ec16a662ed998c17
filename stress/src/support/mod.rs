//! What the commands stand on: flags, the console, files, failures, reports and the job.

pub mod clock;
pub mod console;
pub mod context;
pub mod ending;
pub mod failure;
pub mod faults;
pub mod files;
pub mod flags;
pub mod job;
pub mod junit;
pub mod launcher;
pub mod lifecycle;
pub mod locks;
pub mod mpi_deadline;
pub mod named_files;
pub mod report;
pub mod report_file;
pub mod report_files;
pub mod reporter;
pub mod saved_report;
pub mod siblings;
pub mod signals;
pub mod tensor_file;
pub mod text;
pub mod values;
