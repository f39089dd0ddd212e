"""Which leaves to quantize, in which format and along which axes. Nothing runs to find out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from jaxcast._cast.operands import is_real_float
from jaxcast._formats.formats import format_of
from jaxcast._formats.scaled import ScaledFormat, element_of, name_of, scale_of
from jaxcast._interp.choosing import Where, log_product, warn
from jaxcast._interp.sites import Site, site_of, source_of
from jaxcast._jaxprs.graph import NO_OPERAND, Graph, Value
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._jaxprs.primitives import Kind
from jaxcast._passes.arithmetic import arithmetic_in, same_array
from jaxcast._passes.calibrate.axes import LeafAxes, leaf_axes
from jaxcast._passes.calibrate.following import Following
from jaxcast._passes.weights import Weights, is_own_product, product_of
from jaxcast._scaled.blocks import scale_shape

FormatAt = Callable[[Site], ScaledFormat | None]

_BOTH_WEIGHTS = "both operands of its product are weights"
_DERIVED = "arithmetic changes it before its product"
_LOST = "its axes cannot be followed to its product"
_RUN_AGAIN_OR_NOT = Kind.SCAN, Kind.WHILE, Kind.COND, Kind.SHARD_MAP


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A leaf that is to be quantized."""

    leaf: int
    path: str
    axes: LeafAxes
    #: With its blocks fitted to the leaf, and then the `axis` for `quantize`.
    format: ScaledFormat
    axis: int
    #: The leaf's axes that a `scan` runs along.
    scanned: tuple[int, ...]
    #: The program's arrays that it multiplies.
    multiplies: frozenset[Hashable]
    #: Where two targets have the same, their matrices meet just the same rows.
    rows_key: Hashable
    #: Whether its values also go where the statistics do not see, as in a lookup.
    has_other_uses: bool
    note: str


class _Use(NamedTuple):
    node: Node
    leaf: int
    axes: LeafAxes | None
    scanned: frozenset[int]
    multiplies: Hashable
    rows_key: Hashable


