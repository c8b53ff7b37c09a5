"""The selection of a gallery's example objects in images."""

from tokencut_rt.api.image_predictor import ImagePredictor
from tokencut_rt.api.input_types import ImageLike
from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sources.images import get_image_name
from tokencut_rt.runtime.engines.base import Engine
from tokencut_rt.runtime.pipelines.cpu import CpuPipeline
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.prompt import Prompts
from tokencut_rt.runtime.structures.result import Detections, add_error_source


class ExampleSegmenter:
    """Shares a `TokenCut`'s engine, but not the region and filters that describe its camera's scene."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        example_settings = Settings.from_preset(
            "objects",
            rank="salience",
            size="auto" if settings.size == "native" else settings.size,
            threads=settings.threads,
            pixel_range=settings.pixel_range,
        )
        # This pipeline calls `engine.run`, so it leaves the CUDA graphs of a GPU pipeline in place.
        self._predictor: ImagePredictor | None = ImagePredictor(
            CpuPipeline(engine, example_settings)
        )

    def segment_examples(self, image: ImageLike, color: str, prompts: Prompts) -> Detections:
        """Return the object of each of `prompts` or, with no prompt, the image's main object."""
        if not (predictor := self._predictor):
            raise TokenCutError("this gallery's TokenCut is closed: pass the gallery to a new one")
        objects = predictor.detect_objects(image, color, prompts, None)
        if not len(objects):
            message = "no object was found to use as an example: select one with a point or a box"
            raise add_error_source(get_image_name(image), TokenCutError(message))
        return objects if prompts else objects[0]

    @property
    def is_open(self) -> bool:
        return self._predictor is not None

    def close(self) -> None:
        self._predictor = None
