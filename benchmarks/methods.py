"""The time of refinement, UnionCut and multi-object cuts, against reference implementations."""

from functools import partial

from benchmarks.common import load_sample_image, save_results
from benchmarks.reference_solvers import count_votes_with_maxflow, refine_with_pydensecrf
from benchmarks.timing import time_interleaved
from tokencut_rt import TokenCut
from tokencut_rt.runtime.priors.unioncut import count_votes
from tokencut_rt.runtime.refine.refinement import refine_detections
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.grid_detections import GridDetections

if __name__ == "__main__":
    cut, multi_cut = (TokenCut("paper", device="cpu", max_objects=count) for count in (1, 3))
    kernels, image = cut.pipeline.kernels, load_sample_image((300, 400), "coffee")
    found = cut(image)
    detections = GridDetections.from_objects([(found.patch_masks[0], 1)], found.attention, None)
    keys = cut.engine.compute_keys(load_sample_image((384, 512))[None])[0]
    inputs = detections, Frame(image), found.geometry
    times = time_interleaved({
        "pydensecrf, 400 x 300": partial(refine_with_pydensecrf, image, found.mask),
        "crf": partial(refine_detections, kernels, "crf", *inputs),
        "bilateral": partial(refine_detections, kernels, "bilateral", *inputs),
        "PyMaxflow, 768 patches": partial(count_votes_with_maxflow, keys, (24, 32)),
        "unioncut": partial(count_votes, kernels, keys, (24, 32), cut.settings.thread_count),
        "one object, 480 x 480": partial(cut, load_sample_image()),
        "three objects": partial(multi_cut, load_sample_image()),
    })  # fmt: skip
    save_results("methods, milliseconds", times)
