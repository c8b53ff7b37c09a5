"""A fake TensorRT for the emulated GPU, which runs the ONNX model with OpenVINO.

It accepts only the names and signatures of one version's real bindings, and enforces TensorRT's
rules for contexts and CUDA graphs.
"""

import ctypes
import json
import re
from collections import Counter
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import xxhash

from tests.support import fake_cupy
from tests.support.tensorrt_api import read_api
from tokencut_rt.runtime.engines import tensorrt
from tokencut_rt.runtime.engines.openvino_core import create_cpu_config, get_core

_COMPILED = {}  # by the ONNX model's digest, which a plan stores

_PYTHON_TYPES = {
    "str": str,
    "bool": bool,
    "int": int,
    "SupportsInt": int,
    "uffer": bytes,
    "Dims": tuple,
    "tuple": tuple,
}


def _match_signature(parameters, arguments):
    declared = re.split(r", (?=\w+:)", parameters)[1:]
    required = sum("=" not in parameter for parameter in declared)
    for parameter, argument in zip(declared, arguments, strict=False):
        annotation = parameter.partition(": ")[2].partition(" = ")[0].partition(" | ")[0]
        expected = next((t for end, t in _PYTHON_TYPES.items() if annotation.endswith(end)), None)
        if not (
            isinstance(argument, expected)
            if expected
            else annotation.endswith(getattr(argument, "kind", "?"))
        ):
            return False
    return required <= len(arguments) <= len(declared)


