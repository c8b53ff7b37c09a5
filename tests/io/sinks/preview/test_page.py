"""The preview in Chromium. The tests are in one file, so that they share one browser."""

import io
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.io.sinks.preview.driver import PreviewDriver, render_scene
from tests.support.footage import (
    find_free_port,
    render_frame,
    require_program,
    wait_until,
    write_video,
)
from tests.support.galleries import get_replaying_cut
from tests.support.tiny_vit import save_tiny_vit
from tokencut_rt import Gallery
from tokencut_rt.cli.gallery_editor import GalleryEditor
from tokencut_rt.io.sinks.preview import PreviewServer
from tokencut_rt.io.sinks.video_writer import VideoWriter

pytestmark = pytest.mark.slow

CAT, CUP = (60, 76), (260, 76)
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 664}, "has_touch": True, "is_mobile": True}
LANDSCAPE_PHONE = PHONE | {"viewport": {"width": 750, "height": 342}}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    # Only rebound.test resolves, to loopback, as in a DNS rebinding attack.
    rules = "MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    arguments = [f"--host-resolver-rules={rules}", "--disable-quic", "--no-proxy-server"]
    with playwright.sync_playwright() as driver:
        instance = driver.chromium.launch(
            executable_path=require_program("chromium"), args=arguments
        )
        with closing(instance):
            yield instance


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def open_page(browser, exit_stack):
    """Yield a function that opens a page. An exception in a page's script fails the test."""
    errors = []

    def open_page(device=DESKTOP):
        page = exit_stack.enter_context(closing(browser.new_page(**device)))
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        return page

    yield open_page
    assert not errors


@pytest.fixture
def replaying_cut():
    cut = get_replaying_cut()
    yield cut
    cut.configure(roi=None, ignore=None, gallery=None)


@pytest.fixture
def open_preview(replaying_cut, open_page, exit_stack):
    """Return a function that opens a preview of a cat and a cup, with `settings`."""

    def open_preview(device=DESKTOP, **settings):
        replaying_cut.configure(**settings)
        editor = GalleryEditor(replaying_cut, None)
        follow = replaying_cut.follower()
        server = exit_stack.enter_context(PreviewServer([follow], port=0, gallery=editor))
        driver = PreviewDriver(open_page(device), server, follow)
        driver.page.goto(server.url)
        driver.show_frame(render_scene(cat=CAT, cup=CUP))
        return driver

    return open_preview


@contextmanager
def run_live_command(*arguments):
    command = [sys.executable, "-m", "tokencut_rt", "live", "--preview", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_page_reports_suspended_and_stopped_program_and_recovers(open_page, tmp_path):
    frames = [render_frame(0, (128, 160))[0]] * 600
    clip = write_video(tmp_path / "clip.mkv", frames, list(range(0, 600_000, 1000)))
    save_tiny_vit(tmp_path)
    page, port = open_page(), find_free_port()
    arguments = clip, "--preset", "paper", "--backbone", tmp_path, "--port", port
    live_summary = page.locator("body:not(.stale) #summary", has_text="fps")
    page.set_default_timeout(300_000)  # the command may have to compile its kernels

    with run_live_command(*arguments) as process:
        wait_until(lambda: process.poll() is not None or is_listening(port), timeout=300)
        page.goto(f"http://127.0.0.1:{port}/")
        live_summary.wait_for()
        process.send_signal(signal.SIGSTOP)
        page.locator(".stale #summary", has_text="No new frames").wait_for()
        process.send_signal(signal.SIGCONT)
        live_summary.wait_for()
    page.click("#view")
    page.locator("#error", has_text="The program did not respond").wait_for()
    page.locator(".stale").wait_for()
    with run_live_command(*arguments):
        live_summary.wait_for()
        assert page.text_content("#error") == ""
        with page.expect_response("**/follow") as response:
            page.click("#view")
        assert response.value.ok


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_page_shows_regions_and_explains_dropped_clicks(open_preview):
    preview = open_preview(roi=[(0, 0), (220, 0), (180, 160), (0, 160)], ignore=(120, 0, 160, 160))
    page, frame = preview.page, render_scene(cat=CAT, cup=CUP)
    preview.wait_for_text("region-note", re.compile("outside --roi.*excluded by --ignore"))
    screenshot = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))

    def get_green_level(point):
        x, y = map(int, preview.to_page_position(point))
        return screenshot[y - 8 : y + 8, x - 8 : x + 8, 1].mean()

    assert max(map(get_green_level, [(140, 150), (200, 150)])) < 0.7 * get_green_level((10, 150))
    for point, reason in [(CUP, "outside the region (--roi)"), ((140, 80), "in an ignored area")]:
        preview.click_image(point)
        preview.wait_for_text("error", f"was dropped: it is {reason}")
    preview.drag_mouse((125, 20), (155, 140))
    preview.wait_for_text("error", re.compile("The region .* in an ignored area"))
    preview.drag_mouse((20, 20), (300, 22))
    preview.wait_for_text("error", "too narrow")

    preview.drag_mouse((310, 150), (170, 10))
    preview.wait_for_text("region-note", "replaces --roi")
    assert preview.show_frame(frame).geometry.crop == pytest.approx([170, 10, 310, 150], abs=1)
    preview.click_image(CAT)
    preview.wait_for_text("error", "outside the drawn region")
    preview.click_button("Reset region")
    preview.wait_for_text("region-note", "The dark area is outside --roi")
    assert preview.show_frame(frame).geometry.crop[0] == 0


