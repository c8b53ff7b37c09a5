"""Test and time the GPU path, with no network. The report is saved after each measurement.

A step with a missing dependency is skipped, and a failed step does not stop the others.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.common import get_results_path
from benchmarks.gpu_goals import JsonObject, evaluate_goals
from benchmarks.gpu_pack import get_weights_path
from benchmarks.gpu_steps import DETECTOR_STEPS, FIGURE_PREFIX, SKIP_PREFIX
from benchmarks.gpu_summary import format_summary
from tokencut_rt import TokenCutError
from tokencut_rt.diagnostics.jetson import describe_jetson
from tokencut_rt.diagnostics.latency import END_TO_END
from tokencut_rt.diagnostics.machine import describe_machine
from tokencut_rt.io.sinks.atomic import write_text
from tokencut_rt.models.model import open_model
from tokencut_rt.runtime.settings import Settings

ROOT = Path(__file__).parents[1]
FORMAT_VERSION = 2
KERNEL_TESTS = "tests/kernels/test_cuda_kernels.py"
ENGINE_TESTS = "tests/runtime/engines/test_cupy.py"
PIPELINE_TESTS = "tests/runtime/pipelines/gpu/test_gpu_pipeline.py"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]

DEFAULT_SECONDS = 465  # fits a ten-minute job on a cloud machine
JETSON_SECONDS = 3600  # each engine takes minutes to build there
_MIN_STEP_TIMEOUT_SECONDS = 90


class GpuCheck:
    """One run. A step's status is running, passed, failed, stopped (timed out) or skipped."""

    def __init__(self, report_path: Path, seconds: float) -> None:
        self.report_path = report_path
        self.deadline = time.monotonic() + seconds
        self.environment = dict(os.environ)
        self.machine = describe_machine() | {"jetson": describe_jetson()}
        self.steps: dict[str, JsonObject] = {}
        self.fastest: str | None = None

    def run_all_steps(self, weights: str | None, images: str) -> None:
        """Run the steps in order of importance. `weights` overrides the cut's backbone."""
        weights = weights or find_weights("default")
        self.run_tests("kernel tests", KERNEL_TESTS)
        medians = {}
        for engine in ("tensorrt", "cupy", "torch", "onnxruntime"):
            figures = self.run_measurement("frame", weights, images, engine, f"frame, {engine}")
            if "milliseconds" in figures:
                medians[engine] = figures["milliseconds"][END_TO_END]["p50"]
                self.fastest = min(medians, key=medians.__getitem__)
        engine = self.fastest or "auto"
        for name in ("agreement", "throughput", "JPEG directory", "modes"):
            self.run_measurement(name, weights, images, engine)
        detector_weights = find_weights("objects")
        for name in DETECTOR_STEPS:
            self.run_measurement(name, detector_weights, images, engine)
        self.run_measurement("peers", weights, images, "torch")

        if weights:
            self.environment |= {"TOKENCUT_WEIGHTS": weights}
            if detector_weights:
                self.environment["TOKENCUT_DETECTOR_WEIGHTS"] = detector_weights
            self.run_tests("engine tests", ENGINE_TESTS)
            self.run_tests("pipeline tests", PIPELINE_TESTS)
        search_path = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
        sanitizer = shutil.which("compute-sanitizer", path=search_path)
        for tool in ("memcheck", "racecheck"):
            if sanitizer:
                self.run_tests(
                    tool, KERNEL_TESTS, sanitizer, "--tool", tool, "--error-exitcode", "1"
                )
            else:
                self.skip_step(tool, "compute-sanitizer is not installed")

    def run_measurement(
        self, step: str, weights: str | None, images: str, engine: str, name: str | None = None
    ) -> JsonObject:
        name = name or step
        if weights:
            module = [sys.executable, "-m", "benchmarks.gpu_steps"]
            self.run_step(name, [*module, step, weights, images, engine])
        else:
            self.skip_step(name, "the backbone is not in the cache or carry/: run `make gpu-pack`")
        return self.steps[name].get("figures", {})

    def run_tests(self, name: str, path: str, *wrapper: str) -> None:
        if missing := [m for m in ("pytest", "hypothesis", "cupy") if not find_spec(m)]:
            self.skip_step(name, f"{missing[0]} is not installed")
        elif not self.machine["gpus"]:
            self.skip_step(name, "there is no GPU")  # the tests would use the emulator
        else:
            self.run_step(name, [*wrapper, *PYTEST, path])

    def skip_step(self, name: str, reason: str) -> None:
        self.steps[name] = {"status": "skipped", "reason": reason}
        self._finish_step(name)

    def run_step(self, name: str, command: list[str]) -> None:
        """Run a step with a timeout of half the remaining time, so that a hang spares later steps."""
        start = time.monotonic()
        if (remaining := self.deadline - start) <= 0:
            self.skip_step(name, "the time limit was reached: increase LIMIT")
            return
        step: JsonObject = {"status": "running", "figures": {}}
        self.steps[name] = step
        timeout = min(remaining, max(remaining / 2, _MIN_STEP_TIMEOUT_SECONDS))
        process = _ProcessWithTimeout(command, self.environment, timeout)
        output: deque[str] = deque(maxlen=40)
        for line in process.read_lines():
            if line.startswith(FIGURE_PREFIX):
                step["figures"].update([json.loads(line.removeprefix(FIGURE_PREFIX))])
                self.save_report()
            elif line.startswith(SKIP_PREFIX):
                step["reason"] = line.removeprefix(SKIP_PREFIX)
            elif line:
                output.append(line.replace(str(ROOT), ".").replace(str(Path.home()), "~"))
        step["status"] = "skipped" if "reason" in step else process.status
        step["seconds"] = round(time.monotonic() - start, 1)
        step["output"] = list(output)
        self._finish_step(name)

    def get_goal_rows(self) -> dict[str, JsonObject]:
        figures = {name: step.get("figures", {}) for name, step in self.steps.items()}
        figures["frame"] = figures.get(f"frame, {self.fastest}", {})
        return evaluate_goals(figures, " ".join(self.machine["gpus"][:1]))

    def has_passed(self) -> bool:
        """Return whether any step measured a value, and no step failed or timed out."""
        steps = self.steps.values()
        no_failure = all(step["status"] in ("passed", "skipped") for step in steps)
        return no_failure and any(step.get("figures") for step in steps)

    def save_report(self) -> None:
        report = {
            "format": FORMAT_VERSION,
            "machine": self.machine,
            "fastest engine": self.fastest,
            "goals for an H100": self.get_goal_rows(),
            "steps": self.steps,
        }
        write_text(self.report_path, json.dumps(report, indent=1) + "\n")

    def _finish_step(self, name: str) -> None:
        print(f"{name}: {json.dumps(self.steps[name], indent=1)}", flush=True)
        self.save_report()


