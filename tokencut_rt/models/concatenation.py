"""Concatenation of two backbones: both process each frame, and their unit keys are concatenated."""

from dataclasses import replace

import numpy as np

from tokencut_rt.models.backbones import PARTNER_PREFIX, Architecture

Backbone = tuple[Architecture, dict[str, np.ndarray]]


def concatenate_backbones(first: Backbone, second: Backbone) -> Backbone:
    """Return `first` with `second` as its partner, adapted to the patch size of `first`."""
    (architecture, tensors), (partner, partner_tensors) = first, second
    # Area resampling is linear, so it folds into the patch embedding. Both then use the same grid.
    upsampled = np.eye(architecture.patch).repeat(partner.patch, 0)
    resize = upsampled.reshape(partner.patch, architecture.patch, -1).mean(1)
    embed = partner_tensors["embed.weight"].reshape(partner.width, partner.patch, partner.patch, 3)
    embed = np.einsum("dyxc,yi,xj->dijc", embed, resize, resize, optimize=True)
    partner_tensors["embed.weight"] = np.ascontiguousarray(
        embed.reshape(len(embed), -1), np.float32
    )

    # The cosine of the concatenated keys is the mean of the two backbones' cosines.
    tau = round((architecture.tau + partner.tau) / 2, 3)
    combined = replace(architecture, tau=tau, partner=replace(partner, patch=architecture.patch))
    return combined, tensors | {PARTNER_PREFIX + name: t for name, t in partner_tensors.items()}
