//! What the environment says about the launcher that started this process.

use std::{env, sync::LazyLock};

const USE_OWN_MPIRUN: &str = "start it with the mpirun of the MPI that it was built with";

/// A kind of launcher, and the variables that it gives each process.
struct Launcher {
    name: &'static str,
    /// Set by no other kind.
    mark: &'static str,
    rank: &'static str,
    size: Option<&'static str>,
    /// Whether an MPI may find its ranks through it.
    serves_mpi: bool,
    /// Another cure than the right `mpirun`.
    cure: Option<&'static str>,
}

/// `RANK` and `WORLD_SIZE` are no mark: job scripts also export them under launchers that work.
const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    mark: "TORCHELASTIC_RUN_ID",
    rank: "RANK",
    size: Some("WORLD_SIZE"),
    serves_mpi: false,
    cure: None,
};

const SRUN_CURE: &str = "give srun an --mpi that this MPI supports, such as --mpi=pmix \
    (srun --mpi=list shows the choices)";

/// The innermost first: an `mpirun` starts its daemons by `srun`, whose variables the ranks inherit.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "Open MPI's mpirun",
        mark: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        size: Some("OMPI_COMM_WORLD_SIZE"),
        serves_mpi: true,
        cure: None,
    },
    Launcher {
        name: "MVAPICH's launcher",
        mark: "MV2_COMM_WORLD_RANK",
        rank: "MV2_COMM_WORLD_RANK",
        size: Some("MV2_COMM_WORLD_SIZE"),
        serves_mpi: true,
        cure: None,
    },
    Launcher {
        name: "a PMI launcher (MPICH's or Intel MPI's mpirun, or srun --mpi=pmi2)",
        mark: "PMI_RANK",
        rank: "PMI_RANK",
        size: Some("PMI_SIZE"),
        serves_mpi: true,
        cure: Some(SRUN_CURE),
    },
    // A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is no step.
    Launcher {
        name: "srun",
        mark: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: Some("SLURM_STEP_NUM_TASKS"),
        serves_mpi: false,
        cure: Some(SRUN_CURE),
    },
    Launcher {
        name: "a PMIx launcher",
        mark: "PMIX_RANK",
        rank: "PMIX_RANK",
        size: None,
        serves_mpi: true,
        cure: None,
    },
];

/// Whether a launcher that serves MPI started this process.
pub fn is_launched() -> bool {
    Launch::own().is_some_and(|launch| launch.offers_mpi)
}

/// Known before MPI has started.
pub fn is_first_rank() -> bool {
    Launch::own().and_then(|launch| launch.rank).is_none_or(|rank| rank == 0)
}

/// How this process was started.
pub struct Launch {
    launcher: &'static Launcher,
    pub rank: Option<usize>,
    pub size: Option<usize>,
    /// Whether MPI is worth starting.
    pub offers_mpi: bool,
}

impl Launch {
    /// None without a launcher. The first answer stands, since an MPI that starts alone sets some of
    /// these variables itself.
    pub fn own() -> Option<&'static Self> {
        static OWN: LazyLock<Option<Launch>> = LazyLock::new(Launch::detect);
        OWN.as_ref()
    }

    fn detect() -> Option<Self> {
        let is_present = |launcher: &&Launcher| env::var_os(launcher.mark).is_some();
        let number = |variable: &str| env::var(variable).ok()?.parse().ok();
        let launch = |launcher: &'static Launcher, offers_mpi| Self {
            launcher,
            rank: number(launcher.rank),
            size: launcher.size.and_then(number),
            offers_mpi,
        };
        // Its workers would all claim the one MPI rank that an outer launcher gave to torchrun.
        let by_torchrun = Some(&TORCHRUN).filter(is_present).map(|own| launch(own, false));
        by_torchrun.filter(Self::has_others).or_else(|| {
            let offers_mpi = LAUNCHERS.iter().filter(is_present).any(|own| own.serves_mpi);
            LAUNCHERS.iter().find(is_present).map(|own| launch(own, offers_mpi))
        })
    }

    /// The rank of another process of the job, from its variables as `/proc` lists them.
    pub fn rank_in(&self, environment: &str) -> Option<usize> {
        let mut variables = environment.split('\0').filter_map(|pair| pair.split_once('='));
        variables.find(|(name, _)| *name == self.launcher.rank)?.1.parse().ok()
    }

    /// Whether the launcher started more processes than this one.
    pub fn has_others(&self) -> bool {
        self.size.map_or(self.rank > Some(0), |size| size > 1)
    }

    /// Whether this is the process to complain. Without a size, rank 0 cannot know that it should.
    pub fn speaks_for_all(&self) -> bool {
        self.rank.is_none_or(|rank| rank == usize::from(self.size.is_none()))
    }

    /// What to tell the user if MPI has not joined the processes.
    pub fn complaint(&self) -> String {
        let Launcher { name, rank, size, cure, .. } = self.launcher;
        let (count, sign) = match (size, self.size) {
            (Some(variable), Some(size)) => (size.to_string(), format!("{variable}={size}")),
            _ => ("several".into(), format!("{rank}={}", self.rank.unwrap_or_default())),
        };
        let other_cure = cure.map(|cure| format!(", or {cure}")).unwrap_or_default();
        format!(
            "{name} started {count} processes ({sign}), but stress's MPI has not joined them, so \
             each would test only itself; {USE_OWN_MPIRUN}{other_cure}"
        )
    }
}
