"""The descriptors of arbitrary masks, on the host. `models/descriptors.py` defines them."""

import numpy as np

from tokencut_rt.models.descriptors import COLOUR_OFFSET, get_colour_bin_parameters
from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs


def pool_descriptors(outputs: EngineOutputs, masks: np.ndarray) -> np.ndarray:
    """Pool one image's `tokens` and `colours` as the engine does for its candidates.

    Args:
        outputs: A detector's engine outputs for one image.
        masks: (n, h, w) on the grid of the candidates' logits: bool, or each cell's covered fraction.

    Returns:
        float32 (n, channels) descriptors. That of an empty mask is 0.
    """
    from tokencut_rt.kernels.cpu.pooling import average_tokens, count_colours

    masks, tokens, colours = (
        np.require(array, np.float32, ["C", "W"])
        for array in (masks, outputs["tokens"], outputs["colours"])
    )
    cells, offset = masks.reshape(len(masks), len(colours)), np.float32(COLOUR_OFFSET)
    histograms = count_colours(cells, colours, offset, *get_colour_bin_parameters())
    return np.hstack([average_tokens(masks, tokens, MASK_SCALE), histograms])