class Survey(Following):
    """`types` has the shape and dtype of each leaf that may be a weight."""

    def __init__(self, paths: Mapping[int, str], types: Mapping[int, Any]) -> None:
        super().__init__(types.keys())
        self._paths, self._types = paths, types
        # A loop may be traced twice, and it is the last trace of each product that counts.
        self._uses: dict[Node, list[_Use]] = {}
        self._looked_up: set[int] = set()
        self._hidden: dict[int, Node] = {}

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        self._arithmetic, self._graph = arithmetic_in(body), Graph(body)
        self._weights = Weights([self._paths.get(i) for i in range(len(body.jaxpr.invars))])
        self._weights.follow(body, outer)
        return super().plan(body, outer)

    def at_other_use(self, node: Node, leaves: list[int]) -> None:
        hides_a_product = node.kind is Kind.SEALED and any(map(product_of, node.walk()))
        if node.name == "gather":
            self._looked_up.update(leaves)
        elif hides_a_product or node.may_hide_work or is_own_product(node):
            self._hidden.update(dict.fromkeys(leaves, node))

    def at_product(self, node: Node, operands: list[Any], side: int | None, state: Any) -> Any:
        uses = self._uses[node] = []
        if side is None or not all(is_real_float(it.dtype) for it in node.operand_types[:2]):
            return state
        others = [self._origin(it) for i, it in enumerate(self._graph.operands[node]) if i != side]
        around = [it for it in node.enclosing() if it.kind in _RUN_AGAIN_OR_NOT]
        product = side, str(node.params), node.operand_types[1 - side].shape, *others, *around
        for piece in operands[side].pieces:
            axes = leaf_axes(node, side, piece, self._types[piece.leaf].shape)
            ordered = () if axes is None else axes.apart + axes.summed
            maps = tuple(
                (piece.indices[i].shape, self._types[piece.leaf].shape[i]) for i in ordered
            )
            # Leaves that were joined lie at different places of one operand.
            is_joined = len(operands[side].pieces) > 1
            rows_key = product, piece.moves, maps, piece.leaf if is_joined else None
            uses.append(_Use(node, piece.leaf, axes, piece.scanned, others[0][0], rows_key))
        return state

    def _origin(self, values: frozenset[Value]) -> tuple[Hashable, Hashable]:
        """What an operand was before it was only cast or laid out anew, and those steps."""
        steps = []
        while len(values) == 1 and (maker := next(iter(values)).maker):
            if same_array(maker) == NO_OPERAND:
                break
            steps.append((maker.name, str(maker.params)))
            values = self._graph.operands[maker][0]
        return values, tuple(steps)

    def choose(
        self, format_at: FormatAt, where: Where | None
    ) -> tuple[list[Target], dict[int, str]]:
        """The targets, in the order of their first products, and why each other leaf is left."""
        uses_of: dict[int, list[_Use]] = {}
        for uses in self._uses.values():
            for use in uses:
                uses_of.setdefault(use.leaf, []).append(use)
        targets, reasons = [], self._why_unused([it for it in self._types if it not in uses_of])
        for leaf, uses in uses_of.items():
            found = self._target(leaf, uses, format_at, where)
            if isinstance(found, Target):
                targets.append(found)
                outcome = f"its weight takes {name_of(found.format)}"
            else:
                reasons[leaf], outcome = found, f"left, since {found}"
            for use in uses:
                log_product("quantize_weights", use.node, outcome, self._paths[leaf])
        return targets, reasons

    def _target(
        self, leaf: int, uses: list[_Use], format_at: FormatAt, where: Where | None
    ) -> Target | str:
        """Or why it is left. All of a leaf's products would change, so any one can refuse."""
        path, formats = self._paths[leaf], []
        for use in uses:
            if reason := self._arithmetic.get(use.node):
                return f"its product is arithmetic: {reason}"
            site = site_of(use.node, path)
            if where is not None and not where(site):
                return "where did not pick it"
            if (format := format_at(site)) is None:
                return "its format is None"
            formats.append(format)
        first = next((use for use in uses if use.axes is not None), None)
        if first is None or (axes := first.axes) is None:
            return _LOST
        try:
            format, axis = axes.layer.fitted(formats[0])
        except ValueError as error:
            raise ValueError(f"At leaf {path}: {error}") from None
        if _bits_of_layer(axes.layer, format, axis) >= self._dense_bits(leaf, axes.layer):
            return "it would not become smaller"

        covered = [use for use in uses if use.axes is not None and axes.covers(use.axes)]
        notes = []
        if len(covered) < len(uses):
            notes.append("its products sum different axes, and it is quantized for the first")
        if len(set(formats)) > 1:
            notes.append("its products have different formats, and it takes the first")
        has_other_uses = len(covered) < len(uses) or leaf in self._looked_up or leaf in self._hidden
        return Target(
            leaf=leaf,
            path=path,
            axes=axes,
            format=format,
            axis=axis,
            scanned=tuple(it for it in axes.apart if it in first.scanned),
            multiplies=frozenset(use.multiplies for use in uses),
            rows_key=(*(use.rows_key for use in covered), axes.stack, axes.groups, has_other_uses),
            has_other_uses=has_other_uses,
            note="; ".join(notes),
        )

    def _dense_bits(self, leaf: int, layer: LeafAxes) -> int:
        return math.prod(layer.shape) * format_of(self._types[leaf].dtype).bits

    def _why_unused(self, leaves: list[int]) -> dict[int, str]:
        by_path: dict[str, str] = {}
        for node in self._uses:
            marks = self._weights.factors(node)
            as_weight = _BOTH_WEIGHTS if all(mark.is_weight for mark in marks) else _LOST
            for mark in marks:
                by_path |= dict.fromkeys(mark.paths, as_weight if mark.is_weight else _DERIVED)
        reasons = {}
        for leaf in leaves:
            path = self._paths[leaf]
            if leaf in self._hidden:
                node = self._hidden[leaf]
                inside = "one of jaxcast's own products" if node.is_own else node.name
                reasons[leaf] = f"it goes into {inside}, which is closed to this call"
                warn(f"quantize_weights leaves {path}: {reasons[leaf]}, at {source_of(node)}.")
            elif leaf in self._looked_up:
                reasons[leaf] = "it is only looked up"
            else:
                reasons[leaf] = by_path.get(path, "it is the weight of no product")
        return reasons


def _bits_of_layer(layer: LeafAxes, format: ScaledFormat, axis: int) -> int:
    element, blocks = element_of(format).bits, math.prod(scale_shape(format, axis, layer.shape))
    of_a_block = scale_of(format).bits + (element if format.zero_point else 0)
    of_the_tensor = 32 if format.tensor_scale else 0
    return math.prod(layer.shape) * element + blocks * of_a_block + of_the_tensor
