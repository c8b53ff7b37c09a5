import json

import numpy as np
import pytest

from tokencut_rt import TokenCutError
from tokencut_rt.io.coco_annotations import decode_segmentation, read_coco
from tokencut_rt.io.sinks.coco import encode_mask

SQUARE = [2, 1, 6, 1, 6, 5, 2, 5]
MASK = np.zeros((6, 8), bool)
MASK[1:5, 2:6] = True


def read_annotation(tmp_path, image=None, encoding="utf-8", **annotation):
    image = {"id": 1, "file_name": "a.jpg", "width": 8, "height": 6} | (image or {})
    annotation = {
        "id": 7,
        "image_id": 1,
        "bbox": [2, 1, 4, 4],
        "segmentation": [SQUARE],
    } | annotation
    path = tmp_path / "instances.json"
    path.write_text(json.dumps({"images": [image], "annotations": [annotation]}), encoding)
    (entry,) = read_coco(path)
    return entry.annotations[0]


@pytest.mark.parametrize(
    "overrides",
    [
        {"image": {"id": "1", "width": "8", "height": 6.0}, "image_id": 1.0},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"bbox": ["2", "1", "4.0", "4"], "iscrowd": "False", "area": None},
        {"bbox": [6, 5, -4, -4]},
        {"bbox": []},
        {"segmentation": SQUARE},
        {"segmentation": [[2, 1, 6, 1], [], SQUARE]},
        {"segmentation": [np.reshape(SQUARE, (4, 2)).tolist()]},
        {"segmentation": encode_mask(MASK)},
        {"segmentation": {"size": [6, 8], "counts": [13, 4, 2, 4, 2, 4, 2, 4, 13]}},
    ],
)
def test_equivalent_annotation_encodings_parse_equally(tmp_path, overrides):
    annotation = read_annotation(tmp_path, **overrides)
    assert (annotation["bbox"], annotation["area"], annotation["iscrowd"]) == ([2, 1, 4, 4], 16, 0)
    assert (decode_segmentation(annotation["segmentation"], (6, 8)) == MASK).all()


@pytest.mark.parametrize("segmentation", [None, [], [[]], [[2, 1, 6, 1]]])
def test_degenerate_polygon_gives_no_segmentation(tmp_path, segmentation):
    assert read_annotation(tmp_path, segmentation=segmentation)["segmentation"] is None


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"segmentation": [[None, *SQUARE[1:]]]}, "polygon must be numeric, got null"),
        ({"segmentation": [[float("nan"), *SQUARE[1:]]]}, "polygon must be numeric, got NaN"),
        ({"segmentation": [[1e9, *SQUARE[1:]]]}, "far outside"),
        ({"segmentation": [SQUARE[1:]]}, "pairs, got 7"),
        ({"segmentation": "a.png"}, "must be polygons or an RLE"),
        ({"segmentation": {"size": [6, 8], "counts": [13, 400]}}, "sum to 48"),
        ({"segmentation": {"size": [6, 8], "counts": "=4"}}, "sum to 48"),
        ({"segmentation": {"size": [6, 8], "counts": "é"}}, "corrupt"),
        ({"segmentation": encode_mask(MASK.T)}, "size must equal"),
        ({"bbox": [1, 2, 3]}, "4 values, got 3"),
        ({"bbox": None, "segmentation": None}, "bbox or a segmentation"),
    ],
)
def test_invalid_annotation_error_names_id(tmp_path, overrides, cause):
    with pytest.raises(TokenCutError, match=f"annotation 7: .*{cause}"):
        read_annotation(tmp_path, **overrides)


def test_pycocotools_rle_round_trips(tmp_path):
    random = np.random.default_rng(0)
    for fraction in (0, 0.001, 0.1, 0.5, 0.999, 1):
        mask = random.random((90, 70)) < fraction
        annotation = read_annotation(
            tmp_path, {"width": 70, "height": 90}, segmentation=encode_mask(mask)
        )
        assert (decode_segmentation(annotation["segmentation"], mask.shape) == mask).all()
