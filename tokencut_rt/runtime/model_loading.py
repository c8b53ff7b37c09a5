"""Loading of the model that a `Settings` specifies."""

from tokencut_rt.errors import SettingsError
from tokencut_rt.models.detector import Detector
from tokencut_rt.models.model import Model, open_model
from tokencut_rt.runtime.settings import Settings


def load_model(settings: Settings) -> Model:
    """Load `settings.backbone`, and attach the detector head if the method is "detector"."""
    model = open_model(settings.backbone, settings.heads)
    if not settings.uses_detector:
        return model
    detector = Detector.from_file(settings.detector)
    if not model.has_fingerprint(detector.fingerprint):
        raise SettingsError(
            f"the detector reads the backbone {detector.backbone}, got backbone={model.name!r}: "
            "omit backbone, or pass the weights that the detector was trained on"
        )
    return model.with_detector(detector)
