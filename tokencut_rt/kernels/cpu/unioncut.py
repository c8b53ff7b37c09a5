"""UnionCut's votes: one minimum cut for each patch, by push-relabel.

A node's two terminal edges are stored as one number, its excess: source capacity minus sink capacity
minus net outflow. Any flow is then a valid initial state, so each voter starts from the previous one's.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel

# Direction d and direction 7 - d are opposites.
NEIGHBOUR_OFFSETS = np.array([(-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)])
_INFINITE_CAPACITY = 8.0  # exceeds the total capacity of eight neighbour edges
_MIN_FLOW = 1e-9
_UNREACHED = 1 << 30


@compile_kernel
def cast_votes(
    distances: np.ndarray,
    neighbours: np.ndarray,
    capacities: np.ndarray,
    voters: np.ndarray,
    shard: int,
    shard_count: int,
) -> np.ndarray:
    """Return each node's count of cuts that put it on the source side, for one shard of `voters`.

    `neighbours` and `capacities` are (n, 8). An edge that leaves the grid is a self-loop of capacity 0.
    """
    node_count = len(distances)
    votes, residual = np.zeros(node_count, np.int32), capacities.copy()
    excess, terminal = np.zeros(node_count), np.zeros(node_count)
    nearest = np.empty(node_count, np.float32)
    height, queue = np.empty(node_count, np.int32), np.empty(node_count + 1, np.uint32)
    orthogonal_distance = np.float32(2**0.5)
    for voter in voters[
        shard * node_count // shard_count : (shard + 1) * node_count // shard_count
    ]:
        voter_distances = distances[voter]
        nearest[:] = _INFINITE_CAPACITY
        for other in range(node_count):
            if voter_distances[other] > orthogonal_distance:
                row = distances[other]
                for node in range(node_count):
                    nearest[node] = row[node] if row[node] < nearest[node] else nearest[node]
        for node in range(node_count):
            if node == voter:
                capacity = _INFINITE_CAPACITY
            elif voter_distances[node] > orthogonal_distance:
                capacity = -_INFINITE_CAPACITY
            else:
                capacity = nearest[node] - voter_distances[node]
            excess[node] += capacity - terminal[node]
            terminal[node] = capacity

        while _push_excess(neighbours, residual, excess, height, queue):
            pass
        for node in range(node_count):
            votes[node] += height[node] == _UNREACHED
    return votes


@compile_kernel
def _push_excess(
    neighbours: np.ndarray,
    residual: np.ndarray,
    excess: np.ndarray,
    height: np.ndarray,
    queue: np.ndarray,
) -> bool:
    """Set `height` to each node's distance from a deficit, and push excess down. Return whether any moved."""
    count = 0
    for node in range(len(excess)):
        has_deficit = excess[node] < -_MIN_FLOW
        height[node] = 0 if has_deficit else _UNREACHED
        queue[count] = node
        count += has_deficit
    deficit_count, index = count, 0
    while index < count:
        node = queue[index]
        index += 1
        for direction in range(8):
            other = neighbours[node, direction]
            if height[other] == _UNREACHED and residual[other, 7 - direction] > _MIN_FLOW:
                height[other] = height[node] + 1
                queue[count] = other
                count += 1

    moved = False
    for index in range(count - 1, deficit_count - 1, -1):
        node = queue[index]
        for direction in range(8):
            if excess[node] <= _MIN_FLOW:
                break
            other = neighbours[node, direction]
            if height[other] < height[node]:
                flow = min(excess[node], residual[node, direction])
                residual[node, direction] -= flow
                residual[other, 7 - direction] += flow
                excess[node] -= flow
                excess[other] += flow
                moved = True
    return moved
