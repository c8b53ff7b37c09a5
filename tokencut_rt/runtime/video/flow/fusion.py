"""The paper's rules for fusing appearance and flow similarities in one graph."""

from collections.abc import Sequence

from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.pipelines.base import Pipeline

FUSIONS = ("mean", "min", "max", "appearance", "flow")
# Static patches are all similar in the flow image, so slight motion before a fixed camera connects
# nearly every pair. A fused cut below this eigenvalue therefore falls back to appearance alone.
# On DAVIS, where an object always moves, the minimum is 0.6.
MIN_FUSED_EIGENVALUE = 0.5
_VIDEO_TAU_OFFSET = 0.1  # the paper's tau is 0.2 for images and 0.3 for video


class ConcatenatedKeys:
    """Unit appearance and flow keys, concatenated so that their cosine is the mean of both cosines.

    Rows are computed when they are sliced, because those of a long window would occupy 200 MB.
    """

    def __init__(self, kernels: Kernels, *modalities: Sequence[Array]) -> None:
        self._xp, self._modalities = kernels.xp, modalities
        self._nodes_per_frame, channel_count = modalities[0][0].shape
        self.shape = len(modalities[0]) * self._nodes_per_frame, 2 * channel_count

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        xp, node_count, (start, stop, _) = self._xp, self._nodes_per_frame, rows.indices(len(self))
        frames = slice(start // node_count, -(-stop // node_count))
        local_rows = slice(start - frames.start * node_count, stop - frames.start * node_count)
        blocks = (xp.concatenate(keys[frames])[local_rows] for keys in self._modalities)
        return xp.hstack([k / xp.sqrt(xp.einsum("nd,nd->n", k, k))[:, None] for k in blocks])


def get_video_tau(pipeline: Pipeline) -> float:
    """Return the cosine similarity above which two patches of a video are connected."""
    if pipeline.settings.tau is not None:
        return float(pipeline.settings.tau)
    return pipeline.engine.model.architecture.tau + _VIDEO_TAU_OFFSET


def build_fused_graph(
    kernels: Kernels, keys: Sequence[Array], flow_keys: Sequence[Array], fusion: str, tau: float
) -> PatchGraph:
    """Build one graph over several frames, from each frame's (nodes, channels) keys of both kinds."""
    xp = kernels.xp
    if fusion == "mean":
        return PatchGraph.from_keys(kernels, ConcatenatedKeys(kernels, keys, flow_keys), tau)
    if fusion == "flow":
        return PatchGraph.from_keys(kernels, xp.concatenate(flow_keys), tau)
    graph = PatchGraph.from_keys(kernels, xp.concatenate(keys), tau)
    if fusion == "appearance":
        return graph
    flow_graph = PatchGraph.from_keys(kernels, xp.concatenate(flow_keys), tau)
    combine = xp.bitwise_and if fusion == "min" else xp.bitwise_or
    return PatchGraph.from_bits(kernels, combine(graph.bits, flow_graph.bits, out=graph.bits))
