"""Builds Shardwright against the torch at hand, tests it on a GPU, times it, and writes a report.

It needs no network. The report is rewritten after each part, so it survives one that fails.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import date
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("build", "tests", "train", "bench", "lora", "rehearse")
_LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
_LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
_LLAMA_70B |= {"vocab_size": 128256, "max_position_embeddings": 131072}
_SMALL_LLAMA = _LLAMA_70B | {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512}
_SMALL_LLAMA |= {"num_hidden_layers": 4, "num_attention_heads": 8}
_SHOWN_LINES = 30
_NO_GPU = "no GPU that torch can use"
_DESCRIBE_GPU = """
import torch
gpu = torch.cuda.get_device_properties(0)
nccl = ".".join(map(str, torch.cuda.nccl.version()))
print(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}, NCCL {nccl}")
"""


class PartError(Exception):
    """A command has failed. Its text is the end of the command's output."""


@dataclass(frozen=True)
class Result:
    has_passed: bool
    seconds: float
    text: str


def _quoted(output: str) -> str:
    return "\n".join(["```text", *output.strip().splitlines()[-_SHOWN_LINES:], "```"])


def _descendants_of(pid: int) -> list[int]:
    children: list[int] = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, path.read_text().split())
    return children + [inner for child in children for inner in _descendants_of(child)]


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Kills a process and its descendants, so that no rank keeps the GPU from the next part.

    Killing its process group would not do, since each rank has a group of its own.
    """
    for pid in _descendants_of(process.pid) if process.poll() is None else ():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, options.device
        self.folder: Path = options.out.resolve()
        self.site, self.simulation = self.folder / "site", options.simulation_build.resolve()
        self.is_small = self.device != "cuda"
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = [self.site, *[self.simulation] * (self.device == "sim"), os.getenv("PYTHONPATH")]
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
            "SHARDWRIGHT_CACHE": str(self.folder / "tokens"),
        }
        if self.is_small:
            self.variables["CUDA_VISIBLE_DEVICES"] = ""
        self.description = self._describe_device()

    def run(self, log_name: str, *words: object) -> str:
        """Returns the command's output, which also goes to a log beside the report."""
        log = self.folder / f"{log_name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, words)),
                cwd=ROOT,
                env=self.variables,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                ending = f"It exited with {process.wait(self.options.limit)}."
            except subprocess.TimeoutExpired:
                ending = f"It was stopped after {self.options.limit} seconds."
            finally:
                _kill_tree(process)
        output = log.read_text(errors="replace")
        if process.wait() != 0:
            raise PartError(f"{ending} All of its output is in {log.name}.\n\n{_quoted(output)}")
        return output

    def _compile(self, name: str, source: Path, folder: Path, *settings: str) -> None:
        generator = ["-G", "Ninja"] if shutil.which("ninja") else []
        python = f"-DPython_EXECUTABLE={sys.executable}"
        if not (folder / "CMakeCache.txt").exists() or folder.is_relative_to(self.folder):
            self.run(name, "cmake", "-S", source, "-B", folder, *generator, python, *settings)
        self.run(name, "cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)))

    def build(self) -> str:
        objects = self.options.build.resolve() if self.options.build else self.folder / "objects"
        self._compile("build", ROOT, objects, "-DSHARDWRIGHT_PYTHON=ON", "-DSHARDWRIGHT_CPP=OFF")
        shutil.rmtree(self.site, ignore_errors=True)
        shutil.copytree(ROOT / "python" / "shardwright", self.site / "shardwright")
        self.run("install", "cmake", "--install", objects, "--prefix", self.site)
        version = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[0]
        (information := self.site / f"shardwright-{version}.dist-info").mkdir()
        (information / "METADATA").write_text(f"Name: shardwright\nVersion: {version}\n")
        if self.device == "sim":
            self._compile("simulation", ROOT / "tests" / "device", self.simulation)
        return f"Shardwright {version} is in `{self.site.name}/`, beside this report."

    def tests(self) -> str:
        # Each worker keeps pools of 1, 2 and 4 ranks.
        workers = min(len(os.sched_getaffinity(0)) // 4, 4)
        words = ["-q", "-p", "no:cacheprovider", "--tb=short", "--durations=5", "--sweeps"]
        if workers > 1 and importlib.util.find_spec("xdist"):
            words += ["--numprocesses", str(workers), "--dist", "worksteal"]
        if self.options.tests:
            words += ["-k", self.options.tests]
        output = self.run("tests", sys.executable, "-m", "pytest", "tests/python/device", *words)
        return output.strip().splitlines()[-1].strip("= ") + "."

    def train(self) -> str:
        out = self.folder / "run"
        words = ["--device", self.device, "--nproc", 2, "--steps", 6, "--seq-len", 64]
        words += ["--save-every", 3, "--out", out, "--overwrite", "--deterministic"]
        # Inductor knows nothing of the simulated device.
        words += ["--compile"] * (self.device != "sim")

        def run_once() -> list[float]:
            self.run("train", sys.executable, "-m", "shardwright", "train", *words)
            lines = (out / "metrics.jsonl").read_text().splitlines()
            return [json.loads(line)["loss"] for line in lines]

        losses, again = run_once(), run_once()
        text = f"A small Llama on two ranks had the losses {[round(loss, 3) for loss in losses]}."
        if not losses[-1] < losses[0]:
            raise PartError(f"{text} They do not fall.")
        if again != losses:
            raise PartError(f"With --deterministic, the losses were {losses} and then {again}.")
        return f"{text} A second run with --deterministic gave the same bits."

    def bench(self, job: str = "full") -> str:
        table = self.folder / f"bench-{job}.md"
        table.write_text("")
        words = [
            "--device",
            self.device,
            "--job",
            job,
            "--out",
            table,
            *["--small"] * self.is_small,
        ]
        try:
            self.run(f"bench-{job}", sys.executable, "benchmarks/accelerator.py", *words)
        except PartError as error:
            raise PartError(f"{table.read_text()}\n{error}") from error
        return table.read_text().strip()

    def lora(self) -> str:
        return self.bench("lora")

    def rehearse(self) -> str:
        """Sets a forecast for 1,024 GPUs beside one rank's real steps."""
        config = self.folder / "rehearsed.json"
        config.write_text(json.dumps(_SMALL_LLAMA if self.is_small else _LLAMA_70B))
        words: list[object] = ["--model", config, "--cluster", "h100:1024", "--device", self.device]
        words += ["--seq-len", 64 if self.is_small else 8192, "--global-batch", 512, "--json"]
        words += ["--parallel", "pp=2,fsdp=256,tp=2" if self.is_small else "auto", "--rehearse"]
        output = self.run("rehearse", sys.executable, "-m", "shardwright", "plan", *words)
        answer = json.loads(output.splitlines()[-1])
        lines = [f"The plan is {answer['parallel']} {answer['details']}.", ""]
        lines += ["| Rank | Peak, MiB | Forecast | Computing, s | Forecast |", "|---" * 5 + "|"]
        for rank in answer["rehearsal"]:
            both = rank["measured"], rank["forecast"]
            cells = [f"{own['peak_bytes'] / 2**20:,.1f}" for own in both]
            cells += [f"{own['compute_seconds']:.3f}" for own in both]
            lines.append(f"| {rank['rank']} | {' | '.join(cells)} |")
        return "\n".join(lines)

    def _describe_device(self) -> str:
        if self.is_small:
            return "the simulated device" if self.device == "sim" else "the CPU"
        try:
            return self.run("device", sys.executable, "-c", _DESCRIBE_GPU).splitlines()[-1]
        except PartError:
            return _NO_GPU

    def attempt(self, part: str) -> Result:
        started = time.monotonic()
        try:
            if part != "build" and not self.site.is_dir():
                raise PartError("Nothing has been built yet. Run the part 'build' first.")
            if part != "build" and self.description == _NO_GPU:
                raise PartError("torch finds no GPU. See device.log.")
            has_passed, text = True, getattr(self, part)()
        except (PartError, OSError) as error:
            has_passed, text = False, str(error)
        return Result(has_passed, time.monotonic() - started, text)


def report_of(device: str, results: Mapping[str, Result]) -> str:
    names = "torch", "transformers", "torchao"
    packages = ", ".join(f"{name} {_version_of(name)}" for name in names)
    lines = [
        "# Shardwright's GPU check",
        "",
        f"- Date: {date.today()}",
        f"- Device: {device}",
        f"- Host: {len(os.sched_getaffinity(0))} cores, {platform.platform()}",
        f"- Software: Python {platform.python_version()}, {packages}",
    ]
    for part in PARTS:
        if (result := results.get(part)) is None:
            lines += ["", f"## {part}: not run"]
            continue
        verdict = "passed" if result.has_passed else "FAILED"
        lines += ["", f"## {part}: {verdict} in {result.seconds:.0f} s", "", result.text]
    return "\n".join(lines) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="all but build need an earlier one"
    )
    add("--device", choices=["cuda", "sim", "cpu"], default="cuda", help="small unless cuda")
    add("--out", type=Path, default=ROOT / "build" / "gpu-check", help="receives report.md")
    add("--tests", metavar="PATTERN", help="run only the tests that pytest's -k selects")
    add("--limit", type=int, default=1200, help="the seconds after which a command is stopped")
    add("--build", type=Path, help="a CMake build folder to reuse")
    add("--simulation-build", type=Path, default=ROOT / "build" / "device")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    # A part that is running is then stopped too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    check, parts = Check(options), [part for part in PARTS if part in options.parts]
    report, record = check.folder / "report.md", check.folder / f"results-{options.device}.json"
    # Parts that ran earlier on the same build stay in the report.
    earlier = json.loads(record.read_text()) if record.exists() and "build" not in parts else {}
    results = {part: Result(**fields) for part, fields in earlier.items() if part not in parts}

    def write_report() -> None:
        record.write_text(json.dumps({part: asdict(result) for part, result in results.items()}))
        report.write_text(report_of(check.description, results))

    write_report()
    for part in parts:
        print(f"gpu-check: {part}", flush=True)
        results[part] = check.attempt(part)
        write_report()
        if part == "build" and not results[part].has_passed:
            break
    print(f"\n{report.read_text()}\nThe report is {report}.")
    return 0 if all(part in results and results[part].has_passed for part in parts) else 1


if __name__ == "__main__":
    sys.exit(main())