class _ProcessWithTimeout:
    """A command that is killed, with its children, after `seconds`."""

    def __init__(self, command: list[str], environment: dict[str, str], seconds: float) -> None:
        self.status = "running"
        self._timer = threading.Timer(seconds, self._stop_processes)
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )

    def read_lines(self) -> Iterator[str]:
        """Yield the output line by line, then set `status` to passed, failed or stopped."""
        self._timer.start()
        try:
            for line in self._process.stdout:
                yield line.rstrip()
            code = self._process.wait()
        except BaseException:  # Ctrl-C does not reach another process group
            self._stop_processes()
            raise
        finally:
            self._timer.cancel()
        if self.status == "running":
            self.status = "failed" if code else "passed"

    def _stop_processes(self) -> None:
        self.status = "stopped"
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def find_weights(preset: str) -> str | None:
    """Return the name of the preset's backbone if it is cached, or else its path in carry/, or None.

    The name is preferred, so that the engines that `tokencut export` built are reused.
    """
    name = str(Settings.from_preset(preset).backbone)
    try:
        open_model(name)
    except TokenCutError:
        path = get_weights_path(ROOT / "carry", name)
        return str(path) if path.exists() else None
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help="DINO ViT-S/16: a safetensors file or an export")
    parser.add_argument("--images", default="carry/data", help="a directory of images")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/<GPU>.json")
    default_seconds = JETSON_SECONDS if describe_jetson() else DEFAULT_SECONDS
    parser.add_argument("--seconds", type=float, default=default_seconds, help="for all steps")
    options = parser.parse_args()
    gpus = describe_machine()["gpus"]
    if not gpus and not options.out:
        parser.error("the NVIDIA driver shows no GPU; for a dry run without one, pass --out")
    weights = options.weights
    if weights and os.path.exists(weights):
        weights = os.path.abspath(weights)
    if not os.path.exists(options.images):
        print(f"{options.images} does not exist, so scikit-image's sample images are used")
    os.environ["HF_HUB_OFFLINE"] = "1"  # with no network, the hub client can wait for minutes

    check = GpuCheck(options.out or get_results_path(gpus[0]), options.seconds)
    check.run_all_steps(weights, os.path.abspath(options.images))
    print(format_summary(json.loads(check.report_path.read_text())))
    print(f"{'passed' if check.has_passed() else 'FAILED'}: {check.report_path}")
    sys.exit(0 if check.has_passed() else 1)


if __name__ == "__main__":
    main()
