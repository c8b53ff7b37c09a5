"""Count the parts that cross a line: `python examples/count_parts.py SOURCE [BACKGROUND]`.

SOURCE is a video of a fixed camera above a conveyor. BACKGROUND is an image of the empty belt, which
is otherwise learned from the video. This example needs the `supervision` extra.
"""

import sys

import supervision as sv

from tokencut_rt import TokenCut

line = None
with TokenCut("objects", size=448, background=sys.argv[2] if len(sys.argv) > 2 else "auto") as cut:
    for found in cut.video(sys.argv[1]):
        if line is None:  # a vertical line through the middle of the frame
            width, height = found.size_wh
            ends = sv.Point(width / 2, height), sv.Point(width / 2, 0)
            line = sv.LineZone(*ends, triggering_anchors=[sv.Position.CENTER])
        line.trigger(found.to_supervision())
if line:
    print(f"{line.in_count} to the left, {line.out_count} to the right")
