import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from tests.support.samples import get_data_path, load_photo
from tokencut_rt import TokenCutError
from tokencut_rt.io.mask_files import are_masks_graded, read_labels, read_mask, read_object_masks
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

IDS = np.zeros((60, 80), np.uint8)
IDS[10:40, 10:40] = 1
IDS[20:50, 40:70] = 2
MASK = IDS > 0
WHITE = MASK * np.uint8(255)
IDS_WITH_VOID = np.where(
    np.asarray(Image.fromarray(WHITE).filter(ImageFilter.MaxFilter(9))) > WHITE, 255, IDS
)
NOISE = np.random.default_rng(0).random(IDS.shape)


def paint_ids(*colours):
    return Image.fromarray(np.array(colours, np.uint8)[IDS])


def with_palette(indices, colours, **info):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([value for index in range(256) for value in colours.get(index, (0, 0, 0))])
    image.info.update(info)
    return image


WITH_IDS = {
    "ids.png": Image.fromarray(IDS),
    "ids-rgb.png": Image.fromarray(np.dstack([IDS] * 3)),
    "ids-16.png": Image.fromarray(IDS * np.uint16(1000)),
    "ids-32.tif": Image.fromarray(IDS * np.int32(100_000)),
    "ids-float.tif": Image.fromarray(IDS.astype(np.float32)),
    "luma.png": Image.fromarray(IDS * np.uint8(38)),
    "grey-void.png": Image.fromarray(IDS_WITH_VOID.astype(np.uint8)),
    "voc.png": with_palette(IDS_WITH_VOID, {1: (64, 0, 0), 2: (0, 128, 0), 255: (224, 224, 192)}),
    "ids-127.png": Image.fromarray(np.uint16([0, 127, 128])[IDS]),
    "ids-16-high.png": Image.fromarray(np.uint16([0, 32767, 65535])[IDS]),
    "ids-fractions.tif": Image.fromarray(np.float32(IDS / 2)),
    "greys.png": Image.fromarray(np.uint8([0, 128, 255])[IDS]),
    "greys-on-grey.png": Image.fromarray(np.uint8([200, 50, 100])[IDS]),
    "viridis-rgb.png": paint_ids((68, 1, 84), (33, 145, 140), (253, 231, 37)),
    "black-object.png": with_palette(IDS, {0: (0, 0, 255), 1: (255, 0, 0)}),
    "alpha-ids.png": paint_ids((0, 0, 0, 0), (0, 0, 0, 100), (0, 0, 0, 200)),
    "black-palette.png": with_palette(IDS, {}),
    "viridis.png": with_palette(IDS, {0: (68, 1, 84), 1: (33, 145, 140), 2: (253, 231, 37)}),
    "dark-colours.png": paint_ids((0, 0, 0), (0, 0, 64), (9, 0, 0)),
    "on-white.png": paint_ids((255, 255, 255), (255, 0, 0), (0, 0, 255)),
    "on-clear.png": paint_ids((9, 9, 9, 0), (255, 0, 0, 128), (0, 0, 255, 128)),
    "clear-index.png": with_palette(IDS, {1: (9, 0, 0), 2: (0, 9, 0)}, transparency=0),
}
WITHOUT_IDS = {
    "white.png": Image.fromarray(WHITE),
    "one.png": Image.fromarray(MASK.astype(np.uint8)),
    "bit.png": Image.fromarray(MASK),
    "white-16.png": Image.fromarray(MASK * np.uint16(65535)),
    "float.tif": Image.fromarray(np.float32(0.1 + 0.8 * MASK)),
    "grey.jpg": Image.fromarray(WHITE),
    "red.jpg": paint_ids((0, 0, 0), (128, 0, 0), (128, 0, 0)),
    "lossy.webp": Image.fromarray(WHITE),
    "blurred.png": Image.fromarray(WHITE).filter(ImageFilter.GaussianBlur(0.8)),
    "near-black.png": Image.fromarray(np.uint8([16, 235, 235])[IDS]),
    "dark.jpg": Image.fromarray(MASK * np.uint8(40)),
    "scores.tif": Image.fromarray(np.float32(0.7 * MASK + 0.3 * NOISE)),
    "swapped-palette.png": with_palette(~MASK, {0: (255, 255, 255)}),
    "black-on-clear.png": paint_ids((0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 255)),
    "white-on-clear.png": paint_ids((255, 255, 255, 0), (255, 255, 255, 255), (255, 255, 255, 255)),
    "grey-alpha.png": Image.fromarray(np.dstack([0 * WHITE, WHITE])),
    "opaque-alpha.png": paint_ids((0, 0, 0, 255), (255, 255, 255, 255), (255, 255, 255, 255)),
    "cut-out.png": Image.fromarray(np.dstack([load_photo(size_hw=(60, 80)), WHITE])),
}


