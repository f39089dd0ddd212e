"""What a pass has to say, and what it may say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node

#: The scope of a product that a pass has changed, and that a later pass may change again. A
#: `custom_jvp` there is only for that product, so whoever replaces the product drops the rule.
REPLACEABLE_SCOPE = "jaxcast.replaceable"


class Carried:
    """A pytree that a pass keeps in place of one of the program's arrays.

    It goes through calls, loops and branches as it is. Where the two ends of a loop or the arms of
    a branch disagree about its structure, it becomes the array again.
    """

    def array(self) -> Array:
        """The array that it stands for."""
        raise NotImplementedError

    def row(self, index: Array) -> Any:
        """What one iteration of a `scan` gets of it."""
        raise NotImplementedError

    def restacked(self, stacks: Sequence[Any], index: Array) -> Carried | None:
        """If this is row `index` of one of a `scan`'s stacks, all such rows, with no copy."""
        return None

    def sharded_as(self, sharding: Any) -> Any:
        """What passes into or out of a `jit` that names this sharding for the array."""
        return jaxprs.sharded_as(self.array(), sharding)

    def entering_shards(self, spec: Any, mesh: Any) -> tuple[Any, Any]:
        """What to give a `shard_map` that splits the array by `spec`, and how to split that."""
        return self, spec

    def leaving_body(self) -> Any:
        """What to give back from a `shard_map`, or as one row of a `scan`'s result."""
        return self


def as_array(value: Any) -> Any:
    return value.array() if isinstance(value, Carried) else value


def as_arrays(values: Sequence[Any]) -> list[Any]:
    return [as_array(value) for value in values]


class Pass:
    """Says what to do with an equation. The rewriter does the rest.

    A pass may also have a state, a pytree of small arrays, which goes through the program in the
    order in which it runs.
    """

    #: Whether it also looks inside jaxcast's own calls.
    enters_own_calls = False
    #: Whether its result may be differentiated. If not, the rules of custom derivatives are moot.
    is_differentiable = True
    #: Whether it also changes the part of a custom rule that computes the derivative.
    changes_derivatives = False
    #: Whether to call `at_iteration`.
    counts_iterations = False

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        """The nodes to `rewrite`, at any depth. It warns of any that it has to leave.

        `body` is the whole program, or else a rule of the custom derivative `outer`. The first
        inputs of such a rule are `outer`'s operands, unless it is a backward rule.
        """
        raise NotImplementedError

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        """The results of a planned node, or of one with a `Carried` operand, and the next state."""
        raise NotImplementedError

    def looks_in_rules(self, node: Node) -> bool:
        """Whether to plan a custom derivative's rules, although its function needs no change."""
        return False

    def opens(self, node: Node) -> bool:
        """Whether to build a node with bodies anew, even if nothing in them is planned.

        A sealed node may be opened if it has a `main` body, which then takes its place.
        """
        return False

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        """The program's constants, its inputs and the first state. `extra` is such as a key."""
        return constants, inputs, ()

    def finish(self, results: list[Any], state: Any) -> Any:
        """What the pass has found, as a pytree."""
        return None

    def deliver(self, results: list[Any]) -> list[Any]:
        """The program's results, as the caller is to get them."""
        return results

    def carry(self, value: Any, node: Node) -> Any:
        """The form in which a value enters a loop's carry or leaves a branch."""
        return value

    def loop_step(self, node: Node, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the rewritten step of a `scan`."""
        return step

    def at_iteration(self, node: Node, index: Array | None, state: Any) -> Any:
        """The state at the start of a loop's iteration. Only a `scan` has an `index`."""
        return state

    def fork(self, state: Any, axes: tuple[Any, ...]) -> Any:
        """The state with which each shard of a `shard_map` over `axes` starts."""
        return state

    def join(self, state: Any, shards: Any) -> Any:
        """The state after a `shard_map`, given those of the shards along a leading axis."""
        return state
