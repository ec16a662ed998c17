//! Both jobs of one number of nodes, as a batch job of Slurm.

use std::{
    fs::{self, Permissions},
    num::NonZeroU32,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
};

use super::{Launcher, ScaleOutArgs};
use crate::{
    commands::suite::{
        error::{Result, cannot},
        folder::Folder,
        process,
    },
    support::files,
};

/// Built in, so that an installed `stress` needs no checkout.
const JOB_SCRIPT: &str = include_str!("../stress.sbatch");

pub struct Slurm {
    script: PathBuf,
}

impl Slurm {
    pub fn new(args: &ScaleOutArgs, folder: &Folder) -> Result<Self> {
        let script = args.job_script.clone().map_or_else(|| write_job_script(folder), Ok)?;
        Ok(Self { script })
    }
}

impl Launcher for Slurm {
    fn run(&self, args: &ScaleOutArgs, folder: &Folder, nodes: NonZeroU32) -> Result<bool> {
        let mut sbatch = Command::new("sbatch");
        sbatch.args(["--wait", "--nodes", &nodes.to_string()]);
        sbatch.arg("--output").arg(folder.log_of(&format!("slurm-{nodes}")));
        sbatch.args(&args.launcher_options).arg(&self.script).arg(&args.stress).arg(folder.path());
        Ok(process::run(&mut sbatch)?.code == 0)
    }
}

fn write_job_script(folder: &Folder) -> Result<PathBuf> {
    let path = folder.file("stress.sbatch");
    files::write_atomically(&path, JOB_SCRIPT.as_bytes())?;
    // Whoever the umask lets read it may run it.
    let mode = path.metadata().map_err(cannot("read", &path))?.permissions().mode();
    let executable = Permissions::from_mode(mode | (mode & 0o444) >> 2);
    fs::set_permissions(&path, executable).map_err(cannot("write", &path))?;
    Ok(path)
}
