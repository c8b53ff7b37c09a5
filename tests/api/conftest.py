import threading
import time
from types import SimpleNamespace

import pytest


@pytest.fixture
def replayed_engine(small_cut, monkeypatch):
    """Make `small_cut` wait for recorded outputs, as it would for a GPU. Return the call records."""
    state = SimpleNamespace(thread_names=[], on_run=lambda: None)
    run = small_cut.engine.run

    def replay_outputs(frames):
        state.thread_names.append(threading.current_thread().name)
        state.on_run()
        if (key := frames.tobytes()) not in _OUTPUTS:
            _OUTPUTS[key] = run(frames)
        time.sleep(0.01)
        return _OUTPUTS[key]

    monkeypatch.setattr(small_cut.engine, "run", replay_outputs)
    return state


_OUTPUTS = {}
