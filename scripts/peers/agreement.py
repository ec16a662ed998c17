"""Runs `stress apply` and FlashInfer on the same random inputs, and compares what they write."""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from ml_dtypes import bfloat16

from closeness import Bytes, compare


@dataclass(frozen=True)
class Case:
    pattern: str
    method: str
    # FlashInfer's two-shot needs more tokens than ranks.
    tokens: int
    hidden: int
    fp32_acc: bool = True
    eps: float = 1e-6
    weight_bias: float = 0
    scale: float = 1
    group_size: int | None = None

    @property
    def name(self) -> str:
        return f"{self.pattern}-{self.method}-{'fp32' if self.fp32_acc else 'bf16'}"

    @property
    def outputs(self) -> list[str]:
        if self.pattern == "kAllReduce":
            return ["output"]
        quantised = self.pattern.endswith("Quant")
        written = {
            "residual_out": True,
            "norm_out": not quantised or "NormOut" in self.pattern,
            "quant_out": quantised,
            "scale_out": "Dynamic" in self.pattern or "Group" in self.pattern,
        }
        return [name for name, is_written in written.items() if is_written]

    def flags(self) -> list[str]:
        """For `stress apply`: only those that bear on the pattern."""
        flags: dict[str, object] = {"pattern": self.pattern, "method": self.method}
        flags["fp32-acc"] = str(self.fp32_acc).lower()
        if self.pattern != "kAllReduce":
            flags |= {"eps": self.eps, "weight-bias": self.weight_bias}
        if self.scale != 1:
            flags["scale"] = self.scale
        if self.group_size:
            flags["group-size"] = self.group_size
        return [f"--{flag}={value}" for flag, value in flags.items()]

    def line(self) -> str:
        """For the harness's list of cases."""
        one_shot = self.method.startswith("one_shot")
        return (
            f"{self.name} {self.pattern} {self.tokens} {self.hidden} {one_shot:d} {self.fp32_acc:d}"
            f" {self.eps} {self.weight_bias} {self.scale} {self.group_size or 0}\n"
        )


NORM = "kARResidualRMSNorm"
CASES = [
    Case("kAllReduce", "two_shot", 19, 4096, fp32_acc=False),
    Case(NORM, "one_shot_ll", 3, 7168, eps=0.25),
    Case(NORM, "two_shot", 37, 4096, fp32_acc=False, weight_bias=1),
    Case(f"{NORM}FP8Quant", "two_shot_ll", 33, 7168, scale=0.0371),
    # So small a scale that some values saturate.
    Case(f"{NORM}OutFP8Quant", "one_shot", 16, 4096, fp32_acc=False, scale=0.0071),
    Case(f"{NORM}DynamicFP8Quant", "one_shot_ll", 41, 5120, fp32_acc=False, weight_bias=1),
    Case(f"{NORM}OutDynamicFP8Quant", "two_shot", 42, 4096),
    Case(f"{NORM}PerTokenGroupFP8PackedQuant", "two_shot", 21, 7168, group_size=128),
    Case(f"{NORM}OutPerTokenGroupFP8PackedQuant", "one_shot", 12, 4096, group_size=64),
]


def write_inputs(case: Case, folder: Path, ranks: int, random: np.random.Generator) -> None:
    """Once as safetensors for us, and once as raw files for the harness."""
    shape = (ranks, case.tokens, case.hidden)
    tensors = {
        name: random.standard_normal(shape[axis:], np.float32).astype(bfloat16)
        for axis, name in enumerate(["input", "residual", "gamma"])
    }
    safetensors.numpy.save_file(tensors, folder / f"{case.name}.in.safetensors")
    for rank, own in enumerate(tensors.pop("input")):
        tensors[f"input.{rank}"] = own
    for name, tensor in tensors.items():
        (folder / f"{case.name}.{name}").write_bytes(tensor.tobytes())


def read_ours(case: Case, folder: Path, ranks: int) -> dict[str, Bytes]:
    file = (folder / f"{case.name}.out.safetensors").read_bytes()
    tensors = dict(safetensors.deserialize(file))  # type: ignore[no-untyped-call]
    if set(tensors) != set(case.outputs):
        raise ValueError(f"stress wrote {sorted(tensors)}")
    return {
        name: np.frombuffer(tensor["data"], np.uint8).reshape(ranks, -1)
        for name, tensor in tensors.items()
    }


def read_theirs(case: Case, folder: Path, ranks: int) -> dict[str, Bytes]:
    def read(name: str, rank: int) -> Bytes:
        return np.fromfile(folder / f"{case.name}.{name}.{rank}", np.uint8)

    return {name: np.stack([read(name, rank) for rank in range(ranks)]) for name in case.outputs}


def run(command: list[str], log: Path) -> bool:
    """Shows the end of the log if the job fails."""
    with log.open("w") as file:
        code = subprocess.call(command, stdout=file, stderr=file)
    if code != 0:
        ending = log.read_text(errors="replace").splitlines()[-5:]
        print(f"{log.stem} ended with code {code}", *ending, sep="\n  ", file=sys.stderr)
    return code == 0


def judge(case: Case, folder: Path, ranks: int) -> tuple[bool, str]:
    try:
        ours, theirs = read_ours(case, folder, ranks), read_theirs(case, folder, ranks)
        tallies = compare(ours, theirs, case.tokens, case.group_size)
    except (OSError, ValueError) as error:
        return False, f"not compared: {error}"
    return all(tally.agrees for tally in tallies), ", ".join(map(str, tallies))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--stress", required=True)
    parser.add_argument("--harness", required=True)
    parser.add_argument("launch", nargs="+", help="the command that starts a job's ranks")
    args = parser.parse_args()
    folder: Path = args.folder

    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(40)
    ran = []
    for case in CASES:
        for stale in folder.glob(f"{case.name}.*"):
            stale.unlink()
        write_inputs(case, folder, args.ranks, random)
        stem = folder / case.name
        files = [f"--input={stem}.in.safetensors", f"--output={stem}.out.safetensors"]
        apply = [args.stress, "apply", "--backend=cuda", *files, *case.flags()]
        ran.append(run([*args.launch, *apply], folder / f"{case.name}.log"))
    (folder / "cases").write_text("".join(case.line() for case in CASES))
    ran.append(run([*args.launch, args.harness, "apply", str(folder)], folder / "flashinfer.log"))

    print(f"symheap against FlashInfer on {args.ranks} ranks: equal/one step apart/further")
    verdicts = [judge(case, folder, args.ranks) for case in CASES]
    for case, (agrees, counts) in zip(CASES, verdicts, strict=True):
        print(f"{'ok' if agrees else 'FAILED'} {case.name} {case.tokens}x{case.hidden}: {counts}")
    return 0 if all(ran) and all(agrees for agrees, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
