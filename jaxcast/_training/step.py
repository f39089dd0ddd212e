"""One step of an optimizer on scaled state, arranged so that little of the state is ever wide.

Left to itself, XLA keeps every new moment in float32, since both its scales and its elements need
it. Each platform has its own cure:

- Off the CPU, a moment is computed twice: in the kernel that finds its scales, and again in the
  kernel that rounds it. Neither stores it.
- On the CPU, a scaled cast stores its float32 side anyway. So the parameters take turns, and all
  use the same memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxcast._cast.scope import own_code
from jaxcast._jaxprs.nodes import Body
from jaxcast._training.replay import Replay
from jaxcast._training.state import (
    Narrowing,
    StoredLeaf,
    at_least_float32,
    widened,
)
from jaxcast._trees.picking import is_float_array
from jaxcast._xla import scheduling

_ready_together = own_code(scheduling.ready_together_on_cpu)
_disguised = own_code(scheduling.disguised_off_cpu)


class TracedStep(NamedTuple):
    """An optimizer's update, as a program.

    Its inputs are the float arrays among the leaves of the state, the gradients and the
    parameters. Its outputs are the leaves of the new state, and then those of the updates.
    """

    program: Body
    #: Each input's position among all those leaves. The state's come first.
    input_positions: list[int]
    state_structure: Any
    updates_structure: Any

    @property
    def state_size(self) -> int:
        return self.state_structure.num_leaves


def trace_step(update: Callable[..., Any], grads: Any, state: Any, params: Any) -> TracedStep:
    """Traces `update(grads, state, params)`, which must keep the shapes of the state."""
    structure: Any
    leaves, structure = jax.tree.flatten((state, grads, params))
    positions = [position for position, leaf in enumerate(leaves) if is_float_array(leaf)]

    def on_floats(*floats: Any) -> tuple[Any, Any]:
        given = dict(zip(positions, floats, strict=True))
        state, grads, params = structure.unflatten(
            given.get(position, leaf) for position, leaf in enumerate(leaves)
        )
        updates, new_state = update(grads, state, params)
        if _shapes(new_state) != _shapes(state):
            raise StateChangedShape("its state changes shape at this step")
        return new_state, updates

    jaxpr, results = jax.make_jaxpr(on_floats, return_shape=True)(*(leaves[i] for i in positions))
    return TracedStep(Body(jaxpr), positions, *map(jax.tree.structure, results))


class StateChangedShape(Exception):
    """The new state's leaves cannot be matched with the old ones by their positions."""


def _shapes(state: Any) -> list[tuple[Any, Any]]:
    return [(path, getattr(x, "shape", ())) for path, x in jax.tree.leaves_with_path(state)]


def run_in_little_memory(
    step: TracedStep,
    state: Sequence[StoredLeaf],
    grads_and_params: Sequence[Any],
    narrowing: Narrowing,
) -> tuple[Any, list[StoredLeaf]]:
    """Runs a step that has no side effects. Gives the updates, and the new state's leaves."""
    state = list(state)

    def read_input(view: Callable[[Any], Any], index: int) -> Any:
        position = step.input_positions[index]
        if position >= len(state):
            return at_least_float32(view(grads_and_params[position - len(state)]))
        leaf = jax.tree.map(view, state[position])
        is_narrow = leaf.scales or position in narrowing.parameter_of
        return widened(leaf, narrowing.format) if is_narrow else leaf.elements

    shared: dict[int, list[Any]] = {}
    for_scales = Replay(step.program, functools.partial(read_input, lambda x: x), shared)
    for_values = Replay(step.program, functools.partial(read_input, _disguised), shared)

    stored: dict[int, StoredLeaf] = {}
    last_turn: list[int] = []
    for turn in _grouped_by_parameter(narrowing.parameter_of):
        if last_turn:
            # This turn's old scales wait for the last turn's new elements.
            finished, waiting = _ready_together(
                ({i: stored[i].elements for i in last_turn}, {i: state[i].scales for i in turn})
            )
            for position, elements in finished.items():
                stored[position] = stored[position]._replace(elements=elements)
            for position, scales in waiting.items():
                state[position] = state[position]._replace(scales=scales)
        for position in turn:
            scales = narrowing.scales_for(for_scales.output(position))
            stored[position] = narrowing.rounded(position, for_values.output(position), scales)
        last_turn = turn

    new_state = [
        stored[position] if position in stored else StoredLeaf(for_values.output(position), {})
        for position in range(len(state))
    ]
    updates = map(for_values.output, range(len(state), len(step.program.jaxpr.outvars)))
    return step.updates_structure.unflatten(updates), new_state


def _grouped_by_parameter(parameter_of: Mapping[int, int]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for position, parameter in parameter_of.items():
        groups.setdefault(parameter, []).append(position)
    return list(groups.values())
