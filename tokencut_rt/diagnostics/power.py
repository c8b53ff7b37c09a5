"""Power measurement, from a Jetson's rail sensors or through NVML."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokencut_rt.host import search_file
from tokencut_rt.runtime.engines.device import Gpu

_SAMPLE_INTERVAL_SECONDS = 0.05


class PowerMeter(NamedTuple):
    name: str  # of the rails or the GPU
    read_watts: Callable[[], float]


def find_power_meter(gpu: Gpu | None, root: Path = Path("/")) -> PowerMeter | None:
    """Return the meter of the Jetson whose file system is at `root`, else that of `gpu`, or None."""
    return _find_jetson_meter(root) or (_find_nvml_meter(gpu) if gpu else None)


def measure_power(
    meter: PowerMeter, run_frame: Callable[[], object], seconds: float = 3.0
) -> dict[str, object]:
    """Call `run_frame` in a loop for `seconds`, and return the mean watts and the joules per call.

    Only the second half is sampled, since the sensors average over up to a second.
    """
    start = time.perf_counter()
    frame_count = 0

    def sample_power() -> list[float]:
        time.sleep(seconds / 2)
        readings = [meter.read_watts()]
        while time.perf_counter() - start < seconds - _SAMPLE_INTERVAL_SECONDS:
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
            readings.append(meter.read_watts())
        return readings

    with ThreadPoolExecutor(1) as pool:
        readings = pool.submit(sample_power)
        while not readings.done():
            run_frame()
            frame_count += 1
    watts = float(np.mean(readings.result()))
    joules = watts * (time.perf_counter() - start) / frame_count
    return {"of": meter.name, "watts": round(watts, 2), "joules_per_frame": round(joules, 5)}


def _find_jetson_meter(root: Path) -> PowerMeter | None:
    """Prefer the board's input sensor, and fall back to the sum of the module's rails."""
    drivers = root / "sys/bus/i2c/drivers"
    for meter in (_find_thor_meter(drivers), _create_ina3221_meter(drivers)):
        with suppress(OSError):  # some releases let only root read them
            if meter and meter.read_watts():
                return meter
    return None


def _find_thor_meter(drivers: Path) -> PowerMeter | None:
    """Use the carrier board's INA238 (microwatts): Thor's INA3221 covers only some of the rails."""
    sensor = min(drivers.glob("ina238/*-0044/hwmon/hwmon*/power1_input"), default=None)
    return PowerMeter("VIN", lambda: int(sensor.read_text()) / 1e6) if sensor else None


def _create_ina3221_meter(drivers: Path) -> PowerMeter:
    rails = {}
    for label in sorted(drivers.glob("ina3221/*0040/hwmon/hwmon*/in[123]_label")):
        channel = label.name[2]
        millivolts, milliamps = (label.with_name(f"{q}{channel}_input") for q in ("in", "curr"))
        rails[search_file(label, r"(\S+)") or label.name] = millivolts, milliamps
    if "VDD_IN" in rails:  # it includes the other rails
        rails = {"VDD_IN": rails["VDD_IN"]}

    def read_watts() -> float:
        return sum(int(mv.read_text()) * int(ma.read_text()) for mv, ma in rails.values()) / 1e6

    return PowerMeter(" + ".join(rails), read_watts)


def _find_nvml_meter(gpu: Gpu) -> PowerMeter | None:
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            bus_id = gpu.cupy.cuda.Device(gpu.index).pci_bus_id
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
            pynvml.nvmlDeviceGetPowerUsage(handle)  # raises if the GPU has no sensor
            return PowerMeter(gpu.name, lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1e3)
    return None