@pytest.mark.parametrize("delay", ["pressed", "paused"])
def test_click_applies_to_the_frame_that_was_shown(open_preview, delay):
    preview = open_preview()
    page, cat_id, moved = preview.page, preview.get_id_at(CAT), (160, 76)
    if delay == "paused":
        page.get_by_role("button", name="Pause").click()
    else:
        page.mouse.move(*preview.to_page_position(CAT))
        page.mouse.down()
    for _ in range(3):
        preview.publish_frame(frame := render_scene(cat=moved, cup=CUP))
        with page.expect_response("**/status.json?*"):
            pass
    if delay == "paused":
        preview.click_image(CAT)
    else:
        with preview.expect_action():
            page.mouse.up()
    assert preview.show_frame(frame).ids.tolist() == [cat_id]
    assert (preview.get_id_at(moved), preview.get_id_at(CAT)) == (cat_id, 0)


def test_page_lists_followed_objects_and_ids_survive_remove_and_clear(open_preview):
    preview = open_preview()
    frame, ids = render_scene(cat=CAT, cup=CUP), [preview.get_id_at(point) for point in (CAT, CUP)]

    def get_next_ids():
        preview.show_frame(frame)
        return [preview.get_id_at(point) for point in (CAT, CUP)]

    preview.click_image(CAT)
    preview.click_image(CAT)
    assert get_next_ids() == [ids[0], 0]
    preview.wait_for_text("summary", re.compile(rf"Following #{ids[0]}\b"))
    preview.click_button("Clear")
    assert get_next_ids() == ids
    preview.click_image(CAT)
    get_next_ids()
    preview.show_frame(render_scene(cup=CUP))
    preview.wait_for_text("followed", f"#{ids[0]} is out of view")
    get_next_ids()
    with preview.expect_action() as response:
        preview.page.mouse.click(*preview.to_page_position(CUP))
    ids[1] = response.value.json()["id"]
    assert get_next_ids() == ids
    preview.click_button(f"Remove #{ids[0]}")
    assert get_next_ids() == [0, ids[1]]
    preview.click_button("Clear")
    assert get_next_ids() == ids
    preview.page.locator("#followed").wait_for(state="hidden")

    preview.click_image(CUP)
    get_next_ids()
    preview.click_button(f"Remove #{ids[1]}")
    assert get_next_ids() == ids