@pytest.mark.parametrize("name", [*WITH_IDS, *WITHOUT_IDS])
def test_equivalent_mask_encodings_read_equally(tmp_path, name):
    (WITH_IDS | WITHOUT_IDS)[name].save(path := tmp_path / name)
    is_lossy = name.endswith((".jpg", "blurred.png"))
    assert np.count_nonzero(read_mask(path) != MASK) <= (12 if is_lossy else 0)
    objects = read_object_masks(path)
    if name in WITH_IDS:
        assert sorted(IDS[mask].mean() for mask in objects) == [1, 2]
        assert ((read_labels(path) > 0) == MASK).all()
    else:
        assert len(objects) == 1


def test_read_labels_keeps_high_ids(tmp_path):
    Image.fromarray(IDS * np.uint8(100)).save(tmp_path / "a.png")
    assert (read_labels(tmp_path / "a.png") == IDS * 100).all()


def test_16_bit_colour_keeps_low_ids(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([IDS.astype(np.uint16)] * 3))
    assert (read_labels(tmp_path / "a.png") == IDS).all()


def test_palette_objects_are_in_index_order(tmp_path):
    with_palette(IDS, {1: (128, 0, 0), 2: (0, 128, 0)}).save(tmp_path / "a.png")
    assert [IDS[mask].mean() for mask in read_object_masks(tmp_path / "a.png")] == [1, 2]


@pytest.mark.parametrize(
    "colours",
    [
        [(0, 0, 0), (100, 100, 100)],
        [(0, 0, 0), (255, 0, 0)],
        [(255, 255, 255), (0, 0, 200)],
        [(0, 0, 0), (85, 85, 85), (170, 170, 170), (255, 255, 255)],
        [(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0)],
    ],
)
@pytest.mark.parametrize(
    ("sigma", "suffixes"),
    [(0.6, "png"), (3, "png"), (1, "gif"), (0, "jpg"), (1, "jpg"), (0, "webp"), (0, "jpg png")],
)
def test_soft_edges_and_noise_add_no_object(tmp_path, colours, sigma, suffixes):
    rows, columns = np.mgrid[:90, :180]
    ids = np.zeros(rows.shape, np.uint8)
    for index, x in enumerate((35, 75, 140)):  # the first two touch
        ids[np.hypot(rows - 44, columns - x) < 27] = min(index + 1, len(colours) - 1)
    image = Image.fromarray(np.uint8(colours)[ids]).filter(ImageFilter.GaussianBlur(sigma))
    for suffix in suffixes.split():
        image.save(path := tmp_path / f"a.{suffix}")
        image = Image.open(path).copy()
    masks = sorted(read_object_masks(path), key=lambda mask: ids[mask].mean())
    assert len(masks) == len(colours) - 1
    assert min(compute_mask_iou(mask, ids == i) for i, mask in enumerate(masks, 1)) > 0.94


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sets(st.integers(1, 65535), min_size=2, max_size=12), st.integers(0, 99))
def test_any_16_bit_ids_are_read_exactly(tmp_path_factory, ids, seed):
    cells = np.random.default_rng(seed).permutation([*ids, *[0] * (16 - len(ids))]).reshape(4, 4)
    labels = np.pad(np.kron(cells, np.ones((6, 6))), 2).astype(np.uint16)
    Image.fromarray(labels).save(path := tmp_path_factory.getbasetemp() / "ids.png")
    np.testing.assert_array_equal(read_labels(path), labels)


def test_errors_include_file_name(tmp_path):
    (tmp_path / "text.png").write_text("?")
    with pytest.raises(TokenCutError, match=r"text\.png: not an image"):
        read_mask(tmp_path / "text.png")
    Image.new("L", (9, 9)).save(tmp_path / "blank.png")
    with pytest.raises(TokenCutError, match=r"blank\.png has 0 objects"):
        read_object_masks(tmp_path / "blank.png")


def test_grades_are_distinguished_from_ids_across_a_dataset(tmp_path):
    for index, greys in enumerate([(0, 85, 255), (0, 21, 234), (0, 100, 200)]):
        Image.fromarray(np.uint8(greys)[IDS]).save(tmp_path / f"{index}.png")
    paths = sorted(tmp_path.iterdir())
    assert [are_masks_graded(paths[:count]) for count in (1, 2, 3)] == [False, True, False]
    assert (read_mask(paths[0], is_graded=True) == (IDS == 2)).all()


@pytest.mark.parametrize("name", ["duts", "pascal-s"])
def test_saliency_masks_are_thresholded_at_half(name):
    paths = sorted(get_data_path("data", name, "masks").iterdir())[::20]
    is_graded = are_masks_graded(paths)
    for path in paths:
        expected = np.asarray(Image.open(path).convert("L")) > 127
        assert (read_mask(path, is_graded) == expected).all(), path