def _map_memory(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def install_emulator(monkeypatch, version):
    """Replace TensorRT "10.3", "11" or "rtx", and return the module, with `faults` and `counts`."""
    api = read_api(version) or pytest.skip(f"the TensorRT {version} bindings are not installed")
    trt = create_fake_module(api, "tensorrt_rtx" if version == "rtx" else "tensorrt")
    monkeypatch.setattr(tensorrt, "import_tensorrt", lambda: trt)

    def bind_plan(engine, *arguments, real_bind=tensorrt.TensorRtEngine._bind_plan):
        trt.output_shapes = engine.model.output_shapes  # TensorRT would infer them
        return real_bind(engine, *arguments)

    monkeypatch.setattr(tensorrt.TensorRtEngine, "_bind_plan", bind_plan)
    return trt


def create_fake_module(api, name):
    trt = ModuleType(name)
    trt.__version__ = api["__version__"]
    trt.faults = set()
    trt.counts = Counter()
    trt.runs = []  # the input shape of each enqueue or replay
    trt.contexts = Counter()  # by the maximum input shape of their engine
    rtx = name == "tensorrt_rtx"

    def check_call(kind, member, arguments):
        assert any(_match_signature(overload, arguments) for overload in api[kind][member]), (
            kind,
            member,
            arguments,
        )

    class CheckedObject:
        def __init__(self, *arguments, skip_check=False, **state):
            vars(self).update(state, kind=type(self).__name__)
            if not skip_check:
                check_call(self.kind, "__init__", arguments)

        def __setattr__(self, member, value):
            assert member in api[self.kind], member
            vars(self)[member] = value

        def __getattribute__(self, member):
            value = object.__getattribute__(self, member)
            if member.startswith("_") or member not in vars(type(self)):
                return value
            return lambda *arguments: check_call(self.kind, member, arguments) or value(*arguments)

    def create_object(kind, **state):
        return kind(skip_check=True, **state)

    class Member(int):
        pass

    def create_enum(kind):
        members = {
            member: Member(index) for index, member in enumerate(api[kind]) if member.isupper()
        }
        for member in members.values():
            member.kind = kind
        return SimpleNamespace(**members)

    class ILogger:
        kind, Severity = "ILogger", create_enum("Severity")

    class INetworkDefinition(CheckedObject):
        pass

    class OnnxParser(CheckedObject):
        def __init__(self, network, logger):
            super().__init__(network, logger, network=network)

        def parse(self, model):
            digest = vars(self.network)["model"] = xxhash.xxh3_64_hexdigest(model)
            if digest not in _COMPILED:
                graph = get_core().read_model(model)
                _COMPILED[digest] = get_core().compile_model(
                    graph, "CPU", create_cpu_config("fp32", 1)
                )
            return "parse" not in trt.faults

        def get_error(self, index):
            return "an unknown operator"

    class IOptimizationProfile(CheckedObject):
        def set_shape(self, tensor, minimum, optimum, maximum):
            self.shapes[tensor] = minimum, maximum

    class ITimingCache(CheckedObject):
        def serialize(self):
            return self.stored + b"."

    class IBuilderConfig(CheckedObject):
        def clear_flag(self, flag):
            pass

        def set_flag(self, flag):
            self.flags.append(flag)

        def set_preview_feature(self, feature, enable):
            trt.counts["scratch resizing"] = enable

        def set_compute_capability(self, capability, index):
            assert (capability, self.num_compute_capabilities) == (trt.ComputeCapability.SM75, 1)
            trt.faults.add("build")  # the real builder has no float32 MatMul for Turing

        def set_memory_pool_limit(self, pool, size):
            trt.counts["workspace bytes"] = size

        def add_optimization_profile(self, profile):
            self.shapes.update(profile.shapes)

        def create_timing_cache(self, stored):
            trt.counts["timing cache bytes"] = len(stored)
            return create_object(ITimingCache, stored=stored)

        def set_timing_cache(self, timings, ignore_mismatch):
            return True

    class Builder(CheckedObject):
        def create_network(self, flags):
            return create_object(INetworkDefinition)

        def create_builder_config(self):
            return create_object(IBuilderConfig, shapes={}, flags=[])

        def create_optimization_profile(self):
            return create_object(IOptimizationProfile, shapes={})

        def build_serialized_network(self, network, config):
            trt.counts["built"] += 1
            minimum, maximum = config.shapes["frames"]
            kind = "fixed" if minimum == maximum else "batch" if maximum[0] > 1 else "single"
            if trt.faults & {"build", f"build {kind}"}:
                return None
            plan = {
                "model": network.model,
                "shapes": config.shapes,
                "faults": sorted(trt.faults),
                "user allocation": rtx and trt.BuilderFlag.REQUIRE_USER_ALLOCATION in config.flags,
            }
            return json.dumps(plan).encode()

    def get_scratch_bytes(shapes):
        return 100 * shapes["frames"][0] * shapes["position"][1]

    def run_model(plan, state):
        inputs = {
            name: _map_memory(state[name], shape, np.float32)
            for name, shape in state["shapes"].items()
        }
        trt.runs.append(inputs["frames"].shape)
        if not fake_cupy.gpu.runs_kernels:
            return
        outputs = {
            min(port.names & state.keys()): a
            for port, a in _COMPILED[plan["model"]](inputs).items()
        }
        keys = outputs["keys"]
        if "wrong keys" in plan["faults"]:
            keys[...] = keys[:, ::-1]
        if "wrong when large" in plan["faults"] and keys.shape[1] > 500:
            keys[...] = keys[:, ::-1]
        if "first image only" in plan["faults"]:
            keys[1:] = keys[0]
        if "overflow" in trt.faults:
            keys *= np.nan
        for name, array in outputs.items():
            _map_memory(state[name], array.shape, np.float32)[...] = array

    class IExecutionContext(CheckedObject):
        """`state` holds the shapes, and each tensor's address."""

        def set_input_shape(self, tensor, shape):
            minimum, maximum = self.plan["shapes"][tensor]
            self.state["shapes"] = self.state["shapes"] | {tensor: shape}
            return all(a <= size <= b for a, size, b in zip(minimum, shape, maximum, strict=True))

        def get_tensor_shape(self, tensor):
            batch, height, width, _ = self.state["shapes"]["frames"]
            return trt.output_shapes(batch, (height, width))[tensor]

        def set_tensor_address(self, tensor, address):
            self.state[tensor] = address
            return True

        def update_device_memory_size_for_shapes(self):
            return get_scratch_bytes(self.state["shapes"])

        def set_device_memory(self, address, size):
            self.state["scratch"] = address, size

        def execute_async_v3(self, stream):
            target, state = fake_cupy.STREAMS[stream], dict(self.state)
            capturing = target.captured is not None
            if "enqueue" in trt.faults or ("capture" in trt.faults and capturing):
                return False
            assert state["scratch"][1] >= get_scratch_bytes(state["shapes"])
            assert self.nvtx_verbosity == trt.ProfilingVerbosity.NONE
            if capturing:
                assert self.last_states[-1:] == [state], "capture needs one enqueue beforehand"
            if capturing and rtx:
                assert self.plan["user allocation"]
                assert self.eager, "the graph would keep the fallback kernels"
            self.last_states[:] = [state]

            def run_context():
                assert self.state == state, (
                    "the context changed while its work or its graph was pending"
                )
                run_model(self.plan, state)

            target.enqueue_work(run_context)
            return True

    class IRuntimeCache(CheckedObject):
        def deserialize(self, blob):
            trt.counts["kernels loaded"] += 1
            return True

        def serialize(self):
            return b"kernels"

    class IRuntimeConfig(CheckedObject):
        def set_execution_context_allocation_strategy(self, strategy):
            pass

        def create_runtime_cache(self):
            return create_object(IRuntimeCache)

        def set_runtime_cache(self, cache):
            return True

    class EngineInspector(CheckedObject):
        def get_engine_information(self, output_format):
            layer = "__myl_Softmax" if "unfused" in self.plan["faults"] else "_gemm_mha_v2_myl0_5"
            return json.dumps({"Layers": [{"Name": layer}]})

    class ICudaEngine(CheckedObject):
        def create_engine_inspector(self):
            return create_object(EngineInspector, plan=self.plan)

        def create_runtime_config(self):
            return create_object(IRuntimeConfig)

        def create_execution_context(self, options):
            trt.contexts[tuple(self.plan["shapes"]["frames"][1])] += 1
            eager = rtx and (
                options.dynamic_shapes_kernel_specialization_strategy
                == trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
            return create_object(
                IExecutionContext, plan=self.plan, state={"shapes": {}}, last_states=[], eager=eager
            )

    class Runtime(CheckedObject):
        def deserialize_cuda_engine(self, plan):
            if "incompatible plan" in trt.faults:
                trt.faults.remove("incompatible plan")
                return None
            return create_object(ICudaEngine, plan=json.loads(plan))

    for kind in (ILogger, OnnxParser, Builder, Runtime):
        setattr(trt, kind.__name__, kind)
    for kind in (
        "BuilderFlag",
        "ComputeCapability",
        "PreviewFeature",
        "ExecutionContextAllocationStrategy",
        "DynamicShapesKernelSpecializationStrategy",
        "LayerInformationFormat",
        "MemoryPoolType",
        "NetworkDefinitionCreationFlag",
        "ProfilingVerbosity",
    ):
        if kind in api:
            setattr(trt, kind, create_enum(kind))
    return trt
