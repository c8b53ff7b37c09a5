"""Fake system files of Jetsons and desktops."""


def _make_ina3221_files(bus, millivolts, milliamps, *labels):
    directory = f"sys/bus/i2c/drivers/ina3221/{bus}-0040/hwmon/hwmon3"
    files = {}
    for channel, label in enumerate(labels, 1):
        files[f"{directory}/in{channel}_label"] = f"{label}\n"
        files[f"{directory}/in{channel}_input"] = f"{millivolts}\n"
        files[f"{directory}/curr{channel}_input"] = f"{milliamps}\n"
    return files


ORIN_NANO = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.4, GCID: 1, BOARD: generic\n",
    "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "var/lib/nvpmodel/status": "pmode:0001",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=7W >",
    "usr/lib/python3.10/dist-packages/cv2/__init__.py": "",
    **_make_ina3221_files(1, 5000, 1400, "VDD_IN", "VDD_SOC"),
}
THOR = {
    "etc/nv_tegra_release": "# R38 (release), REVISION: 2.1, GCID: 1, BOARD: generic\n",
    "sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input": "42500000\n",
    **_make_ina3221_files(2, 12000, 1000, "VDD_GPU", "VDD_CPU_SOC_MSS"),
}


def make_desktop_files(banner):
    """Return the files of a machine whose `bin/nvidia-smi` prints `banner` in its header."""
    return {"bin/nvidia-smi": f"#!/bin/sh\necho '+---+'\necho '| NVIDIA-SMI {banner}     |'\n"}


def create_fake_root(directory, files):
    """Write `files`, a map from relative path to text, as executables under `directory`."""
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    return directory
