"""A preview whose frames a test supplies one at a time, and the pointer input on its page."""

from dataclasses import replace

import numpy as np

from tests.support.samples import load_photo

SIZE_HW = 160, 320
_DIAMETER = 72
_SPRITES = {
    "cat": lambda: load_photo("chelsea", (90, 135))[9:81, 22:94],
    "cup": lambda: load_photo("coffee", (90, 135))[4:76, 30:102],
}


def render_scene(**centres):
    """Draw a disc of each named sprite at its (x, y) centre, on a plain background."""
    frame = np.dstack(
        [load_photo("gravel", SIZE_HW)[:, :, 0] // 6 + tint for tint in (90, 130, 110)]
    )
    radius = _DIAMETER // 2
    disc = np.hypot(*np.indices((_DIAMETER, _DIAMETER)) - radius + 0.5) < radius
    for name, (x, y) in centres.items():
        frame[y - radius : y + radius, x - radius : x + radius][disc] = _SPRITES[name]()[disc]
    return frame


class PreviewDriver:
    def __init__(self, page, server, follow, source_index=0):
        self.page, self.server, self.follow = page, server, follow
        self._source_index = source_index
        self.result = None

    def publish_frame(self, frame, **changes):
        """Process `frame` twice, which confirms its tracks, and publish the second result."""
        self.follow(frame)
        self.result = replace(self.follow(frame), source_index=self._source_index, **changes)
        self.server.publish_result(self.result)
        return self.result

    def show_frame(self, frame, **changes):
        self.publish_frame(frame, **changes)
        self.page.wait_for_selector(f"#view[data-frame='{self.result.frame_number}']")
        return self.result

    def get_id_at(self, point):
        return int(self.result.labels[point[::-1]])

    def to_page_position(self, point):
        view, (width, height) = self.page.locator("#view").bounding_box(), self.result.size_wh
        return view["x"] + view["width"] * point[0] / width, view["y"] + view["height"] * point[
            1
        ] / height

    def expect_action(self):
        return self.page.expect_response(lambda response: response.request.method == "POST")

    def click_image(self, point, **options):
        with self.expect_action():
            self.page.mouse.click(*self.to_page_position(point), **options)

    def click_button(self, name):
        with self.expect_action():
            self.page.get_by_role("button", name=name, exact=True).click()

    def drag_mouse(self, start, end):
        self.page.mouse.move(*self.to_page_position(start))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_page_position(end), steps=2)
        self.page.mouse.up()

    def slide_finger(self, point, offset):
        """Touch the frame's `point`, and slide by `offset` CSS pixels before lifting."""
        session, start = self.page.context.new_cdp_session(self.page), self.to_page_position(point)
        for index, (x, y) in enumerate(np.linspace(start, np.add(start, offset), 5).tolist()):
            event = {
                "type": "touchMove" if index else "touchStart",
                "touchPoints": [{"x": x, "y": y}],
            }
            session.send("Input.dispatchTouchEvent", event)
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def wait_for_text(self, element_id, text):
        self.page.locator(f"#{element_id}").filter(has_text=text).wait_for()
