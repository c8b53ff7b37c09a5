"""The search for parallel-jaw grasps, and the check of the fingers' clearance in the depth image.

An object's local frame has z along the approach, so that its smallest z is reached first.
"""

from functools import partial

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine, hash_sources
from tokencut_rt.kernels.cpu.mask_sampling import INTERIOR, INTERPOLATED

# The finger pad of a common parallel gripper, in metres.
_FINGER_WIDTH = 0.02
_FINGER_DEPTH = 0.03
_FRONTAL_STRIP_WIDTH = 0.06  # wider than a finger, because cameras erode a silhouette irregularly
# Where a finger's clearance is tested: outwards from the object, sideways, and above the object.
_OUTWARD_OFFSETS = np.array([0.007, 0.014])
_LATERAL_OFFSETS = np.array([-0.007, 0.0, 0.007])
_APPROACH_LEVELS = np.array([-0.05, -0.025])
_MIN_BLOCKED_SAMPLES = 3  # of the six at one level
_MIN_INSERTION, _MAX_INSERTION = 0.006, 0.02
_SOLID_THICKNESS = 0.1  # assumed behind a measured surface
_DEPTH_TOLERANCE = 0.004  # a fraction of the distance

_ANGLE_COUNT = 12
_OFF_AXIS_PENALTY = 1.1  # multiplies the width of a grasp that is not along one of the box's axes
_BLOCKED_PENALTY = 1.2  # the same, among the grasps that exceed the opening
_MAX_WIDTH_GROWTH = 1.3  # below the fingers' depth, on a round object
_MIN_SPAN_FRACTION = 0.9  # of the whole object, for a grasp beside an unseen part of its top
_BIN_COUNT = 128

CLEAR, OBSTRUCTED, UNSEEN, SHELL = range(4)
"""The clearance of a grasp. With `UNSEEN`, the object may continue where a finger enters.

`SHELL` is a rim with nothing visible inside it, which may be the front of a solid object.
"""

# The gripper's frame, the cloud's inverse depth and rays, and the object's occupancy layer and bit.
Scene = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]


