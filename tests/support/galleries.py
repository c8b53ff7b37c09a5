"""Scenes of sample photos, and synthetic descriptors, for tests of recognition."""

import functools

import numpy as np
from PIL import Image

from tests.support.samples import load_photo
from tokencut_rt import Gallery, TokenCut
from tokencut_rt.models.descriptors import COLOUR_BIN_COUNT
from tokencut_rt.models.detector import SHIPPED_BACKBONE
from tokencut_rt.models.embedding_space import load_embedding_space
from tokencut_rt.models.gallery_file import Example

SCENE_HW = 112, 224
SCENE_POINTS = {"cat": (56, 56), "cup": (168, 56)}
_SPRITES = {"cat": ("chelsea", 25), "cup": ("coffee", 22), "face": ("astronaut", 15)}


def render_sprites(*names):
    """Return a grey image with a disc cut from a sample photo for each of `names`, left to right."""
    image = np.full((*SCENE_HW, 3), 205, np.uint8)
    disc = np.hypot(*np.mgrid[-39.5:40, -39.5:40]) < 40
    for index, name in enumerate(names):
        photo, left = _SPRITES[name]
        x = round((index + 0.5) * SCENE_HW[1] / len(names)) - 40
        image[16:96, x : x + 80][disc] = load_photo(photo, (80, 120))[:, left : left + 80][disc]
    return image


def write_class_directories(directory, names_by_class):
    """Write `directory/CLASS/1.png`, which shows the sprite that `names_by_class` gives."""
    for class_name, name in names_by_class.items():
        (directory / class_name).mkdir(parents=True)
        Image.fromarray(render_sprites(name)).save(directory / class_name / "1.png")
    return directory


@functools.cache
def get_replaying_cut():
    """Return a shared detector whose engine computes each image once. Restore what you configure."""
    cut = TokenCut("objects", precision="fp32", device="cpu", size=SCENE_HW[1])
    run, outputs = cut.engine.run, {}

    def replay_outputs(frames):
        if (key := (frames.shape, frames.tobytes())) not in outputs:
            outputs[key] = run(frames)
        return outputs[key]

    cut.engine.run = replay_outputs
    return cut


def create_descriptors(kind, count=1, noise=0.3, colour_bin=0, seed=0):
    """Return `count` noisy descriptors around a random direction that the integer `kind` selects."""
    space = load_embedding_space(SHIPPED_BACKBONE)
    dimensions = space.projection.shape[1]
    centre = np.random.default_rng(kind).standard_normal(dimensions)
    offsets = np.random.default_rng([kind, seed + 1]).standard_normal((count, dimensions))
    tokens = space.mean + (centre + noise * offsets) @ _invert_projection()
    histograms = np.eye(COLOUR_BIN_COUNT)[[colour_bin] * count]
    return np.hstack([tokens, histograms]).astype(np.float32)


def create_gallery(**descriptors_by_class):
    """Return a gallery with no engine that has these rows as its examples."""
    rows = [(name, row) for name, rows in descriptors_by_class.items() for row in rows]
    return Gallery(examples=[Example(name, None, (0, 0, 1, 1), row) for name, row in rows])


@functools.cache
def _invert_projection():
    return np.linalg.pinv(load_embedding_space(SHIPPED_BACKBONE).projection)
