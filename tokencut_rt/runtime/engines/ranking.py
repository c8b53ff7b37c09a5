"""Ranking of engines by timing them on the device."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.engines.base import Engine
from tokencut_rt.runtime.engines.device import GpuOutOfMemoryError
from tokencut_rt.runtime.engines.search_cache import SearchEffort
from tokencut_rt.runtime.engines.validation import create_probe_frames

log = logging.getLogger(__name__)

# A later candidate must beat an earlier one by more than timing noise, so that similar machines agree.
_MIN_SPEED_UP = 1.1
_MAX_TIMED_RUNS = 20
_MAX_TIMING_SECONDS = 1.0

Errors = dict[str, Exception]  # by the label of the candidate that failed


@dataclass(frozen=True)
class Candidate:
    """An engine class in one precision. `create` returns an instance that is not yet validated."""

    engine_class: type[Engine]
    precision: str
    create: Callable[[], Engine]

    @property
    def label(self) -> str:
        return f"{self.engine_class.name} {self.precision}"


class EngineRace:
    """Opens and times candidates at one input size, and holds on to the fastest."""

    def __init__(self, input_hw: tuple[int, int], effort: SearchEffort) -> None:
        self._input_hw, self._effort = input_hw, effort
        self.errors: Errors = {}
        self._fastest: tuple[str, Engine] | None = None

    def open_candidate(self, candidate: Candidate) -> Engine | None:
        """Return the tuned and validated engine, or None with the reason added to `errors`."""
        if self._fastest and self._fastest[0] == candidate.label:
            return self._fastest[1]
        if candidate.label in self.errors:
            return None
        try:
            engine = candidate.create()
            engine.tune_kernels(1, self._input_hw, self._effort)
            engine.validate_outputs(self._input_hw)
        except Exception as error:  # each library defines different exception types
            self.errors[candidate.label] = error
            return None
        return engine

    def time_candidates(
        self, candidates: Sequence[Candidate], budget_seconds: float
    ) -> dict[str, float]:
        """Return the milliseconds of each candidate that was timed, with the chosen one first.

        The first candidate that works has to be opened anyway, so the budget starts after that.
        A further one is opened only in the first half of the budget, which leaves it time to finish.

        Raises:
            TokenCutError: The result must not be cached: no candidate works, or memory was short.
        """
        timings: dict[str, float] = {}
        deadline = float("inf")
        for candidate in candidates:
            is_too_slow = candidate.engine_class.loads_slowly and self._effort < SearchEffort.EXPORT
            if perf_counter() > deadline or (timings and is_too_slow):
                continue
            if not (engine := self.open_candidate(candidate)):
                continue
            deadline = min(deadline, perf_counter() + budget_seconds / 2)
            try:
                timings[candidate.label] = milliseconds = self._time_engine(engine)
            except (TokenCutError, RuntimeError, MemoryError) as error:
                self.errors[candidate.label] = error
                continue
            log.info("%s takes %.3g ms (timed on first use only)", engine, milliseconds)
            if not self._fastest or milliseconds * _MIN_SPEED_UP < timings[self._fastest[0]]:
                self._fastest = candidate.label, engine
        transient = GpuOutOfMemoryError, MemoryError
        if not self._fastest or any(isinstance(e, transient) for e in self.errors.values()):
            raise TokenCutError("the engines could not be compared")
        return {self._fastest[0]: timings[self._fastest[0]]} | timings

    def _time_engine(self, engine: Engine) -> float:
        """Return the minimum milliseconds of a frame, over at least two runs."""
        run_model = engine.prepare_timed_run(create_probe_frames(self._input_hw)[:1])
        durations: list[float] = []
        while len(durations) < 2 or (
            len(durations) < _MAX_TIMED_RUNS and sum(durations) < _MAX_TIMING_SECONDS
        ):
            start = perf_counter()
            run_model()
            durations.append(perf_counter() - start)
        return round(1e3 * min(durations), 3)
