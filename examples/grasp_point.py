"""Print the grasps in pick order: `python examples/grasp_point.py RGB DEPTH_MM.png FX FY CX CY`."""

import sys

import numpy as np

from tokencut_rt import TokenCut

GRIPPER_WIDTH = 0.12  # metres

rgb, depth, *intrinsics = sys.argv[1:]
with TokenCut("objects", gripper_width=GRIPPER_WIDTH) as cut:
    found = cut(rgb, depth=depth, intrinsics=[float(value) for value in intrinsics])

placement = found.placement
grasp = placement.grasp
for index in placement.pick_order:
    if blockers := placement.pick_blockers[index]:
        print(f"object {index} cannot be picked now: {', '.join(blockers)}")
        continue
    position = ", ".join(f"{value:.3f}" for value in grasp.position[index])
    approach = ", ".join(f"{value:.2f}" for value in grasp.approach[index])
    print(
        f"object {index}: position ({position}) m, approach ({approach}), "
        f"yaw {np.degrees(grasp.yaw[index]):.0f} degrees, width {grasp.width[index]:.3f} m"
    )
