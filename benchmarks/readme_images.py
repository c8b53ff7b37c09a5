"""Draws the README's figure from scikit-image's sample images."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import RESULTS_DIRECTORY, create_cpu_cut, load_sample_image

SIZE_HW = 400, 600

if __name__ == "__main__":
    best, objects = create_cpu_cut(preset="best"), create_cpu_cut(preset="objects")
    coffee, coins = load_sample_image(SIZE_HW, "coffee"), load_sample_image((400, 507), "coins")
    spoon = 358, 290
    panels = {
        "The main object": best(load_sample_image((400, 400), "camera")).plot(),
        "The one that you pick": objects(coffee, point=spoon).plot(),
        "Every object": objects(coins).plot(),
    }
    widths = np.array([rgb.shape[1] for rgb in panels.values()])
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    row = figure.subplots(1, len(panels), width_ratios=widths)
    for axes, (title, rgb) in zip(row, panels.items(), strict=True):
        axes.imshow(rgb)
        axes.set_title(title, size=14)
        axes.set_axis_off()
    row[1].plot(*spoon, "wo", markeredgecolor="k", markersize=9)
    path = RESULTS_DIRECTORY.parents[1] / "docs" / "result.jpg"
    figure.savefig(path, dpi=110, pil_kwargs={"quality": 88})
