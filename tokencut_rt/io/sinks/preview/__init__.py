"""The web page of `tokencut live --preview`, and its server."""

from tokencut_rt.io.sinks.preview.server import PreviewServer

__all__ = ["PreviewServer"]