def test_further_clicks_correct_the_followed_mask(open_preview):
    preview = open_preview()
    frame, cat_id = render_scene(cat=CAT, cup=CUP), preview.get_id_at(CAT)
    preview.page.get_by_text("Include", exact=True).click()
    preview.click_image((160, 20))
    preview.wait_for_text("error", "first follow the object")
    preview.page.get_by_text("Follow", exact=True).click()
    preview.click_image(CAT)
    preview.show_frame(frame)

    edge = CAT[0] + 20, CAT[1]
    assert preview.get_id_at(edge) == cat_id

    def measure_area_change(field, **options):
        shown = preview.result
        preview.click_image(edge, **options)
        (object_id, prompt), keywords = correct_object.call_args
        assert (object_id, keywords["reference"] is shown) == (cat_id, True)
        assert prompt.points + prompt.negative_points == getattr(prompt, field)
        assert getattr(prompt, field)[0] == pytest.approx(edge, abs=1)
        assert preview.show_frame(frame).ids.tolist() == [cat_id]
        return int(preview.result.mask.sum()) - int(shown.mask.sum())

    correct_object = preview.follow.correct_object = mock.Mock(wraps=preview.follow.correct_object)
    assert measure_area_change("negative_points", button="right") < 0
    assert preview.get_id_at(edge) == 0
    preview.page.keyboard.down("Shift")
    assert measure_area_change("points") > 0
    assert preview.get_id_at(edge) == cat_id


def test_typed_name_is_saved_and_shown_as_text(open_preview, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preview, name = open_preview(), "<img src=x onerror=fail()> 猫 & co"
    page, frame = preview.page, render_scene(cat=CAT, cup=CUP)
    page.get_by_text("Name", exact=True).click()
    preview.click_image(CAT)
    page.locator("#name:focus").wait_for()
    preview.show_frame(render_scene(cup=CUP))  # the example comes from the frame that was clicked
    page.keyboard.type(name)
    with preview.expect_action():
        page.keyboard.press("Enter")
    preview.wait_for_text("gallery", f"saved in {tmp_path.resolve() / 'gallery.safetensors'}")
    assert Gallery.load("gallery.safetensors").class_names == [name]

    result = preview.show_frame(frame)
    cat_id, cup_id = preview.get_id_at(CAT), preview.get_id_at(CUP)
    assert dict(zip(result.ids, result.class_names, strict=True)) == {cat_id: name, cup_id: None}
    preview.wait_for_text("tags", f"#{cat_id} {name}")
    assert page.locator("img[src=x]").count() == 0
    preview.click_button("Undo")
    assert len(Gallery.load("gallery.safetensors")) == 0
    assert preview.show_frame(frame).class_names == [None, None]


def test_sliding_tap_clicks_and_swipe_scrolls(open_preview):
    preview = open_preview(PHONE)
    page, frame, actions = preview.page, render_scene(cat=CAT, cup=CUP), []
    page.on("request", lambda request: request.method == "POST" and actions.append(request.url))
    with preview.expect_action():
        preview.slide_finger(CUP, (6, 7))
    result = preview.show_frame(frame)
    assert (len(result), result.mask[CUP[::-1]], result.geometry.crop) == (1, True, None)

    page.get_by_text("Region", exact=True).tap()
    with preview.expect_action():
        preview.slide_finger((200, 20), (130, 140))
    assert preview.show_frame(frame).geometry.crop[:2] == pytest.approx([200, 20], abs=1)

    preview.slide_finger((160, 150), (-30, -150))
    page.wait_for_function("scrollY > 0")
    assert [url.rpartition("/")[2] for url in actions] == ["follow", "region"]


def test_image_and_controls_fit_the_window(open_preview):
    preview = open_preview()
    page, landscape = preview.page, render_scene(cat=CAT, cup=CUP)
    for frame in (landscape, np.ascontiguousarray(landscape.swapaxes(0, 1))):
        preview.show_frame(frame, source="rtsp://camera/" + "long" * 60)
        for device in (DESKTOP, PHONE, LANDSCAPE_PHONE):
            page.set_viewport_size(window := device["viewport"])
            for selector in ("#summary", "#tools", "#clear", "#overlay"):
                box = page.locator(selector).bounding_box()
                assert 0 <= box["x"] <= window["width"] - box["width"], (selector, window)
                assert 0 <= box["y"] <= window["height"] - box["height"], (selector, window)
            aspect_ratio = frame.shape[1] / frame.shape[0]
            assert box["width"] / box["height"] == pytest.approx(aspect_ratio, rel=0.01)


def test_tags_are_readable_and_inside_the_image(open_preview):
    preview = open_preview()
    objects = preview.result[[0] * 40]
    xyxy = np.tile([[0, 0, 9, 9], [315, 155, 320, 160]], (20, 1))
    preview.server.publish_result(replace(objects, ids=np.arange(1, 41), xyxy=xyxy))
    preview.wait_for_text("tags", "#40 ")
    script = """tags => tags.map(tag => {
        const {color, backgroundColor} = getComputedStyle(tag);
        const {left, top, right, bottom} = tag.getBoundingClientRect();
        const view = tag.parentElement.getBoundingClientRect();
        return {
            colours: [color, backgroundColor].map(text => text.match(/\\d+/g).map(Number)),
            margins: [left - view.left, top - view.top, view.right - right, view.bottom - bottom],
        };
    })"""
    tags = preview.page.locator("#tags .tag").evaluate_all(script)
    assert np.min([tag["margins"] for tag in tags]) >= 0
    levels = np.array([tag["colours"] for tag in tags]) / 255
    linear = np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)
    luminances = linear @ (0.2126, 0.7152, 0.0722) + 0.05
    assert (luminances.max(1) / luminances.min(1)).min() >= 4.5  # WCAG's level AA


