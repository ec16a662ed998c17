//! Launchers are played by the variables that they set.

use std::{fs, process::Command, thread};

use crate::harness::{Folder, SCRIPTS};

const QUICK: &str = "--method one_shot --iters 1 --verify-shapes 1 --verify-hang 0";
const SRUN: &str = "SLURM_NTASKS=3 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=#";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none WORLD_SIZE=3 RANK=#";

/// The words that give a command the `variables`, in which `#` stands for the rank.
fn environment(variables: &str, rank: usize) -> Vec<String> {
    let variables = variables.split(' ').map(|own| own.replace('#', &rank.to_string()));
    ["env".into()].into_iter().chain(variables).collect()
}

/// Runs one process, in a folder where an earlier run has passed.
fn refusal(variables: &str, rank: usize) -> String {
    let folder = Folder::new();
    fs::write(folder.path("report.xml"), "pass").unwrap();
    let launcher = environment(variables, rank);
    let launcher: Vec<&str> = launcher.iter().map(String::as_str).collect();
    let run = folder.launch(&launcher, &format!("{QUICK} --junit report.xml"));
    assert_eq!((run.code, &*run.stdout), (2, ""), "{variables}: {}", run.stderr);
    assert_eq!(folder.files(), [""; 0], "{variables}");
    run.stderr
}

#[test]
fn processes_that_mpi_has_not_joined_are_refused_once_and_leave_no_report() {
    let torchrun_under_srun =
        format!("{TORCHRUN} SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_RANK=0");
    for (variables, cause, cure) in [
        (SRUN, "srun started 3 processes (SLURM_STEP_NUM_TASKS=3)", "--mpi=pmix"),
        ("PMI_SIZE=3 PMI_RANK=#", "MPICH's", "the mpirun of the MPI"),
        ("MV2_COMM_WORLD_SIZE=3 MV2_COMM_WORLD_RANK=#", "MVAPICH's", "the mpirun of the MPI"),
        (TORCHRUN, "torchrun started 3 processes", "the mpirun of the MPI"),
        (&torchrun_under_srun, "torchrun started 3 processes", "the mpirun of the MPI"),
    ] {
        let [first, other] = thread::scope(|scope| {
            let ranks = [0, 2].map(|rank| scope.spawn(move || refusal(variables, rank)));
            ranks.map(|rank| rank.join().unwrap())
        });
        assert_eq!((first.matches("error:").count(), &*other), (1, ""), "{first}");
        assert!(first.contains(cause) && first.contains(cure), "{first}");
    }
}

#[test]
fn where_a_launcher_gives_no_size_the_second_process_complains() {
    let message = refusal("PMIX_RANK=#", 1);
    assert!(
        message.contains("a PMIx launcher started several processes (PMIX_RANK=1)"),
        "{message}"
    );
}

#[test]
fn one_process_alone_passes_in_a_batch_script_a_step_or_a_container() {
    for variables in [
        "SLURM_JOB_ID=7 SLURM_NTASKS=16 SLURM_PROCID=0",
        "SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0",
        "TORCHELASTIC_RUN_ID=none WORLD_SIZE=1 RANK=0",
        "WORLD_SIZE=4 RANK=2",
    ] {
        let launcher: Vec<&str> = ["env"].into_iter().chain(variables.split(' ')).collect();
        assert_eq!(Folder::new().launch(&launcher, QUICK).ends(0, "pass")["world_size"], 1);
    }
}

#[test]
fn mpirun_passes_with_the_variables_of_the_step_that_started_its_daemons() {
    let mpirun = r#"source "$0"; local_mpirun; exec "${mpirun[@]}" "$@""#;
    let (library, inherited) = (format!("{SCRIPTS}/lib.sh"), environment(SRUN, 1));
    for ranks in [1, 2] {
        let count = ranks.to_string();
        let mut launcher = vec!["bash", "-c", mpirun, &library, "-np", &count];
        launcher.extend(inherited.iter().map(String::as_str));
        assert_eq!(Folder::new().launch(&launcher, QUICK).ends(0, "pass")["world_size"], ranks);
    }
}

#[test]
fn commands_that_need_no_job_work_under_any_launcher() {
    let folder = Folder::new();
    folder.stress(1, QUICK).ends(0, "pass");
    for variables in [SRUN, TORCHRUN] {
        for words in ["--help", "completions bash", "report report.json --html page.html"] {
            let mut command = Command::new("env");
            command.args(&environment(variables, 1)[1..]).arg(env!("CARGO_BIN_EXE_stress"));
            let output =
                command.args(words.split(' ')).current_dir(folder.path("")).output().unwrap();
            assert!(output.status.success(), "{words}: {output:?}");
            let wrote_page = fs::remove_file(folder.path("page.html")).is_ok();
            assert!(wrote_page || !output.stdout.is_empty(), "{words}: {output:?}");
        }
    }
}
