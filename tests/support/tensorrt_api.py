"""The names and signatures of real TensorRT bindings, read with no TensorRT library and no GPU."""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

BINDINGS = Path(sys.prefix, "tensorrt-bindings")  # .ci/run puts a directory for each version here


@cache
def read_api(version):
    """Return {class: {member: its overloads' parameter lists}}, or None if not installed."""
    if version == "rtx":
        command, environment = [sys.executable, "-I", __file__, "tensorrt_rtx"], {}
    elif directory := next(BINDINGS.glob(f"{version}.*"), None):
        stubs = _build_stub_libraries(directory / "tensorrt_bindings" / "tensorrt.so")
        command = [(directory / "python").resolve(), "-B", __file__, "tensorrt_bindings"]
        environment = {"PYTHONPATH": directory, "LD_LIBRARY_PATH": stubs.name}
    else:
        return None
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if "No module named 'tensorrt_rtx'" in process.stderr:
        return None
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def _build_stub_libraries(extension):
    stubs = tempfile.TemporaryDirectory()
    undefined = subprocess.check_output(["nm", "-D", "-u", extension], text=True)
    symbols = re.findall(r"U (?!_?Py)(\w+)$", undefined, re.MULTILINE)
    source = "".join(f"long {symbol}() {{ return 0; }}\n" for symbol in symbols)
    dynamic_section = subprocess.check_output(["readelf", "-d", extension], text=True)
    for library in re.findall(r"\[(lib(?:nv|cuda)\S+)\]", dynamic_section):
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", Path(stubs.name, library)]
        subprocess.run(command, input=source.encode(), check=True)
    return stubs


def _describe_module(module):
    classes = dict(inspect.getmembers(module, inspect.isclass)) | {
        "Severity": module.ILogger.Severity
    }
    api = {"__version__": module.__version__}
    for name, cls in classes.items():
        api[name] = {
            member: re.findall(rf"^(?:\d+\. )?{member}\((self.*)\) ->", doc, re.MULTILINE)
            for member in dir(cls)
            if isinstance(doc := getattr(cls, member, None).__doc__ or "", str)
        }
    return api


if __name__ == "__main__":
    print(json.dumps(_describe_module(import_module(sys.argv[1]))))