def test_each_source_has_a_tile_and_receives_only_its_clicks(replaying_cut, open_page):
    page, frame = open_page(), render_scene(cat=CAT, cup=CUP)
    followers = [replaying_cut.follower() for _ in range(3)]
    with PreviewServer(followers, port=0) as server:
        first, second = (PreviewDriver(page, server, followers[n], n) for n in range(2))
        first.publish_frame(frame, source="belt")
        second.publish_frame(frame, source="<b>door</b>")
        page.goto(server.url)
        page.get_by_text("Source 2 · No new frames").wait_for()
        page.wait_for_function("[0, 1].every(index => document.images[index].naturalWidth == 320)")
        page.get_by_text("Source 1 · <b>door</b>").click()
        second.wait_for_text("source", "<b>door</b>")
        assert "backbone" in page.inner_text("#stages")
        second.click_image(CUP)
        assert [len(preview.publish_frame(frame)) for preview in (first, second)] == [2, 1]
        page.get_by_text("All sources").click()
        page.get_by_text("Source 0").wait_for()


def test_cross_origin_page_cannot_control_or_read(preview_and_controls, open_page, tmp_path):
    (preview, controls), page = preview_and_controls, open_page()
    (tmp_path / "index.html").write_text(f'<iframe src="{preview.url}"></iframe>')
    script = """async url => {
        const post = {method: "POST", body: "{}"};
        await fetch(url + "clear", {...post, mode: "no-cors"}).catch(() => {});
        await fetch(url + "clear", {...post, headers: {"Content-Type": "application/json"}}).catch(() => {});
        const image = Object.assign(new Image(), {src: url + "overlay.jpg"});
        return image.decode().then(() => "loaded", () => "blocked");
    }"""
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as site:
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_address[1]}/")
        assert page.evaluate(script, preview.url) == "blocked"
        assert not page.frames[1].query_selector("#view")
        site.shutdown()
    rebound = preview.url.replace("127.0.0.1", "rebound.test")
    assert page.goto(rebound).status == 403
    assert page.evaluate(script, rebound) == "blocked"
    assert not controls.mock_calls


def test_chromium_plays_finished_and_unfinished_video(open_page, tmp_path):
    pytest.importorskip("av")
    page = open_page()
    with VideoWriter(tmp_path / "finished.mp4") as writer:
        for index in range(4):
            writer.write(render_frame(index, (161, 223))[0], index / 10)
        (tmp_path / "killed.mp4").write_bytes((tmp_path / "finished.mp4").read_bytes())
    for name in ("finished.mp4", "killed.mp4"):
        page.goto((tmp_path / name).as_uri())
        page.wait_for_function("document.querySelector('video').readyState >= 2")
        assert page.evaluate("document.querySelector('video').videoWidth") == 224
