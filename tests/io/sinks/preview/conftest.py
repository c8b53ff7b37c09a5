from unittest import mock

import pytest

from tests.support.footage import render_frame
from tokencut_rt.io.sinks.preview import PreviewServer
from tokencut_rt.runtime.structures.region import Region


@pytest.fixture(scope="package")
def live_result(small_cut):
    return next(small_cut.stream([render_frame(9)[0]]))


@pytest.fixture
def preview_and_controls(live_result):
    """Yield a preview server with one result, and its mock controls."""
    controls = mock.Mock(region=Region(), object_ids=())
    with PreviewServer([controls], port=0) as preview:
        preview.publish_result(live_result)
        yield preview, controls
