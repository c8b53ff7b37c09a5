"""The connected component of a grid that contains a seed, as ONNX operators with no loop.

The iteration count of a flood fill depends on the component's shape. This module instead applies
parallel cyclic reduction (Hockney and Jesshope, 1981) to the recurrence "a cell is reached if a
neighbour is", which is exact for any shape. Each row has binary adjacency matrices from its cells
to those of the rows one stride above and below it. Each iteration composes these links, which
doubles the stride, until the stride exceeds the grid's height.
"""

import numpy as np

from tokencut_rt.models.onnx.graph_builder import GraphBuilder


def add_component(graph: GraphBuilder, mask: str, seed: str, grid_hw: tuple[int, int]) -> str:
    """Return the 4-connected component of `mask` at `seed`. All are binary (batch, 1, cells)."""
    op, floats, ints = graph.add_op, graph.add_floats, graph.add_ints
    rows, columns = grid_hw
    identity = np.eye(columns)
    split_sizes = ints(columns, columns, 1)

    def shift_rows(values: str, offset: int) -> str:
        """Give each row the values of the row `offset` below. No link points past an edge."""
        indices = (np.arange(rows) + offset).clip(0, rows - 1)
        return op("Gather", values, graph.add_constant(indices), axis=1)

    def split_links(links: str) -> list[str]:
        """Return the upward links, the downward links, and each cell's reached flag."""
        return graph.add_node(3, "Split", links, split_sizes, axis=3)

    def compose_links(first: str, second: str) -> str:
        return op("Min", op("MatMul", first, second), floats(1))

    def propagate_in_rows(links: str, adjacency: str) -> str:
        """Give each cell the links of every cell in its row that `adjacency` connects it to."""
        closure = op("Max", adjacency, floats(identity))
        for _ in range((columns - 1).bit_length()):
            closure = compose_links(closure, closure)
        return compose_links(closure, links)

    cells = op("Reshape", mask, ints(0, rows, columns, 1))

    def link_rows(offset: int) -> str:
        in_bounds = np.isin(np.arange(rows) + offset, np.arange(rows))[:, None, None]
        pairs = op("Mul", op("Mul", cells, shift_rows(cells, offset)), floats(in_bounds))
        return op("Mul", pairs, floats(identity))

    pairs = op("Mul", cells, op("Reshape", mask, ints(0, rows, 1, columns)))
    adjacency = op("Mul", pairs, floats(np.eye(columns, k=1) + np.eye(columns, k=-1)))
    reached = op("Reshape", seed, ints(0, rows, columns, 1))
    links = propagate_in_rows(op("Concat", link_rows(-1), link_rows(1), reached, axis=3), adjacency)

    for stride in (2**power for power in range((rows - 1).bit_length())):
        up, down, reached = split_links(links)
        up_up, up_down, from_above = split_links(compose_links(up, shift_rows(links, -stride)))
        down_up, down_down, from_below = split_links(compose_links(down, shift_rows(links, stride)))
        links = op("Concat", up_up, down_down, op("Max", reached, from_above, from_below), axis=3)
        links = propagate_in_rows(links, op("Max", up_down, down_up))
    return op("Reshape", graph.add_slice(links, 3, 2 * columns), ints(0, 1, rows * columns))