@partial(compile_kernel, cache_key=hash_sources("mask_sampling.py"))
def find_grasps(
    points: np.ndarray,
    flags: np.ndarray,
    ranges: np.ndarray,
    frames: np.ndarray,
    spacings: np.ndarray,
    heights: np.ndarray,
    is_frontal: bool,
    opening: float,
    inverse_depth: np.ndarray,
    rays: np.ndarray,
    occupancy: np.ndarray,
    mask_indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each object's (point index, closing angle, width, clearance) to (n, 4) `out`.

    An object has the `points` and `flags` in its row of `ranges`, `spacings` apart. `frames` are its local
    axes as columns, `heights` its size along the approach, and `mask_indices` its bit in `occupancy`.
    If `is_frontal`, the fingers close along x or, where they are clear, along y.
    """
    capacity = 1
    for index in range(len(ranges)):
        capacity = max(capacity, ranges[index, 1] - ranges[index, 0])
    local, reachable = np.empty((capacity, 3), np.float32), np.empty((2, capacity), np.float32)
    buffers = reachable, np.empty((_BIN_COUNT, 2), np.float32), np.empty((_ANGLE_COUNT, 2))
    for index in range(len(ranges)):
        first, end, frame = ranges[index, 0], ranges[index, 1], frames[index]
        for point in range(first, end):
            x, y, z = points[point, 0], points[point, 1], points[point, 2]
            for axis in range(3):
                local[point - first, axis] = (
                    x * frame[0, axis] + y * frame[1, axis] + z * frame[2, axis]
                )
        mask_index = mask_indices[index]
        scene = frame, inverse_depth, rays, occupancy[mask_index >> 3], 1 << (mask_index & 7)
        insertion = min(max(heights[index] / 2, _MIN_INSERTION), _MAX_INSERTION)
        options = spacings[index], insertion, opening, is_frontal
        point, angle, width, clearance = _search_grasp(
            local[: end - first], flags[first:end], options, scene, buffers
        )
        out[index, 0], out[index, 1], out[index, 2], out[index, 3] = (
            first + point,
            angle,
            width,
            clearance,
        )


@compile_subroutine
def _search_grasp(
    xyz: np.ndarray,
    flags: np.ndarray,
    options: tuple[float, float, float, bool],
    scene: Scene,
    buffers: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> tuple[int, float, float, int]:
    """Try each closing angle at the centre of the top and, if no grasp is usable there, at other points."""
    (spacing, insertion, opening, is_frontal), (reachable, bins, sections) = options, buffers
    angle_step = _ANGLE_COUNT // 2 if is_frontal else 1
    strip = spacing, max(_FRONTAL_STRIP_WIDTH if is_frontal else _FINGER_WIDTH, 2 * spacing) / 2
    top, centre_x, centre_y, size_x, size_y = _measure_top(xyz, flags, bins)
    start = _find_nearest(xyz, flags, centre_x, centre_y, top, spacing)
    offset = np.hypot(xyz[start, 0] - centre_x, xyz[start, 1] - centre_y)
    is_rim = offset > min(size_x, size_y) / 4 + spacing
    # A grasp may move around a rim or along an elongated top, but not towards a corner.
    shift_x = 0.35 * size_x if is_rim else 0.3 * (size_x - size_y)
    shift_y = 0.35 * size_y if is_rim else 0.3 * (size_y - size_x)
    best, best_cost = (start, 0.0, np.inf, UNSEEN), np.inf
    is_shell = False
    for x_sign, y_sign in ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)):
        is_moved = x_sign != 0 or y_sign != 0
        if is_moved and not (shift_x if x_sign else shift_y) > _FINGER_WIDTH / 2:
            continue
        x, y = centre_x + x_sign * shift_x, centre_y + y_sign * shift_y
        start = _find_nearest(xyz, flags, x, y, top, spacing) if is_moved else start
        count = _collect_reachable(xyz, start, _FINGER_DEPTH, reachable)
        for step in range(0, _ANGLE_COUNT, angle_step):
            angle = step * np.pi / _ANGLE_COUNT
            sections[step, 0], sections[step, 1] = _measure_section(
                reachable, count, angle, strip, bins
            )

        for step in range(0, _ANGLE_COUNT, angle_step):
            angle, low, high = step * np.pi / _ANGLE_COUNT, sections[step, 0], sections[step, 1]
            penalty = _OFF_AXIS_PENALTY if step % (_ANGLE_COUNT // 2) else 1.0
            if not (is_frontal or _is_antipodal(sections, step, spacing)):
                continue
            if _compute_cost(high - low + spacing, penalty, CLEAR, opening) >= best_cost:
                continue
            if (
                high - low > 2 * _FINGER_DEPTH
            ):  # a round object is widest at the depth of its radius
                count = _collect_reachable(xyz, start, (high - low) / 2, reachable)
                deep_low, deep_high = _measure_section(reachable, count, angle, strip, bins)
                if deep_high - deep_low < _MAX_WIDTH_GROWTH * (high - low):
                    low, high = deep_low, deep_high
            dx, dy, width = np.cos(angle), np.sin(angle), high - low + spacing
            x, y = xyz[start, 0] + dx * (low + high) / 2, xyz[start, 1] + dy * (low + high) / 2
            middle, clearance = _find_nearest(xyz, flags, x, y, top, spacing), CLEAR
            for side in (-1, 1):
                finger = x + side * dx * width / 2, y + side * dy * width / 2, side * dx, side * dy
                status = _test_finger(finger, (top, xyz[middle, 2] + insertion), scene)
                is_inner = side * (dx * (centre_x - x) + dy * (centre_y - y)) > spacing
                if is_rim and is_inner and status == UNSEEN and not (is_moved or is_frontal):
                    best, best_cost, is_shell = (middle, angle, width, SHELL), np.inf, True
                clearance = max(clearance, status)
            # The fingers open symmetrically about the position, which may be off the middle.
            offset = abs((xyz[middle, 0] - x) * dx + (xyz[middle, 1] - y) * dy)
            width += 2 * max(offset - spacing, 0.0)
            cost = _compute_cost(width, penalty, clearance, opening)
            is_optional = is_moved or (is_frontal and step > 0) or is_shell
            if is_shell and width < _MIN_SPAN_FRACTION * _measure_span(xyz, dx, dy):
                continue  # a chord of the visible front
            if cost < best_cost and (not is_optional or (clearance == CLEAR and width <= opening)):
                best, best_cost = (middle, angle, width, clearance), cost
        if best[3] == CLEAR and best[2] <= opening:
            break
    return best


@compile_subroutine
def _compute_cost(width: float, penalty: float, clearance: int, opening: float) -> float:
    """Rank a clear grasp within `opening` first, then an obstructed one, then a wider one."""
    if width <= opening:
        return width * penalty + (10 if clearance else 0)
    return width * penalty * (_BLOCKED_PENALTY if clearance else 1) + 20


@compile_subroutine
def _measure_top(
    xyz: np.ndarray, flags: np.ndarray, scratch: np.ndarray
) -> tuple[float, float, float, float, float]:
    """Return the z that the gripper reaches first, and the centre and size of the object near it."""
    last = min(len(xyz) // 200, len(scratch) - 1)  # this many points may be outliers
    count = 0
    for point in range(len(xyz)):
        z = xyz[point, 2]
        if flags[point] & INTERIOR and (count <= last or z < scratch[last, 0]):
            rank = min(count, last)
            while rank and scratch[rank - 1, 0] > z:
                scratch[rank, 0] = scratch[rank - 1, 0]
                rank -= 1
            scratch[rank, 0] = z
            count += 1
    top = scratch[min(count - 1, last), 0] if count else xyz[0, 2]
    left = low = np.inf
    right = high = -np.inf
    for point in range(len(xyz)):
        if xyz[point, 2] <= top + _FINGER_DEPTH / 2:
            left, right = min(left, xyz[point, 0]), max(right, xyz[point, 0])
            low, high = min(low, xyz[point, 1]), max(high, xyz[point, 1])
    return top, (left + right) / 2, (low + high) / 2, right - left, high - low


@compile_subroutine
def _measure_span(xyz: np.ndarray, dx: float, dy: float) -> float:
    low, high = np.inf, -np.inf
    for point in range(len(xyz)):
        position = xyz[point, 0] * dx + xyz[point, 1] * dy
        low, high = min(low, position), max(high, position)
    return high - low


@compile_subroutine
def _find_nearest(
    xyz: np.ndarray, flags: np.ndarray, x: float, y: float, top: float, spacing: float
) -> int:
    """Return the interior point near `top` that is closest to (`x`, `y`), preferring a measured one."""
    nearest, min_distance = 0, np.inf
    for point in range(len(xyz)):
        if flags[point] & INTERIOR and xyz[point, 2] <= top + _FINGER_DEPTH / 2:
            distance = (xyz[point, 0] - x) ** 2 + (xyz[point, 1] - y) ** 2
            if flags[point] & INTERPOLATED:
                distance += 9 * spacing * spacing
            if distance < min_distance:
                nearest, min_distance = point, distance
    return nearest


@compile_subroutine
def _collect_reachable(xyz: np.ndarray, start: int, depth: float, out: np.ndarray) -> int:
    """Write the x and y, relative to point `start`, of the points at most `depth` below it."""
    count = 0
    for point in range(len(xyz)):
        out[0, count], out[1, count] = xyz[point, 0] - xyz[start, 0], xyz[point, 1] - xyz[start, 1]
        count += xyz[point, 2] <= xyz[start, 2] + depth
    return count


@compile_subroutine
def _measure_section(
    xy: np.ndarray, count: int, angle: float, strip: tuple[float, float], bins: np.ndarray
) -> tuple[float, float]:
    """Return the extent of a strip at `angle`, from the origin to the first finger-wide gaps.

    `strip` has the points' spacing and the strip's half width. No gap fits inside one of `bins`, so their
    extremes replace a sort.
    """
    dx, dy = np.float32(np.cos(angle)), np.float32(np.sin(angle))
    half_width, gap = np.float32(strip[1]), max(_FINGER_WIDTH, 4 * strip[0])
    scale, centre = 1 / gap, _BIN_COUNT // 2
    for index in range(_BIN_COUNT):
        bins[index, 0], bins[index, 1] = np.inf, -np.inf
    for point in range(count):
        if abs(xy[1, point] * dx - xy[0, point] * dy) <= half_width:
            position = xy[0, point] * dx + xy[1, point] * dy
            coordinate = position * scale + centre
            if 0 <= coordinate < _BIN_COUNT:
                index = int(coordinate)
                bins[index, 0] = min(bins[index, 0], position)
                bins[index, 1] = max(bins[index, 1], position)
    low = high = 0.0
    for index in range(centre, _BIN_COUNT):
        if bins[index, 0] <= high + gap:
            high = bins[index, 1]
    for index in range(centre - 1, -1, -1):
        if bins[index, 1] >= low - gap:
            low = bins[index, 0]
    return low, high


@compile_subroutine
def _is_antipodal(sections: np.ndarray, step: int, spacing: float) -> bool:
    """Return whether the width at `step` is a local minimum. Otherwise the object would turn or slip."""
    width = sections[step, 1] - sections[step, 0]
    for other in ((step + 1) % _ANGLE_COUNT, (step - 1) % _ANGLE_COUNT):
        if sections[other, 1] - sections[other, 0] < 0.98 * width - spacing:
            return False
    return True


@compile_subroutine
def _test_finger(
    finger: tuple[float, float, float, float], levels: tuple[float, float], scene: Scene
) -> int:
    """Return the clearance of a finger at (x, y), whose outward direction is (dx, dy).

    `levels` are the z at which it passes the object's top, where it must be visible, and its final z.
    Elsewhere, what only the object itself hides is assumed to be free.
    """
    (x, y, dx, dy), (entry, end) = finger, levels
    frame, inverse_depth, rays, occupancy, bit = scene
    row, column = inverse_depth.shape[0] // 2, inverse_depth.shape[1] // 2
    for level in range(len(_APPROACH_LEVELS) + 3):
        z = entry + (end - entry) * level / 2 if level < 3 else entry + _APPROACH_LEVELS[level - 3]
        blocked_count = 0
        for outward in _OUTWARD_OFFSETS:
            for lateral in _LATERAL_OFFSETS:
                u, v = x + outward * dx - lateral * dy, y + outward * dy + lateral * dx
                depth = frame[2, 0] * u + frame[2, 1] * v + frame[2, 2] * z
                ray_x = (frame[0, 0] * u + frame[0, 1] * v + frame[0, 2] * z) / depth
                ray_y = (frame[1, 0] * u + frame[1, 1] * v + frame[1, 2] * z) / depth
                row, column, is_visible = _find_cell(rays, ray_x, ray_y, row, column)
                is_target = occupancy[row, column] & bit != 0
                if not (is_visible and depth > 0):
                    blocked_count += level == 0
                elif not inverse_depth[row, column] > 0:
                    blocked_count += level == 0 and is_target
                else:
                    occlusion = depth - 1 / inverse_depth[row, column]
                    is_solid = level == 0 or (occlusion < _SOLID_THICKNESS and not is_target)
                    blocked_count += is_solid and occlusion > _DEPTH_TOLERANCE * depth
        if blocked_count >= _MIN_BLOCKED_SAMPLES:
            return OBSTRUCTED if level else UNSEEN
    return CLEAR


@compile_subroutine
def _find_cell(
    rays: np.ndarray, x: float, y: float, row: int, column: int
) -> tuple[int, int, bool]:
    """Return the cell whose ray is nearest (`x`, `y`, 1), and whether that ray is inside the image.

    Newton steps from (`row`, `column`) invert the table of `rays`, whatever the lens model.
    """
    rows, columns = rays.shape[0], rays.shape[1]
    if rows < 2 or columns < 2:
        return 0, 0, False
    is_inside = False
    for _ in range(8):
        left, top = min(column, columns - 2), min(row, rows - 2)
        u = (
            column
            + (x - rays[row, column, 0]) / (rays[row, left + 1, 0] - rays[row, left, 0])
            + 0.5
        )
        v = (
            row
            + (y - rays[row, column, 1]) / (rays[top + 1, column, 1] - rays[top, column, 1])
            + 0.5
        )
        is_inside = 0 <= u < columns and 0 <= v < rows
        next_column = int(u) if 0 <= u < columns else (columns - 1 if u > 0 else 0)
        next_row = int(v) if 0 <= v < rows else (rows - 1 if v > 0 else 0)
        if next_row == row and next_column == column:
            break
        row, column = next_row, next_column
    return row, column, is_inside
