"""The detector's outputs on a GPU, each downloaded only if it is read."""

from collections.abc import Iterator, Mapping

from tokencut_rt.kernels import Array
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu


class LazyOutputs(Mapping[str, object]):
    """The `EngineOutputs` of image `row` of a `batch`, which are on the host when read by name.

    `on_host` has the outputs that are already there.
    """

    def __init__(
        self, gpu: Gpu, batch: DeviceTensors, row: int, on_host: dict[str, object]
    ) -> None:
        self._gpu, self._batch, self._row, self._on_host = gpu, batch, row, on_host

    def get_device_array(self, name: str) -> Array:
        """Return output `name` without downloading it, for use inside `gpu.select_stream()`."""
        return self._batch[name][self._row]

    def __getitem__(self, name: str) -> object:
        if name not in self._on_host:
            with self._gpu.select_stream():
                self._on_host[name] = self._gpu.kernels.to_host(self.get_device_array(name))
        return self._on_host[name]

    def __contains__(self, name: object) -> bool:
        return name in self._on_host or name in self._batch

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch | self._on_host)

    def __len__(self) -> int:
        return len(self._batch | self._on_host)
