"""Model export: an offline directory, an int8 calibration, or the whole method as one ONNX file."""

from tokencut_rt.export.exporter import export_model

__all__ = ["export_model"]
