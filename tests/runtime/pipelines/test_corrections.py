"""Prompts with several hints about one object."""

import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

from tests.runtime.detector.test_detector import DISC_CENTRES, render_discs
from tests.runtime.pipelines.test_prompts import CUP_BOX, PHOTO, REGION, make_depth
from tests.support.samples import call_cli
from tokencut_rt import Prompt, TokenCutError
from tokencut_rt.cli.options import parse_prompts
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.prompt import MAX_POINTS

DISCS, DISC_MASKS = render_discs()


def generate_prompts(count):
    """Yield random prompts inside `REGION`, some with opposite points on adjacent pixels."""
    generator = np.random.default_rng(0)
    mask = np.hypot(*np.ogrid[-55:35, -60:60]) < 20
    for index in range(count):
        cells = generator.choice(56 * 46, 8, replace=False)
        points = np.column_stack([4 + 2 * (cells % 56), 41 + cells // 56])
        positive, negative = np.split(points, [1 + index % 4])
        negative = negative[: index % 5] if index % 3 else positive + np.array([1, 0])
        yield Prompt(
            positive, negative, CUP_BOX if index & 2 else None, mask if index & 4 else None
        )


@pytest.mark.parametrize("preset", ["default", "best"])
@pytest.mark.parametrize("stage", ["plain", "crf", "bilateral", "region", "depth"])
def test_positive_points_are_inside_and_negative_points_outside(open_cut, preset, stage):
    cut = open_cut(preset, refine={"crf": "crf", "bilateral": "bilateral"}.get(stage))
    cut.configure(**REGION if stage == "region" else {})
    prompts, depth = list(generate_prompts(16)), make_depth() if stage == "depth" else {}
    found = cut(PHOTO, prompt=prompts, **depth)
    for mask, prompt in zip(found.masks, prompts, strict=True):
        assert all(mask[int(y), int(x)] for x, y in prompt.points)
        assert not any(mask[int(y), int(x)] for x, y in prompt.negative_points)
    for index in () if depth else (1, 7):  # with depth, the masks of the cut compete for pixels
        np.testing.assert_array_equal(
            cut(PHOTO, prompt=prompts[index], **depth).mask, found.masks[index]
        )


@pytest.mark.parametrize("preset", ["default", "objects"])
def test_keywords_are_prompts_with_one_hint(open_cut, preset):
    hints = {"point": DISC_CENTRES[0], "box": (175, 110, 255, 190), "mask": DISC_MASKS[1]}
    prompts = Prompt(hints["point"]), Prompt(box=hints["box"]), Prompt(mask=hints["mask"])
    masks = open_cut(preset)(DISCS, **hints, prompt=prompts).masks
    np.testing.assert_array_equal(masks[:3], masks[3:])


@pytest.mark.parametrize("preset", ["default", "objects"])
def test_further_point_adds_or_removes_whole_part_without_backbone_pass(
    open_cut, preset, monkeypatch
):
    cut, (first, second, third) = open_cut(preset), DISC_MASKS
    cut(DISCS)
    monkeypatch.setattr(cut.engine, "run", None)
    joined = cut(DISCS, prompt=Prompt([DISC_CENTRES[0], DISC_CENTRES[2]])).mask
    assert min(joined[first].mean(), joined[third].mean()) > 0.8
    reduced = cut(DISCS, prompt=Prompt(negative_points=DISC_CENTRES[2], mask=second | third)).mask
    assert compute_mask_iou(reduced, second) > 0.75


def test_negative_point_separates_touching_objects_in_box(open_cut):
    cut, box = open_cut("objects"), (22, 32, 166, 108)
    assert compute_mask_iou(cut(DISCS, box=box).mask, DISC_MASKS[0] | DISC_MASKS[1]) > 0.8
    found = cut(DISCS, prompt=Prompt(DISC_CENTRES[0], DISC_CENTRES[1], box))
    assert compute_mask_iou(found.mask, DISC_MASKS[0]) > 0.8


@pytest.mark.parametrize(
    ("preset", "refine"), [("default", None), ("objects", None), ("objects", "crf")]
)
def test_mask_is_refined_and_not_replaced(open_cut, preset, refine):
    segment, disc = partial(open_cut(preset, refine=refine), DISCS), DISC_MASKS[2]
    assert compute_mask_iou(segment(mask=disc).mask, disc) > 0.95
    if preset == "objects":
        shifted = np.roll(disc, 9, 1)
        assert (
            compute_mask_iou(segment(mask=shifted).mask, disc)
            > compute_mask_iou(shifted, disc) + 0.05
        )
    half = disc & (np.arange(disc.shape[1]) < DISC_CENTRES[2][0])
    assert compute_mask_iou(segment(mask=half).mask, half) > 0.7


def test_negative_point_outside_region_is_ignored(open_cut):
    cut = open_cut("objects")
    cut.configure(**REGION)
    found = cut(PHOTO, prompt=[Prompt((57, 42), [(0, 0), (50, 5)]), Prompt((57, 42))])
    np.testing.assert_array_equal(*found.masks)


def test_prompt_copies_its_values_and_reads_mask_file(open_cut, tmp_path):
    points = [[1, 2]]
    prompt = Prompt(points)
    points.append([3, 4])
    assert prompt.points == ((1, 2),)
    Image.fromarray(DISC_MASKS[2]).save(tmp_path / "mask.png")
    prompts = [Prompt(mask=tmp_path / "mask.png"), Prompt(mask=DISC_MASKS[2])]
    np.testing.assert_array_equal(*open_cut("objects")(DISCS, prompt=prompts).masks)


@pytest.mark.parametrize(
    ("create_prompt", "message"),
    [
        (Prompt, "got none"),
        (lambda: (3, 4), "must be a Prompt"),
        (lambda: Prompt(negative_points=(3, 4)), "only negative_points"),
        (lambda: Prompt((3, 4), (3.5, 4.5)), "same pixel"),
        (lambda: Prompt((3, 4), (500, 4)), "no pixel in the 120 x 90 image"),
        (lambda: Prompt((3, np.nan)), "points must be a point"),
        (lambda: Prompt(box=[CUP_BOX] * 2), "takes one box"),
        (lambda: Prompt([(3, 4)] * (MAX_POINTS + 1)), "at most 256 points"),
        (
            lambda: Prompt.from_dict({"mask": "mask.png"}),
            "keys among points, negative_points, box,",
        ),
        (lambda: Prompt.from_dict([3, 4]), "must be a JSON object"),
    ],
)
def test_invalid_prompt_is_rejected(open_cut, create_prompt, message):
    with pytest.raises(TokenCutError, match=message):
        open_cut("objects")(PHOTO, prompt=create_prompt())


def test_negative_point_option_joins_all_hints():
    keywords = parse_prompts(["1,2", "3,4"], ["0,0,9,9"], None, ["5,6"], ['{"points": [7, 8]}'])
    assert list(keywords) == ["prompt"]
    assert [(p.points, p.negative_points, p.box) for p in keywords["prompt"]] == [
        (((1, 2), (3, 4)), ((5, 6),), (0, 0, 9, 9)),
        (((7, 8),), (), None),
    ]


@pytest.mark.slow
def test_detect_command_takes_corrective_points(tmp_path):
    Image.fromarray(DISCS).save(tmp_path / "a.png")
    options = "--preset objects --size 140 --precision fp32 --json --point 60,70 --point 215,150"
    process = call_cli("detect", tmp_path / "a.png", *options.split(), "--negative-point", "128,70")
    (item,) = json.loads(process.stdout)["objects"]
    assert item["xyxy"] == pytest.approx([25, 35, 250, 185], abs=15)
