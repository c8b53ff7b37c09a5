"""HTTP server for the live preview. Request threads render results on demand."""

import ipaddress
import json
import socket
import threading
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.sinks.preview.controls import GalleryControls, StreamControls
from tokencut_rt.io.sinks.preview.source_view import SourceView
from tokencut_rt.runtime.structures.result import JsonObject
from tokencut_rt.runtime.structures.video_result import LiveDetections

Response = tuple[str, bytes]
"""The content type and the body."""

_STATIC_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_MAX_REQUEST_BYTES = 4096
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Content-Security-Policy": "frame-ancestors 'none'",  # prevents clickjacking
    "X-Content-Type-Options": "nosniff",
}


class PreviewServer:
    """Serves the source of `controls[n]` under `/n/`. `/` is the only source, or else lists them."""

    def __init__(
        self,
        controls: Sequence[StreamControls],
        host: str = "127.0.0.1",
        port: int = 8080,
        gallery: GalleryControls | None = None,
    ) -> None:
        self._views = [SourceView(source, gallery) for source in controls]
        try:
            self._server = _Server((host, port), self)
        except (OSError, OverflowError) as error:
            raise TokenCutError(f"cannot serve the preview at {host=}, {port=}: {error}") from error
        name = f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self._server.server_address[1]}/"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def publish_result(self, result: LiveDetections) -> None:
        self._views[result.source_index].snapshots.publish_result(result)

    def __enter__(self) -> "PreviewServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def get_response(self, target: str) -> Response | None:
        """Answer a GET of `target`, a path with a query. Return None if it is not available."""
        url = urlsplit(target)
        (view, name), query = self._find_view(url.path), dict(parse_qsl(url.query))
        if not name:
            name = "sources.html" if url.path == "/" and len(self._views) > 1 else "source.html"
        if path := _STATIC_FILES.get(name):
            return f"{_CONTENT_TYPES[path.suffix]}; charset=utf-8", path.read_bytes()
        if name == "sources.json":
            return _encode_json({"source_count": len(self._views)})
        if name == "status.json":
            pinned_keys = [query[field] for field in ("shown", "selected") if field in query]
            status = view.get_status(query.get("client", ""), pinned_keys)
            return _encode_json(status | {"source_count": len(self._views)}) if status else None
        return view.render_image(name, query.get("key"))

    def apply_action(self, path: str, request: object) -> Response:
        """Answer a POST to `path`, whose parsed JSON body is `request`."""
        if not isinstance(request, dict):
            raise TokenCutError(f"the request must be a JSON object, got {request!r:.100}")
        view, name = self._find_view(path)
        return _encode_json(view.apply_action(name, request))

    def _find_view(self, path: str) -> tuple[SourceView, str]:
        """Return the source that `path` refers to, and the path without that source's prefix."""
        for index, view in enumerate(self._views):
            if path.startswith(f"/{index}/"):
                return view, path.removeprefix(f"/{index}/")
        return self._views[0], path.removeprefix("/")


def _encode_json(value: JsonObject) -> Response:
    return "application/json", json.dumps(value).encode()


class _Server(ThreadingHTTPServer):
    def __init__(self, address: tuple[str, int], preview: PreviewServer) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, _Handler)
        self.preview = preview
        self._allowed_names = {"localhost", address[0].lower()}
        if not ipaddress.ip_address(str(self.server_address[0])).is_loopback:
            hostname = socket.gethostname().lower()
            self._allowed_names |= {hostname, f"{hostname}.local"}

    def has_name(self, host: str) -> bool:
        """Return whether the Host header `host` is an IP address or a name of this machine.

        Other names are rejected to prevent DNS rebinding, which would make another site
        same-origin.
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._allowed_names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def handle_error(self, request: object, client_address: object) -> None:
        """Ignore the error: a client may disconnect during a response."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        if not self.server.has_name(self.headers.get("Host", "")):
            self._send_error(HTTPStatus.FORBIDDEN, "unknown Host: use the IP address or --host")
        elif response := self.server.preview.get_response(self.path):
            self._send_content(HTTPStatus.OK, *response)
        else:
            self._send_error(HTTPStatus.NOT_FOUND, "unknown path, or no frame has been received")

    def do_POST(self) -> None:
        # Browsers set the Origin header, and a page cannot forge it.
        host = self.headers.get("Host", "")
        same_origin = self.server.has_name(host) and self.headers["Origin"] == f"http://{host}"
        if not same_origin or self.headers.get_content_type() != "application/json":
            return self._send_error(HTTPStatus.FORBIDDEN, "expected a same-origin JSON request")
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 <= length <= _MAX_REQUEST_BYTES:
                raise ValueError(f"Content-Length must be 0 to {_MAX_REQUEST_BYTES}, got {length}")
            request = json.loads(self.rfile.read(length))
            response = self.server.preview.apply_action(self.path, request)
        except (TokenCutError, ValueError, OverflowError, RecursionError) as error:
            return self._send_error(HTTPStatus.BAD_REQUEST, str(error))
        return self._send_content(HTTPStatus.OK, *response)

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def _send_error(self, status: HTTPStatus, reason: str) -> None:
        self._send_content(status, "text/plain; charset=utf-8", reason.encode(errors="replace"))

    def _send_content(self, status: HTTPStatus, content_type: str, content: bytes) -> None:
        self.send_response(status)
        headers = _HEADERS | {"Content-Type": content_type, "Content-Length": str(len(content))}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
