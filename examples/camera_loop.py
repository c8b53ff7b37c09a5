"""Track objects in a camera, a URL or a file: `python examples/camera_loop.py [SOURCE]`."""

import sys

from tokencut_rt import TokenCut

with TokenCut("fast") as cut:
    for found in cut.stream(sys.argv[1] if len(sys.argv) > 1 else 0):
        age_ms = 1e3 * found.age
        for object_id, box in zip(found.ids, found.xyxy.tolist(), strict=True):
            print(f"frame {found.frame_number}: object {object_id} at {box}, {age_ms:.0f} ms old")
