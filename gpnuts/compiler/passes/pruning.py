"""Computes only the block of each tensor that both depends on the input and is read.

An acquisition function joins its candidates to fixed points, predicts at all of them, and reads a
few rows. What concerns the fixed points alone becomes data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpnuts.compiler import graph as g
from gpnuts.compiler.backends.replay import Replay
from gpnuts.compiler.graph import Node
from gpnuts.compiler.passes.blocks import (
    Reads,
    Slicer,
    Window,
    from_blocks,
    reads,
    shape_of,
    sliced,
    whole,
)
from gpnuts.compiler.structure import Recording

_ROW_WISE = ("matmul", "cross_distance")


def pruned(outputs: Sequence[Node], examples: Sequence[Tensor]) -> list[Node]:
    """Return outputs with the same values. The data are computed at any valid `examples`."""
    nodes = [node for node in g.in_order(outputs) if node.live]
    pruner = _Pruner(nodes)
    for output in outputs:
        pruner.want(output, whole(output))
    plans = [(node, pruner.plan(node)) for node in reversed(nodes)]
    for node, needed in reversed(plans):
        pruner.rebuild(node, needed)
    results = [pruner.block(output, whole(output)) for output in outputs]
    pruner.fill_in_data(results, examples)
    return results


class _Pruner:
    def __init__(self, nodes: list[Node]) -> None:
        self._inputs = sorted((x for x in nodes if x.op == "input"), key=lambda x: x.static)
        self._live: dict[Node, Window] = {}  # Outside this, the elements are data.
        for node in nodes:
            if (window := self._live_window(node)) is not None:
                self._live[node] = window
        self._computed: dict[Node, Window] = {}
        self._rebuilt: dict[Node, Node] = {}
        self._data: dict[Node, tuple[Node, Window]] = {}
        self._slicer = Slicer()

    def want(self, node: Node, window: Window) -> None:
        """Note that a block will be read."""
        if part := node in self._live and _overlap(window, self._live[node]):
            self._computed[node] = _hull([part[0], self._computed.get(node, part[0])])

    def plan(self, node: Node) -> Reads | None:
        """Ask for the operands of a node whose readers have all asked for it."""
        if node not in self._computed:
            return None
        window = self._computed[node]
        is_whole = window == whole(node) and node.op == "distance"
        if (needed := None if is_whole else reads(node, window)) is None:
            self._computed[node] = whole(node)
        for source, read in needed or ((x, whole(x)) for x in node.inputs):
            self.want(source, read)
        return needed

    def rebuild(self, node: Node, needed: Reads | None) -> None:
        """Make the node that computes what has been asked for."""
        if node not in self._computed:
            return
        blocks = [self.block(*read) for read in needed or ((x, whole(x)) for x in node.inputs)]
        if needed is None or tuple(blocks) == node.inputs and self._computed[node] == whole(node):
            self._rebuilt[node] = g.with_inputs(node, blocks)
        else:
            self._rebuilt[node] = from_blocks(node, self._computed[node], blocks)

    def block(self, node: Node, window: Window) -> Node:
        """Return a block of a node that has been rebuilt."""
        if not node.live:
            return self._slicer.block(node, window)
        computed = self._computed.get(node)
        if window == computed:
            return self._rebuilt[node]
        if computed is None or not (part := _overlap(window, computed)):
            self._data[blank := node.graph.blank(shape_of(window))] = node, window
            return blank
        for dim, (wanted, inside) in enumerate(zip(window, part[0], strict=True)):
            if wanted != inside:
                spans = range(wanted.start, inside.start), inside, range(inside.stop, wanted.stop)
                windows = ((*window[:dim], span, *window[dim + 1 :]) for span in spans if span)
                return g.cat([self.block(node, each) for each in windows], dim)
        pairs = zip(window, computed, strict=True)
        shifted = tuple(range(x.start - own.start, x.stop - own.start) for x, own in pairs)
        return sliced(self._rebuilt[node], shifted)

    def fill_in_data(self, outputs: list[Node], examples: Sequence[Tensor]) -> None:
        """Give values to the blocks of data that the outputs read."""
        if blanks := [node for node in g.in_order(outputs) if node in self._data]:
            first, *others = (sliced(*self._data[blank]) for blank in blanks)
            status = first.graph.constant(0)
            recording = Recording.of(self._inputs, [first, status, *others], (), [], False)
            with torch.no_grad():
                values = Replay(recording, torch.device("cpu"))(examples)
            for blank, value in zip(blanks, [values[0], *values[2:]], strict=True):
                blank.value = value.numpy()

    def _live_window(self, node: Node) -> Window | None:
        windows, own = [self._live.get(source) for source in node.inputs], whole(node)
        known = [window for window in windows if window is not None]
        if node.inputs and not known:
            return None
        if node.op == "cat":
            dim = node.static
            return _hull(
                [
                    (*x[:dim], range(x[dim].start + start, x[dim].stop + start), *x[dim + 1 :])
                    for x, start in zip(windows, node.offsets, strict=True)
                    if x is not None
                ]
            )
        if node.op == "pointwise":
            return _hull(known)
        if node.op == "view":
            return _through_view(node, known[0])
        if node.op == "reduce":
            return tuple(range(1) if d in node.static[1] else x for d, x in enumerate(known[0]))
        if node.op == "solve" and windows[0] is None:
            return (*own[:-1], known[0][-1])
        if node.op in _ROW_WISE and windows[1] is None:
            return (*known[0][:-1], own[-1])
        if node.op in _ROW_WISE and windows[0] is None:
            return (*own[:-1], known[0][-1 if node.op == "matmul" else -2])
        return own


def _through_view(view: Node, live: Window) -> Window | None:
    window = list(whole(view))
    for (source, step, start), span in zip(g.axes_of(view), live, strict=True):
        if source is None:
            if start not in span:
                return None
            continue
        first, stop = (-((start - edge) // step) for edge in (span.start, span.stop))
        window[source] = range(max(first, window[source].start), min(stop, window[source].stop))
    return tuple(window) if all(window) else None


def _overlap(first: Window, second: Window) -> list[Window]:
    """Return the common window of two, in a list that is empty if they have none."""
    if first == second:
        return [first]
    pairs = zip(first, second, strict=True)
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return [common] if all(common) else []


def _hull(windows: list[Window]) -> Window:
    if len(set(windows)) == 1:
        return windows[0]
    spans = zip(*windows, strict=True)
    return tuple(range(min(x.start for x in dim), max(x.stop for x in dim)) for dim in spans)
