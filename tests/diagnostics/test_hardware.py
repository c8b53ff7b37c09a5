"""Diagnostics, with a fake Jetson file system and a mocked NVML."""

import json
import time
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.machines import ORIN_NANO, THOR, create_fake_root
from tests.support.samples import call_cli
from tokencut_rt.diagnostics import doctor
from tokencut_rt.diagnostics.power import find_power_meter, measure_power


def test_doctor_reports_conflicting_wheels_on_jetson(tmp_path, monkeypatch):
    wheels = {"onnxruntime": ["onnxruntime", "onnxruntime-gpu"], "cv2": ["opencv-python"]}
    monkeypatch.setattr(doctor, "find_spec", wheels.get)
    monkeypatch.setattr(metadata, "packages_distributions", lambda: wheels)
    monkeypatch.setattr(metadata, "version", lambda name: "2.1")
    checks = {
        check.part: check for check in doctor.run_checks(create_fake_root(tmp_path, ORIN_NANO))
    }
    assert "Orin Nano Developer Kit, JetPack 6.2" in checks["Jetson"].found
    assert checks["power mode"].found == "7W"
    assert "nvpmodel" in checks["power mode"].fix
    assert "shadows" in checks["OpenCV"].fix
    assert "pip uninstall onnxruntime onnxruntime-gpu" in checks["ONNX Runtime"].fix
    assert "constraints/jetpack6.txt" in checks["NumPy"].fix
    assert "gpu12" in checks["CuPy"].fix


def test_doctor_reports_selected_engine():
    result = call_cli("doctor", "--json", "--device", "cpu")
    assert json.loads(result.stdout)[-1]["found"].startswith("openvino")
    result = call_cli("doctor", "--engine", "tensorrt", "--device", "cpu")
    assert result.returncode == 1
    assert "nothing" in result.stdout


def remove_matching_files(files, substring):
    return {name: text for name, text in files.items() if substring not in name}


@pytest.mark.parametrize(
    ("files", "rails", "watts"),
    [
        (ORIN_NANO, "VDD_IN", 7),
        (THOR, "VIN", 42.5),
        (remove_matching_files(THOR, "ina238"), "VDD_GPU + VDD_CPU_SOC_MSS", 24),
    ],
    ids=["Orin Nano", "Thor", "Thor on another carrier"],
)
def test_jetson_meter_prefers_input_rail(tmp_path, files, rails, watts):
    meter = find_power_meter(None, create_fake_root(tmp_path, files))
    assert (meter.name, meter.read_watts()) == (rails, watts)


def test_unreadable_rails_give_no_meter(tmp_path):
    assert (
        find_power_meter(None, create_fake_root(tmp_path, remove_matching_files(ORIN_NANO, "curr")))
        is None
    )


def test_energy_per_frame_accounts_for_frame_count(tmp_path):
    frames = []
    meter = find_power_meter(None, create_fake_root(tmp_path, ORIN_NANO))
    report = measure_power(meter, lambda: frames.append(time.sleep(0.01)), seconds=0.3)
    assert report["watts"] == 7
    assert report["joules_per_frame"] * len(frames) >= 7 * 0.15


def test_nvml_meter_converts_milliwatts(tmp_path):
    pynvml = pytest.importorskip("pynvml")
    device = SimpleNamespace(pci_bus_id="0000:01:00.0")
    gpu = SimpleNamespace(
        index=0, name="RTX", cupy=SimpleNamespace(cuda=SimpleNamespace(Device=lambda _: device))
    )
    calls = dict.fromkeys(
        ("nvmlInit", "nvmlDeviceGetHandleByPciBusId", "nvmlDeviceGetPowerUsage"), mock.DEFAULT
    )
    with mock.patch.multiple(pynvml, autospec=True, **calls) as mocks:
        mocks["nvmlDeviceGetPowerUsage"].return_value = 250_000
        assert find_power_meter(gpu, tmp_path).read_watts() == 250
