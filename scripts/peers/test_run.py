import os
import subprocess
import tempfile
import unittest
from pathlib import Path

# The harness notes what each job was given. It hangs wherever PEER/SHARING/SHAPE matches $HANGS.
STAND_INS = {
    "nvidia-smi": "echo GPU stand-in",
    "nvidia-cuda-mps-control": "true",
    "mpirun": '[[ $1 != --version ]] || exit 0; exec "${@:3}"',
    "stress": 'echo "${NVSHMEM_HOME:+other }${*:1:$#-4}" >>"$(dirname "$0")/calls"; false',
    "harness": """
        echo "$2 $3 $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE% ${*:5}" >>"$(dirname "$0")/calls"
        for shape in "${@:5}"; do
          [[ ! $2/$3/$shape =~ $HANGS ]] || { echo "error: $ERROR"; exit 1; }
          echo "Finished $shape"
        done""",
}
ONE, TWO, THREE, LARGE = (f"kAllReduce:{tokens}:4096" for tokens in (1, 2, 3, 512))


class RunTest(unittest.TestCase):
    def run_with(
        self, flags: str, hangs: str = "never", error: str = "the kernels hung", code: int = 0
    ) -> list[str]:
        """Returns the jobs, and keeps what was printed and what was given up."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for program, body in STAND_INS.items():
                (folder / program).write_text(f"#!/usr/bin/env bash\n{body}\n")
                (folder / program).chmod(0o755)
            (folder / "calls").touch()
            (folder / "lib").mkdir()
            command = [str(Path(__file__).with_name("run")), "--prepared", name, "--out", name]
            command += ["--stress", f"{name}/stress", *flags.format(folder=name).split()]
            changes = {"PATH": f"{folder}:{os.environ['PATH']}", "HANGS": hangs, "ERROR": error}
            environment = os.environ | changes | {"NVSHMEM_HOME": ""}
            run = subprocess.run(command, env=environment, capture_output=True, text=True)
            self.assertEqual(run.returncode, code, run.stderr)
            self.printed = run.stdout + run.stderr
            self.given_up = "".join(path.read_text() for path in folder.glob("*/unfinished.txt"))
            return (folder / "calls").read_text().splitlines()

    def test_sizes_that_are_known_to_hang_begin_with_room(self) -> None:
        jobs = self.run_with("-np 4 --peers sglang,flashinfer --ops pooled --sizes 4M,8K")
        expected = [f"sglang even 25% {ONE}", f"sglang roomy 50% {LARGE}"]
        self.assertEqual(jobs, [*expected, f"flashinfer even 25% {ONE} {LARGE}"])

    def test_only_the_shape_that_hung_is_run_in_a_slower_way(self) -> None:
        jobs = self.run_with("--peers sglang --sizes 8K,16K,24K", f"(even|roomy|pdl)/{TWO}")
        expected = [f"even 12% {ONE} {TWO} {THREE}", f"roomy 24% {TWO} {THREE}"]
        expected += [f"roomy_no_pdl 24% {TWO}", f"roomy_half 24% {TWO}", f"roomy 24% {THREE}"]
        self.assertEqual(jobs, [f"sglang {job}" for job in expected])
        self.assertEqual(self.given_up, "")

    def test_a_peer_that_keeps_hanging_is_reported_and_the_next_is_measured(self) -> None:
        jobs = self.run_with("--peers sglang,flashinfer --ops ordinary --sizes 8K,16K", "sglang")
        self.assertEqual(jobs[5:], [f"flashinfer even 12% {ONE} {TWO}"])
        self.assertEqual(self.given_up, "sglang kAllReduce 1 4096\nsglang kAllReduce 2 4096\n")
        self.assertIn("sglang-4-roomy_half failed: exit code 1: error: the kernels", self.printed)
        self.assertIn("| All-reduce | SGLang push | ordinary | none | none |", self.printed)

    def test_another_error_does_not_slow_the_peer_down(self) -> None:
        jobs = self.run_with("--peers sglang --sizes 8K", "sglang", "the device is busy")
        self.assertEqual(set(jobs), {f"sglang even 12% {ONE}"})

    def test_any_size_and_pattern_becomes_a_shape_once(self) -> None:
        patterns = "kARRMSNorm,kARResidualRMSNormMXFP8Quant,kMoEFinalizeARResidualRMSNorm"
        jobs = self.run_with(
            f"--peers flashinfer --sizes 48,10K --patterns {patterns} --hidden 7168"
        )
        even = "kAllReduce:1:24 kARResidualRMSNormMXFP8Quant:1:7168 kAllReduce:2:2560"
        roomy = "kMoEFinalizeARResidualRMSNorm:1:7168"
        self.assertEqual(jobs, [f"flashinfer even 12% {even}", f"flashinfer roomy 24% {roomy}"])

    def test_our_own_failure_is_the_exit_code(self) -> None:
        jobs = self.run_with("--peers symheap --ops pooled,fused --sizes 1K --hidden 64", code=1)
        fused = "--pattern kARResidualRMSNorm,kARResidualRMSNormFP8Quant --hidden-dim 64"
        expected = ["pooled --sizes 1024 --compare copy", f"ordinary --sizes 1024 {fused}"]
        self.assertEqual(jobs, [f"bench --buffers {job}" for job in expected])

    def test_an_nvshmem_that_fails_gives_way_to_the_installed_one(self) -> None:
        jobs = self.run_with("--peers nvshmem --nvshmem {folder}")
        self.assertEqual([job.split()[0] for job in jobs], ["other", "bench"])

    def test_bad_flags_start_nothing(self) -> None:
        for flags in ("--sizes 24", "--sizes 513M", "--patterns kNorm", "--hidden 4100"):
            with self.subTest(flags):
                self.assertEqual(self.run_with(flags, code=2), [])
