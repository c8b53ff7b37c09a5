"""How a layer's work is divided among blocks and warps. Each tiling is compiled separately."""

from typing import NamedTuple

from tokencut_rt.kernels.cuda.program import join_sources
from tokencut_rt.kernels.cuda.vit.weights import HEAD_DIM

_HEADERS = "block.cuh", "vit/instructions.cuh", "vit/tiles.cuh"
_TILE_ROW_BYTES = 2 * HEAD_DIM
_WARP_KEYS = 64  # as in attention.cu


class LinearTiling(NamedTuple):
    """The output tile of a block and of a warp in linear.cu. The fields become its constants."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stage_count: int  # the depth of the copy pipeline in shared memory

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        return self.stage_count * (self.rows + self.columns) * _TILE_ROW_BYTES

    def get_source(self) -> str:
        return get_vit_source("linear.cu", self._asdict())


class AttentionTiling(NamedTuple):
    """The queries of a block and of a warp in attention.cu. The fields become its constants."""

    rows: int
    warp_rows: int
    key_splits: int
    stage_count: int

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * self.key_splits

    @property
    def shared_bytes(self) -> int:
        return self.stage_count * 2 * _WARP_KEYS * self.key_splits * _TILE_ROW_BYTES

    def get_source(self) -> str:
        return get_vit_source("attention.cu", self._asdict())


Tiling = LinearTiling | AttentionTiling
Tilings = dict[str, Tiling]
"""A tiling for each of `LAYER_NAMES`."""

LAYER_NAMES = "qkv", "attention", "projection", "expansion", "contraction"

# These fit any GPU (48 KB of shared memory) and any layer width that is a multiple of 128.
PORTABLE_TILINGS: Tilings = {
    name: AttentionTiling(64, 16, 1, 3) if name == "attention" else LinearTiling(64, 128, 32, 32, 2)
    for name in LAYER_NAMES
}

# A search times these in order until its budget ends, so the most promising come first.
LATENCY_CANDIDATES: tuple[Tiling, ...] = (
    LinearTiling(64, 64, 32, 32, 4),
    AttentionTiling(64, 16, 2, 2),
    LinearTiling(128, 96, 32, 32, 3),
    AttentionTiling(48, 16, 4, 2),
    LinearTiling(32, 96, 16, 32, 6),
    LinearTiling(64, 192, 32, 32, 3),
    LinearTiling(48, 64, 16, 32, 7),
    AttentionTiling(80, 16, 3, 2),
    LinearTiling(128, 128, 64, 32, 3),
    LinearTiling(96, 64, 32, 32, 5),
    LinearTiling(64, 96, 32, 32, 4),
    LinearTiling(64, 128, 32, 32, 4),
    AttentionTiling(48, 16, 3, 3),
    LinearTiling(96, 192, 48, 32, 3),
    LinearTiling(32, 64, 16, 32, 4),
)
"""For a single frame, where small tiles and deep pipelines keep every multiprocessor busy."""
THROUGHPUT_CANDIDATES: tuple[Tiling, ...] = (
    LinearTiling(128, 128, 64, 32, 2),
    AttentionTiling(128, 32, 1, 3),
    LinearTiling(128, 128, 64, 64, 3),
    LinearTiling(128, 128, 32, 64, 3),
    LinearTiling(128, 64, 32, 32, 3),
    AttentionTiling(128, 16, 1, 3),
    LinearTiling(128, 192, 64, 32, 3),
    LinearTiling(64, 128, 32, 64, 3),
)
"""For more tokens than fill the GPU, where large tiles read the least memory."""


def create_tiling(layer_name: str, fields: list[int]) -> Tiling:
    """Return the tiling of the layer `layer_name` that has these field values."""
    return (AttentionTiling if layer_name == "attention" else LinearTiling)._make(fields)


def get_vit_source(file_name: str, sizes: dict[str, int] | None = None) -> str:
    """Return the source of `file_name` with its headers, and with `sizes` as upper-case constants."""
    constants = {name.upper(): size for name, size in (sizes or {}).items()}
    return join_sources((*_HEADERS, f"vit/{file_name}"), {"HEAD_DIM": HEAD_DIM, **constants})
