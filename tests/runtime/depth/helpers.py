"""Placements of ground-truth masks."""

from tests.support.scenes import render_scene
from tokencut_rt.runtime.depth.placement import Placement
from tokencut_rt.runtime.structures.packed_masks import PackedMasks


def locate_masks(masks, depth, **options):
    """Return the `Placement` of bool (n, H, W) `masks` in the `DepthMap` `depth`."""
    return Placement(PackedMasks.from_masks(list(masks), None, depth.size_hw), depth, **options)


def render_placement(objects, gripper_width=None, depth_range=None, **options):
    scene = render_scene(objects, **options)
    return scene, locate_masks(
        scene.masks, scene.depth, gripper_width=gripper_width, depth_range=depth_range
    )
