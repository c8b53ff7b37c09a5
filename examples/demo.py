"""Find the object in a photo, save an overlay, and time it: `python examples/demo.py [OUTPUT]`."""

import statistics
import sys
from pathlib import Path

import skimage.data

from tokencut_rt import TokenCut

output_path = Path(sys.argv[1] if len(sys.argv) > 1 else "out/demo.jpg")
photo = skimage.data.coffee()

with TokenCut() as cut:
    cut.warmup((600, 400), batches=False)
    found = cut(photo)
    milliseconds = statistics.median(cut(photo).timings["total"] for _ in range(20))
    print(f"box {found.xyxy[0].tolist()}, confidence {found.confidence[0]:.2f}")
    print(f"{milliseconds:.1f} ms for 600 x 400 with {cut.engine}; the paper takes 320 ms (0.32 s)")

found.save(output_path)
print(f"saved {output_path}")
