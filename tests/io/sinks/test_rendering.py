from types import SimpleNamespace

import numpy as np
import pytest

from tokencut_rt.io.sinks.rendering import render_labels


class LabelledResult(SimpleNamespace):
    def __len__(self):
        return len(self.label_values)


@pytest.mark.parametrize("object_count", [255, 256, 1000])
def test_label_image_keeps_every_label_value(object_count):
    labels = np.arange(object_count + 1)[None]
    result = LabelledResult(labels=labels, label_values=labels[0, 1:].tolist())
    np.testing.assert_array_equal(render_labels(None, result), labels)
