"""Distributed labelling on Ray Data, with one worker per GPU or, without GPUs, per two CPU cores."""

import inspect
import json
import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import SettingsError, TokenCutError, import_optional
from tokencut_rt.io.redaction import redact_text
from tokencut_rt.labelling.journal import JournalEntry
from tokencut_rt.labelling.worker import label_images

LOCAL_ADDRESS = "local"
_CHUNK_SIZE = 100_000  # images submitted to Ray at a time, which bounds the driver's memory
_GPU_BATCH_SIZE = 256
_CPU_BATCH_SIZE = 8
_LOOPBACK_OPTIONS = {
    "include_dashboard": False,
    "_node_ip_address": "127.0.0.1",
    "object_store_memory": 1 << 28,
}


class _LabelWorker:
    """A Ray actor. It exchanges JSON, because Arrow rejects undecodable text and all-None columns."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.cut = TokenCut(**keywords)

    def __call__(self, batch: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
        entries = label_images(self.cut, map(json.loads, batch["item"]))
        return {"entry": [json.dumps(entry) for entry in entries]}


def validate_address(address: str) -> None:
    """Raise if `address` is a Ray Client address, which Ray Data does not support."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS", address)
    if address.lower().startswith("ray://"):
        raise SettingsError(
            "Ray Data cannot run through Ray Client (ray://). Run this command on a node of the "
            "cluster with `--ray auto` or `--ray HOST:6379`, or submit it with "
            "`ray job submit -- tokencut label ... --ray auto`"
        )


def label_on_ray(
    address: str, images: Iterable[tuple[str, str]], keywords: dict[str, Any]
) -> Generator[JournalEntry, None, None]:
    """Yield an entry for each (name, path) of `images`, in any order. Ray retries a failed batch."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if is_local := address == LOCAL_ADDRESS:
        # Despite its name, this restricts Ray to loopback. Ray reads it at import time.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray = import_optional("ray", "ray")
    ray_data = import_optional("ray.data", "ray")
    try:
        with _disable_api_server(ray) if is_local else nullcontext():
            options = _LOOPBACK_OPTIONS if is_local else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray_data.DataContext.get_current().enable_progress_bars = False
        resources = ray.cluster_resources()
        gpu_count = 0 if keywords.get("device") == "cpu" else int(resources.get("GPU", 0))
        core_count = int(resources.get("CPU", 1))
        default_threads = min(8, max(1, core_count // gpu_count)) if gpu_count else 2
        threads = min(core_count, keywords.get("threads") or default_threads)
        pool_size = min(gpu_count or core_count, core_count // threads)
        keywords = keywords | {"threads": threads, "device": "cuda" if gpu_count else "cpu"}

        images = iter(images)
        batch_size = _GPU_BATCH_SIZE if gpu_count else _CPU_BATCH_SIZE
        while chunk := [json.dumps(image) for image in islice(images, _CHUNK_SIZE)]:
            pool = ray_data.ActorPoolStrategy(
                min_size=1, max_size=pool_size, initial_size=pool_size
            )
            items = ray_data.from_items(chunk, override_num_blocks=-(-len(chunk) // batch_size))
            labelled = items.map_batches(
                _LabelWorker,
                fn_constructor_args=(keywords,),
                compute=pool,
                batch_size=None,
                num_cpus=threads,
                num_gpus=min(gpu_count, 1),
            )
            for row in labelled.iter_rows():
                yield JournalEntry(*json.loads(row["entry"]))
    except (ray.exceptions.RayError, ConnectionError, ValueError) as error:
        reason = redact_text(str(error).strip().splitlines()[-1])
        raise TokenCutError(f"Ray failed: {reason}") from None
    finally:
        ray.shutdown()


@contextmanager
def _disable_api_server(ray: ModuleType) -> Iterator[None]:
    """Keep Ray from starting its API server, which queries cloud metadata addresses.

    Ray has no option for this, so a private method is patched. If the installed Ray does not start the
    server through that method, or would listen beyond loopback, raise before anything starts.
    """
    from unittest import mock

    try:
        node = import_module("ray._private.node").Node
        starts_server = "self.start_api_server(" in inspect.getsource(node.start_head_processes)
        is_loopback_only = not import_module("ray._private.ray_constants").ENABLE_RAY_CLUSTER
        can_patch = starts_server and is_loopback_only and callable(node.start_api_server)
    except (ImportError, AttributeError, OSError):
        can_patch = False
    if not can_patch:
        raise TokenCutError(
            f"Ray {ray.__version__} cannot be restricted to loopback. Install the version that "
            "tokencut-rt's `ray` extra requires, omit --ray, or start a cluster yourself and "
            "pass `--ray auto`"
        )
    with mock.patch.object(node, "start_api_server"):
        yield
