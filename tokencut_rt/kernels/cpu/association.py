"""The scores of (detection, track) pairs, and the update of the matched tracks.

Boxes are in fractions of the frame's long side, and `bounds` is the box of the processed region. An
embedding has unit length, and its channels from `colour_start` on describe the colour.
"""

import math

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

TRACK_STATE = np.dtype(
    [
        ("box", np.float64, 4),
        ("first_box", np.float64, 4),
        ("velocity", np.float64, 2),  # per second
        ("first_time", np.float64),  # in seconds
        ("last_time", np.float64),
        ("hit_count", np.int64),
        ("is_confirmed", np.bool_),
    ],
    align=True,
)

_BORDER_MARGIN = 0.01  # a box edge this near to the region's edge may be truncated
_MAX_ERROR_DIAGONALS = 0.8  # between a detection and the expected position
_MAX_JUMP_DIAGONALS = 2.0  # for a match on appearance alone
_MAX_INITIAL_SPEED = 1.0  # long sides per second, which extends that jump until velocity is known
_MAX_AREA_RATIO = 8.0
_STOP_PENALTY = 0.5  # of the expected displacement, for a match that needs the object to stop
_SMOOTHING_SECONDS = 0.15  # the time constant of the moving averages of velocity and embedding
_MIN_EMBEDDING_WEIGHT = 0.2
_MIN_INTERVAL_SECONDS = 1e-3


@compile_kernel
def score_pairs(
    boxes: np.ndarray,
    embeddings: np.ndarray,
    states: np.ndarray,
    track_embeddings: np.ndarray,
    colour_start: int,
    thresholds: tuple[float, float, float],
    bounds: np.ndarray,
    shift: np.ndarray,
    time: float,
    trusts_velocity: bool,
) -> np.ndarray:
    """Return the (detections, tracks) scores, which are 0 for the pairs that cannot be one object.

    A track is expected where its velocity takes it. Unless that is outside the frame, it may also
    have stopped, or have moved by the background's `shift`. `thresholds` has the minimum cosine of
    the embeddings there, the minimum elsewhere, and the minimum of their colour channels.
    """
    near_similarity, far_similarity, min_colour_similarity = thresholds
    scores = np.zeros((len(boxes), len(states)))
    for column in range(len(states)):
        state = states[column]
        last, gap = state.box, time - state.last_time
        step_x, step_y = state.velocity[0] * gap, state.velocity[1] * gap
        has_velocity = trusts_velocity and state.hit_count > 1
        step = math.hypot(step_x, step_y) if has_velocity else 0.0
        centre_x, centre_y = (last[0] + last[2]) / 2 + step_x, (last[1] + last[3]) / 2 + step_y
        is_leaving = has_velocity and not (
            bounds[0] < centre_x < bounds[2] and bounds[1] < centre_y < bounds[3]
        )
        last_diagonal = math.hypot(last[2] - last[0], last[3] - last[1])
        for row in range(len(boxes)):
            box = boxes[row]
            diagonal = math.hypot(box[2] - box[0], box[3] - box[1])
            size = max(diagonal, last_diagonal)
            x, y = _measure_offset(last, box, 0, bounds), _measure_offset(last, box, 1, bounds)
            distance = math.sqrt(x * x + y * y)
            reach = _MAX_JUMP_DIAGONALS * size + (
                step if has_velocity else _MAX_INITIAL_SPEED * gap
            )
            shifted_error = math.sqrt((x - shift[0]) ** 2 + (y - shift[1]) ** 2)
            if min(distance, shifted_error) > reach:
                continue
            error = cost = math.sqrt((x - step_x) ** 2 + (y - step_y) ** 2)
            if not is_leaving:
                error = min(error, distance, shifted_error)
                cost = min(cost, min(distance, shifted_error) + _STOP_PENALTY * step)
            is_near = error <= _MAX_ERROR_DIAGONALS * size
            # On a conveyor or a road, what appears behind a moving object is the next one.
            is_behind = step > 0.05 * size and x * step_x + y * step_y < 0
            if not is_near and (is_leaving or is_behind or not embeddings.shape[1]):
                continue
            size_ratio = min(diagonal, last_diagonal) / size
            similarity, colour_similarity = 1.0, 1.0
            if embeddings.shape[1]:
                similarity, colour_similarity = _compare_embeddings(
                    embeddings[row], track_embeddings[column], colour_start
                )
            min_similarity = near_similarity if is_near else far_similarity
            if similarity < min_similarity or colour_similarity < min_colour_similarity:
                continue
            if is_near or size_ratio**2 * _MAX_AREA_RATIO >= 1:
                score = size_ratio / (1 + 2 * cost / size) + similarity - near_similarity
                # Confirmed tracks come first, so that a transient fragment's track cannot win.
                scores[row, column] = score * (1 if state.is_confirmed else 0.5)
    return scores


@compile_kernel
def update_states(
    states: np.ndarray,
    track_embeddings: np.ndarray,
    columns: np.ndarray,
    boxes: np.ndarray,
    embeddings: np.ndarray,
    bounds: np.ndarray,
    time: float,
) -> None:
    """Update track `columns[i]` with detection i. A track with no hit so far takes it unchanged."""
    for row in range(len(columns)):
        state, embedding = states[columns[row]], track_embeddings[columns[row]]
        gap = max(time - state.last_time, _MIN_INTERVAL_SECONDS)
        weight = max(1 - math.exp(-gap / _SMOOTHING_SECONDS), 1 / max(state.hit_count, 1))
        for axis in range(2 if state.hit_count else 0):
            velocity = _measure_offset(state.box, boxes[row], axis, bounds) / gap
            state.velocity[axis] += weight * (velocity - state.velocity[axis])
        fraction, square_sum = np.float32(max(weight, _MIN_EMBEDDING_WEIGHT)), 1e-12
        for channel in range(len(embedding)):
            embedding[channel] += fraction * (embeddings[row, channel] - embedding[channel])
            square_sum += embedding[channel] ** 2
        scale = np.float32(1 / math.sqrt(square_sum))
        for channel in range(len(embedding)):
            embedding[channel] *= scale
        for edge in range(4):
            state.box[edge] = boxes[row, edge]
        state.last_time = time
        state.hit_count += 1


@compile_subroutine
def _measure_offset(box: np.ndarray, later: np.ndarray, axis: int, bounds: np.ndarray) -> float:
    """Return the displacement from `box` to `later`, without an edge that the frame truncates."""
    start, end = later[axis] - box[axis], later[axis + 2] - box[axis + 2]
    is_start_cut = min(box[axis], later[axis]) < bounds[axis] + _BORDER_MARGIN
    is_end_cut = max(box[axis + 2], later[axis + 2]) > bounds[axis + 2] - _BORDER_MARGIN
    if is_start_cut == is_end_cut:
        return (start + end) / 2
    return end if is_start_cut else start


@compile_subroutine
def _compare_embeddings(
    first: np.ndarray, second: np.ndarray, colour_start: int
) -> tuple[float, float]:
    """Return the cosine of two embeddings, and that of their colour channels, or 1 with none."""
    product = colour_product = first_square = second_square = np.float32(0)
    for channel in range(colour_start):
        product += first[channel] * second[channel]
    for channel in range(colour_start, len(first)):
        colour_product += first[channel] * second[channel]
        first_square += first[channel] * first[channel]
        second_square += second[channel] * second[channel]
    norm = math.sqrt(first_square * second_square)
    return np.float64(product + colour_product), np.float64(colour_product / norm if norm else 1)
