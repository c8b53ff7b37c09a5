"""The preview's HTTP interface, without a browser."""

import json
import socket
import weakref
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest


def send_request(preview, path, body=None, **headers):
    address = urlsplit(preview.url).netloc
    if body is not None:
        headers = {"Origin": f"http://{address}", "Content-Type": "application/json"} | headers
    with closing(HTTPConnection(address, timeout=60)) as connection:
        sent = {name: value for name, value in headers.items() if value}
        connection.request("GET" if body is None else "POST", path, body, sent)
        response = connection.getresponse()
        return response.status, response.read()


def get_status(preview, query=""):
    return json.loads(send_request(preview, f"/status.json?{query}")[1])


def test_empty_result_is_served_despite_stalled_client(preview_and_controls, live_result):
    preview, _ = preview_and_controls
    assert preview.url.startswith("http://127.0.0.1:")
    preview.publish_result(live_result[:0])
    with socket.create_connection(("127.0.0.1", urlsplit(preview.url).port)):
        assert json.loads(send_request(preview, "/status.json")[1])["objects"] == []
        assert [send_request(preview, path)[0] for path in ("/overlay.jpg", "/attention.jpg")] == [
            200,
            200,
        ]


@pytest.mark.parametrize(
    ("point", "headers", "status"),
    [
        ("[1, 2]", {"Origin": "http://other.test"}, 403),
        ("[1, 2]", {"Origin": "http://127.0.0.1:1"}, 403),
        ("[1, 2]", {"Origin": "null"}, 403),
        ("[1, 2]", {"Origin": None}, 403),
        ("[1, 2]", {"Content-Type": "text/plain"}, 403),
        ("[1, 2]", {"Host": "rebound.test", "Origin": "http://rebound.test"}, 403),
        (None, {"Host": "127.0.0.1.rebound.test"}, 403),
        (None, {}, 404),
        ("[1, NaN]", {}, 400),
        ('"mask.png"', {}, 400),
        ("[", {}, 400),
        (f"[{'9' * 400}, 1]", {}, 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_controls_require_same_origin_and_valid_json(preview_and_controls, point, headers, status):
    preview, controls = preview_and_controls
    body = point and f'{{"key": "{get_status(preview)["key"]}", "point": {point}}}'
    assert send_request(preview, "/follow", body, **headers)[0] == status
    assert not controls.mock_calls


def test_frame_is_stored_only_while_a_client_pins_it(preview_and_controls, live_result):
    preview, controls = preview_and_controls
    preview.publish_result(shown := replace(live_result))
    reference, key = weakref.ref(shown), get_status(preview, "client=a")["key"]
    del shown
    for _ in range(40):
        preview.publish_result(replace(live_result))
        get_status(preview, f"client=a&shown={key}")
        get_status(preview, "client=b")
    assert send_request(preview, f"/overlay.jpg?key={key}")[0] == 200

    for index in range(16):
        get_status(preview, f"client={index}")
    assert reference() is None
    status, reason = send_request(preview, "/follow", json.dumps({"key": key, "point": [1, 2]}))
    assert (status, b"no longer stored" in reason) == (400, True)
    assert not controls.mock_calls


def test_corrections_on_one_frame_accumulate(preview_and_controls, live_result):
    preview, controls = preview_and_controls

    def send_click(action, point):
        body = {"key": get_status(preview)["key"], "id": 1, "point": point}
        assert send_request(preview, action, json.dumps(body))[0] == 200
        _, prompt = controls.correct_object.call_args.args
        return prompt.points, prompt.negative_points

    send_click("/include", [1, 2])
    assert send_click("/exclude", [3, 4]) == (((1, 2),), ((3, 4),))
    assert send_click("/include", [3, 4]) == (((1, 2), (3, 4)), ())
    preview.publish_result(replace(live_result))
    assert send_click("/exclude", [5, 6]) == ((), ((5, 6),))
