//! Flags of other benchmarks that leave nothing to choose here, so that their command lines run.

use clap::Args;

use crate::support::context::Context;

#[derive(Debug, Args)]
pub struct ForeignFlags {
    // Of nccl-tests.
    #[arg(short = 'g', long, hide = true, value_parser = one_gpu, value_name = "N")]
    ngpus: Option<u32>,
    #[arg(short = 't', long, hide = true, value_parser = one_gpu, value_name = "N")]
    nthreads: Option<u32>,
    // Triton-distributed's script has one set of flags, of which these are for its stress test.
    #[arg(long, hide = true)]
    verify_shapes: Option<u32>,
    #[arg(long, hide = true)]
    verify_hang: Option<u32>,
    #[arg(long, hide = true)]
    simulate_straggler: bool,
    #[arg(long, hide = true)]
    stress: bool,
}

pub fn warn_about_unused(context: &mut Context) {
    let flags = ["verify-shapes", "verify-hang", "simulate-straggler", "stress"];
    context.warn_if_given(&flags, "bench does not stress, but check does");
}

fn one_gpu(text: &str) -> Result<u32, String> {
    match text.parse() {
        Ok(1) => Ok(1),
        Ok(gpus @ 2..) => Err(format!(
            "each rank drives one GPU, so start a rank for each GPU instead, as with mpirun -np {gpus}"
        )),
        _ => Err("it must be 1".into()),
    }
}
