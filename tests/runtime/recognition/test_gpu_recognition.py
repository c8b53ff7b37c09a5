import numpy as np
import pytest

from tests.support.galleries import SCENE_HW, SCENE_POINTS, get_replaying_cut, render_sprites


@pytest.mark.slow
def test_gpu_pipeline_names_objects_as_the_cpu_does(create_gpu_cut):
    scene, cut = render_sprites("cat", "cup"), create_gpu_cut("objects", size=SCENE_HW[1])
    cut.configure(gallery=cut.create_gallery())
    assert cut(scene).class_names == [None, None]
    cut.gallery.add_example("cup", render_sprites("cup"))
    found, expected = cut(scene), get_replaying_cut()(scene)
    np.testing.assert_allclose(found.embeddings, expected.embeddings, atol=0.02)
    assert found.class_names == ["cup" if left > 100 else None for left in found.xyxy[:, 0]]
    assert cut(scene, point=SCENE_POINTS["cup"]).class_names == ["cup"]
    cut.configure(classes=["cup"])
    depth = np.where((scene != 205).any(2), 0.9, 1.0).astype(np.float32)
    assert cut(scene, depth=depth, intrinsics=(200, 200, 112, 56)).class_names == ["cup"]
