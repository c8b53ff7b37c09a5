"""Loading a label run with Ultralytics, and with Datumaro, which CVAT uses for imports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.labelling.helpers import write_image
from tests.support.footage import render_frame
from tests.support.galleries import write_class_directories
from tests.support.samples import call_cli
from tokencut_rt.labelling.reader import read_label_run

LOADERS_DIRECTORY = Path(sys.prefix, "loaders")  # installed in isolation by .ci/install.sh
CLASS_NAME = 'no: "é" #🔩'
SCRIPT = """
import json, sys
import datumaro
from ultralytics import settings
settings.update(sync=False)
from ultralytics.data import YOLODataset
from ultralytics.data.utils import check_det_dataset

def load_with_ultralytics(directory, task):
    data = check_det_dataset(f"{directory}/data.yaml", autodownload=False)
    for subset in ("train", "val"):
        images = YOLODataset(data[subset], data=data, task=task, augment=False, imgsz=64)
        for index, label in enumerate(images.labels):
            height, width = images[index]["ori_shape"]
            assert len(label["segments"]) == (len(label["bboxes"]) if task == "segment" else 0)
            sizes = label["bboxes"][:, 2:] * (width, height)
            names = [data["names"][int(index)] for index in label["cls"].ravel()]
            yield label["im_file"], subset, [width, height], sizes.tolist(), names

def load_with_datumaro(directory, format):
    dataset = datumaro.Dataset.import_from(directory, format)
    classes = dataset.categories()[datumaro.AnnotationType.label]
    for item in dataset:
        height, width = item.media.data.shape[:2]
        kind = datumaro.Bbox if format == "yolo" else datumaro.Polygon
        sizes = [list(map(float, a.get_bbox()[2:])) for a in item.annotations if isinstance(a, kind)]
        names = [classes[a.label].name for a in item.annotations if isinstance(a, kind)]
        yield item.media.path, item.subset, [width, height], sizes, names

boxes, polygons = sys.argv[1:]
results = (
    load_with_ultralytics(boxes, "detect"), load_with_ultralytics(polygons, "segment"),
    load_with_datumaro(boxes, "yolo"), load_with_datumaro(polygons, "coco"),
)
print(json.dumps(list(map(list, results))))
"""


@pytest.mark.slow
def test_ultralytics_and_datumaro_load_moved_run(tmp_path):
    if not LOADERS_DIRECTORY.is_dir():
        pytest.skip(f"Ultralytics and Datumaro are not in {LOADERS_DIRECTORY}")
    (image_directory := tmp_path / "source/images").mkdir(parents=True)
    for index, name in enumerate(["a.jpg", "a.png", "images/a.jpg", "v1.2 é.PPM"]):
        (image_directory.parent / name).parent.mkdir(exist_ok=True)
        Image.fromarray(render_frame(9 * index)[0]).save(image_directory.parent / name)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(render_frame(3)[0])).save(image_directory / "rotated.jpg", exif=exif)
    Image.new("RGB", (50, 50)).save(image_directory / "blank.png")
    gallery = tmp_path / "gallery"
    write_class_directories(gallery, {"1e3": "cup"})
    write_image(gallery / CLASS_NAME / "1.png", 0)
    for format in ("yolo", "yolo-seg"):
        process = call_cli(
            "label",
            image_directory.parent,
            "--out",
            tmp_path / "out",
            "--format",
            format,
            "--gallery",
            gallery,
            "--size",
            128,
        )
        assert process.returncode == 0, process.stderr
        (tmp_path / "out").rename(tmp_path / format)
    expected = sorted(
        (list(item.size_wh), [annotation["bbox"][2:] for annotation in item.annotations])
        for item in read_label_run(tmp_path / "yolo")
    )

    # Disable the telemetry and update checks of Ultralytics. The stub font prevents a download.
    (config := tmp_path / "config/Ultralytics").mkdir(parents=True)
    (config / "Arial.ttf").touch()
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(config.parent)}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "yolo", tmp_path / "yolo-seg"],
        env=os.environ | offline | {"PYTHONPATH": str(LOADERS_DIRECTORY)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    for records in json.loads(process.stdout.splitlines()[-1]):
        assert len({path for path, *_ in records}) == 6
        assert sorted(subset for _, subset, *_ in records) == ["train"] * 5 + ["val"]
        actual = sorted((size, np.rint(sizes).tolist()) for *_, size, sizes, _ in records)
        assert actual == expected
        assert CLASS_NAME in {name for *_, names in records for name in names}
