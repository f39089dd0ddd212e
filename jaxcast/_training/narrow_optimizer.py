"""Running an optimizer in float32 on state that is stored narrower."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcast import _jax
from jaxcast._formats.errors import outside_level
from jaxcast._formats.scaled import ScaledFormat, element_of
from jaxcast._jax import jaxprs
from jaxcast._training.divisors import find_divisors
from jaxcast._training.state import (
    Narrowing,
    StoredLeaf,
    at_least_float32,
    has_scales,
    mirrored_parameters,
    widened,
    with_unit_scales_if_zero,
)
from jaxcast._training.step import StateChangedShape, TracedStep, run_in_little_memory, trace_step
from jaxcast._trees.leaves import leaf_keys
from jaxcast._trees.picking import flags_of, is_float_array, is_true

#: What tracing raises when a function needs the values of its arrays.
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class StoredState(NamedTuple):
    structure: Any
    leaves: list[StoredLeaf]
    #: The raw key for the next step.
    key: Any


class NarrowOptimizer(NamedTuple):
    """An Optax optimizer, and how to store its state. It sees only float32 or wider."""

    inner: Any
    #: A float dtype, a `ScaledFormat`, or None to narrow nothing.
    format: Any
    mask: Callable[[Any], Any] | None

    def init(self, params: Any, key: Any) -> StoredState:
        params = _all_wide(params)
        state = self.inner.init(params)
        picked = self._picked(state, params)
        if not picked:
            self._warn_that_nothing_is_narrowed(state)
            return self._stored(state, picked, set(), key)
        try:
            divisors = find_divisors(trace_step(self.inner.update, params, state, params))
            kept = divisors.certain | divisors.possible
        except Exception:
            # Its update may need what only a real step has, such as a loss or a mesh axis. A real
            # fault is raised again at that step.
            kept = frozenset(picked)
        stored = self._stored(state, picked, kept, key)
        if isinstance(self.format, ScaledFormat):
            return stored
        leaves = [with_unit_scales_if_zero(it) if it.scales else it for it in stored.leaves]
        return stored._replace(leaves=leaves)

    def update(
        self, grads: Any, stored: StoredState, params: Any, extra: Mapping[str, Any]
    ) -> tuple[Any, StoredState]:
        """Gives the updates, and the new state. `stored.key` is for this step's rounding."""
        update = functools.partial(self.inner.update, **extra)
        state, picked = self._restored(stored, params)
        arguments = _all_wide(grads), state, _all_wide(params)
        step = _traced_or_warned(update, *arguments) if picked else None
        if step is None:
            updates, state = update(*arguments)
            picked = self._picked(state, params)
            return updates, self._stored(state, picked, picked.keys(), stored.key)

        kept = self._kept_from_zero(step, state, picked)
        narrow_arguments = jax.tree.leaves((grads, params))
        is_compiled = _jax.is_traced(*jax.tree.leaves(arguments))
        is_scaled = has_scales(self.format)
        if not (is_scaled and is_compiled) or jaxprs.has_side_effects(step.program.jaxpr):
            updates, state = update(*arguments)
            return updates, self._stored(state, picked, kept, stored.key)

        following, *keys = leaf_keys(stored.key, step.state_size + 1)
        narrowing = Narrowing(self.format, picked, kept, keys)
        updates, leaves = run_in_little_memory(step, stored.leaves, narrow_arguments, narrowing)
        return updates, StoredState(step.state_structure, leaves, following.key)

    def _picked(self, state: Any, params: Any) -> dict[int, int]:
        """The positions of the leaves to narrow, each with that of its parameter."""
        if self.format is None:
            return {}
        flags = jax.tree.leaves(flags_of(self.mask, state))
        mirrors = mirrored_parameters(state, params, self.format)
        return {leaf: parameter for leaf, parameter in mirrors.items() if is_true(flags[leaf])}

    def _restored(self, stored: StoredState, params: Any) -> tuple[Any, dict[int, int]]:
        """The state as the inner optimizer takes it, and which of its leaves are narrowed."""
        wide = [widened(leaf, self.format) for leaf in stored.leaves]
        picked = self._picked(stored.structure.unflatten(wide), params)
        leaves = [
            wide[position] if leaf.scales or position in picked else leaf.elements
            for position, leaf in enumerate(stored.leaves)
        ]
        return stored.structure.unflatten(leaves), picked

    def _stored(self, state: Any, picked: dict[int, int], kept: Set[int], key: Any) -> StoredState:
        leaves, structure = jax.tree.flatten(state)
        following, *keys = leaf_keys(key, len(leaves) + 1)
        narrowing = Narrowing(self.format, picked, kept, keys)
        leaves = [narrowing.stored(position, leaf) for position, leaf in enumerate(leaves)]
        return StoredState(structure, leaves, following.key)

    def _kept_from_zero(self, step: TracedStep, state: Any, picked: Mapping[int, int]) -> Set[int]:
        """The leaves that are divisors, or may be. Warns of any that it may store badly."""
        divisors = find_divisors(step)
        if unsure := divisors.possible & picked.keys():
            _warn(
                f"low_precision cannot see into {' or '.join(divisors.hidden_by)}, so cannot tell "
                f"whether the optimizer divides by {_paths(state, unsure)}. {_KEPT_TO_BE_SAFE}"
            )
        kept = divisors.certain | divisors.possible
        if _holds_no_negatives(self.format) and (signed := picked.keys() - kept):
            _warn(
                f"{self.format} stores every negative value as zero, and {_paths(state, signed)} "
                "may hold some. Choose signed elements or zero_point=True, or give a mask that "
                "picks only second moments."
            )
        return kept

    def _warn_that_nothing_is_narrowed(self, state: Any) -> None:
        leaves = enumerate(jax.tree.leaves(state))
        arrays = {position for position, leaf in leaves if is_float_array(leaf) and np.ndim(leaf)}
        if self.format is not None and arrays:
            _warn(
                f"low_precision narrows nothing, and leaves {_paths(state, arrays)} as it is. It "
                "narrows the leaves that have a parameter's path and shape, have as many axes as "
                "the format's blocks, and are picked by any mask. Change those, or drop state=."
            )


_KEPT_TO_BE_SAFE = (
    "To be safe, a value there that is not zero is never stored as zero. If it is a momentum, an "
    "idle weight will drift: leave it wide with mask=."
)


def _traced_or_warned(update: Callable[..., Any], *arguments: Any) -> TracedStep | None:
    try:
        return trace_step(update, *arguments)
    except StateChangedShape:
        reason = "changes the shape of its state"
    except _NEEDS_VALUES:
        reason = "cannot be traced"
    _warn(
        f"The optimizer {reason}, so low_precision cannot tell which parts of its state it divides "
        f"by. {_KEPT_TO_BE_SAFE}"
    )
    return None


def _all_wide(tree: Any) -> Any:
    return jax.tree.map(at_least_float32, tree)


def _holds_no_negatives(format: Any) -> bool:
    is_scaled = isinstance(format, ScaledFormat)
    return is_scaled and not element_of(format).signed and not format.zero_point


def _paths(state: Any, positions: Set[int]) -> str:
    """Names the first of some leaves, and counts the others."""
    path, _ = jax.tree.leaves_with_path(state)[min(positions)]
    others = f" (and {len(positions) - 1} more)" if len(positions) > 1 else ""
    return f"state{jax.tree_util.keystr(path)}{others}"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=outside_level())
