"""Geometric relations between the labelled surfaces of an inverse depth image."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel

_MAX_HOLE_RADIUS = 3  # cells: surfaces are adjacent across a narrower hole
_LINE_STEPS = 8


@compile_kernel
def measure_borders(
    labels: np.ndarray,
    inverse: np.ndarray,
    ratio: float,
    lengths: np.ndarray,
    occluding: np.ndarray,
) -> None:
    """Add to two square matrices each border's length, and the length where the row is `ratio` nearer.

    A hole takes the label and depth of the last measured cell in the window around it.
    """
    rows, columns = labels.shape
    radius, count = _MAX_HOLE_RADIUS, len(lengths)
    # For each column, the last row so far with a measured cell within `radius` columns, and that cell.
    source_rows, sources = np.empty(columns, np.int32), np.empty(columns, np.int32)
    for x in range(columns):
        source_rows[x] = -2 * radius - 1
    line_labels, line_depths = np.zeros((2, columns), np.int32), np.zeros((2, columns), np.float32)
    for y in range(-radius, rows):
        for dx in range(-radius, radius + 1 if y + radius < rows else -radius):
            first = max(-dx, 0)
            ahead = inverse[y + radius, max(dx, 0) : max(columns + min(dx, 0), 0)]
            last_rows, last_columns = source_rows[first:], sources[first:]
            for x in range(len(ahead)):
                last_rows[x] = y + radius if ahead[x] > 0 else last_rows[x]
                last_columns[x] = x + first + dx if ahead[x] > 0 else last_columns[x]
        if y < 0:
            continue
        current, depths, above = line_labels[y & 1], line_depths[y & 1], (y - 1) & 1 if y else 0
        for x in range(columns):
            current[x], depths[x] = labels[y, x] if inverse[y, x] > 0 else 0, inverse[y, x]
        for x in range(columns):
            if not depths[x] > 0 and source_rows[x] >= y - radius:
                current[x] = labels[source_rows[x], sources[x]]
                depths[x] = inverse[source_rows[x], sources[x]]
        for line, shift in ((y & 1, 1), (above, 0)):
            shifted, neighbours = current[shift:], line_labels[line]
            for x in range(len(shifted)):
                label, other = shifted[x], neighbours[x]
                if other != label and 0 <= other < count and 0 <= label < count:
                    lengths[label, other] += 1
                    lengths[other, label] += 1
                    occluding[label, other] += depths[x + shift] > line_depths[line, x] * ratio
                    occluding[other, label] += line_depths[line, x] > depths[x + shift] * ratio


@compile_kernel
def compare_tangent_planes(
    samples: np.ndarray,
    firsts: np.ndarray,
    seconds: np.ndarray,
    concave_sine: float,
    coplanar_sine: float,
    out: np.ndarray,
) -> None:
    """Compare all pairs of points on surfaces `firsts` and `seconds` of (surfaces, 6, k) `samples`.

    A sample is a point and its normal. A row of `out` gets the fractions of the pairs in which one point
    is above the other's tangent plane, in which they face each other, and which are coplanar; then the
    minimum and the maximum distance.
    """
    count = samples.shape[2]
    concave, flat = np.float32(concave_sine), np.float32(coplanar_sine)
    distances = np.empty(count, np.float32)
    for pair in range(len(firsts)):
        a, b = samples[firsts[pair]], samples[seconds[pair]]
        above = facing = coplanar = np.int32(0)
        shortest, longest = np.float32(np.inf), np.float32(0)
        for i in range(count):
            x, y, z, nx, ny, nz = a[0, i], a[1, i], a[2, i], a[3, i], a[4, i], a[5, i]
            for j in range(count):
                dx, dy, dz = b[0, j] - x, b[1, j] - y, b[2, j] - z
                distance = np.sqrt(dx * dx + dy * dy + dz * dz) + np.float32(1e-6)
                over_a = dx * nx + dy * ny + dz * nz
                over_b = -(dx * b[3, j] + dy * b[4, j] + dz * b[5, j])
                above += (over_a > concave * distance) | (over_b > concave * distance)
                facing += over_a + over_b > (concave + concave) * distance
                limit = flat * distance
                coplanar += (abs(over_a) < limit) & (abs(over_b) < limit)
                distances[j] = distance
            for j in range(count):
                shortest, longest = min(shortest, distances[j]), max(longest, distances[j])
        out[pair, 0], out[pair, 1] = above / count**2, facing / count**2
        out[pair, 2], out[pair, 3], out[pair, 4] = coplanar / count**2, shortest, longest


@compile_kernel
def trace_connecting_lines(
    labels: np.ndarray,
    inverse: np.ndarray,
    cells: np.ndarray,
    order: np.ndarray,
    firsts: np.ndarray,
    seconds: np.ndarray,
    tolerance: float,
    out: np.ndarray,
) -> None:
    """Trace 3D lines from the (surfaces, 2, k) `cells` of `firsts` to those of `seconds`, in `order`.

    A row of `out` gets the fraction of the lines that cross observed free space, and the fraction that
    pass behind a third surface, by more than relative `tolerance`.
    """
    for pair in range(len(firsts)):
        a, b, free_count, occluded_count = firsts[pair], seconds[pair], 0, 0
        for line in range(len(order)):
            row, column = cells[a, 0, line], cells[a, 1, line]
            rise, run = cells[b, 0, order[line]] - row, cells[b, 1, order[line]] - column
            start, end = inverse[row, column], inverse[row + rise, column + run]
            is_free = is_occluded = False
            for step in range(1, _LINE_STEPS):
                y = row + (rise * step + _LINE_STEPS // 2) // _LINE_STEPS
                x = column + (run * step + _LINE_STEPS // 2) // _LINE_STEPS
                expected = start + (end - start) * (step / _LINE_STEPS)
                is_free |= 0 < inverse[y, x] < expected * (1 - tolerance)
                if inverse[y, x] > expected * (1 + tolerance):
                    is_occluded |= labels[y, x] != a and labels[y, x] != b
            free_count += is_free
            occluded_count += is_occluded
        out[pair, 0], out[pair, 1] = free_count / len(order), occluded_count / len(order)
