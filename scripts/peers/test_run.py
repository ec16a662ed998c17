import os
import subprocess
import tempfile
import unittest
from pathlib import Path

# SGLang's stand-in never gets past its second shape. Each job notes the shapes that it was given.
STAND_INS = {
    "nvidia-smi": "echo GPU stand-in",
    "nvidia-cuda-mps-control": "true",
    "mpirun": '[[ $1 != --version ]] || exit 0; exec "${@:3}"',
    "stress": "false",
    "harness": """
        echo "$2 ${*:4}" >>"$(dirname "$0")/calls"
        for shape in "${@:4}"; do
          [[ $2$shape != sglangkAllReduce:2:4096 ]] || { echo 'error: it hung'; exit 1; }
          echo "Finished $shape"
        done""",
}


class RunTest(unittest.TestCase):
    def test_a_peer_that_keeps_hanging_is_reported_and_the_next_is_measured(self) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for program, body in STAND_INS.items():
                (folder / program).write_text(f"#!/usr/bin/env bash\n{body}\n")
                (folder / program).chmod(0o755)
            command = [str(Path(__file__).with_name("run")), "--prepared", name, "--out", name]
            command += ["--stress", f"{name}/stress", "--peers", "sglang,flashinfer"]
            command += ["--ops", "ordinary", "--sizes", "8K,16K"]
            environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
            run = subprocess.run(command, env=environment, capture_output=True, text=True)
            calls = (folder / "calls").read_text().splitlines()

        self.assertEqual(run.returncode, 0, run.stderr)
        self.assertIn("The rest of the sglang job: exit code 1: error: it hung", run.stdout)
        both, second = "kAllReduce:1:4096 kAllReduce:2:4096", "kAllReduce:2:4096"
        expected = [f"sglang {both}", f"sglang {second}", f"sglang {second}", f"flashinfer {both}"]
        self.assertEqual(calls, expected)
