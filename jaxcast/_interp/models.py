"""A function as a pytree of whatever it is bound to, so that a model is an argument."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcast._cast.operands import is_array, is_real_float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class _Bound:
    """A method, or a `functools.partial`."""

    fn: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*self.args, *args, **self.keywords | kwargs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class _UnderPass:
    fn: Any
    run: Callable[..., Any]
    key: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.fn, self.key, args, kwargs)


def under_pass(fn: Callable[..., Any], run: Callable[..., Any], key: Any) -> Callable[..., Any]:
    """A plain function that calls `run(fn, key, args, kwargs)`, and that `as_pytree` can open."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return run(fn, key, args, kwargs)

    call.jaxcast_parts = fn, run, key  # type: ignore[attr-defined]
    return call


def as_pytree(fn: Any) -> Any:
    """The same function. Its first leaf is the innermost function, unless that is a model."""
    if isinstance(fn, functools.partial):
        return _Bound(as_pytree(fn.func), fn.args, fn.keywords)
    if not inspect.isfunction(fn):
        is_method = hasattr(fn, "__func__") and hasattr(fn, "__self__")  # Equinox has its own kind.
        return _Bound(fn.__func__, (fn.__self__,), {}) if is_method else fn
    # Someone else's `functools.wraps` copies the attribute, but then `__wrapped__` differs.
    parts = getattr(fn, "jaxcast_parts", None)
    if parts and parts[0] is fn.__wrapped__:  # type: ignore[attr-defined]
        return _UnderPass(as_pytree(parts[0]), *parts[1:])
    return fn


def checked_argnums(argnums: Any) -> tuple[int, ...] | None:
    if argnums is None:
        return None
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not numbers or not all(type(number) is int for number in numbers):
        raise TypeError(
            f"argnums is {argnums!r}. Give the position of the argument that holds the weights, "
            "or a tuple of positions, such as argnums=(0, 1)."
        )
    return numbers


def weight_paths(fn: Any, args: Sequence[Any], argnums: tuple[int, ...] | None) -> dict[int, str]:
    """The key path of each weight as text, by the `id` of its array. `fn` is `as_pytree`'s."""
    if argnums is None:
        weights = _default_weights(fn, args, {})
    elif not all(-len(args) <= number < len(args) for number in argnums):
        raise ValueError(
            f"argnums is {argnums}, but the call has {len(args)} positional arguments. Pass the "
            "weights by position."
        )
    else:
        weights = args[argnums[0]] if len(argnums) == 1 else {i: args[i] for i in argnums}
    return {id(leaf): path or "." for path, leaf in _leaves_with_paths(weights)}


def places_in_call(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, str]:
    """Where each leaf lies as text, by its `id`."""
    parts = {"fn": fn, "args": args, "kwargs": kwargs}.items()
    return {id(leaf): name + path for name, it in parts for path, leaf in _leaves_with_paths(it)}


def _leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """Last first, so that in a dict a leaf that lies in several places has its first path."""
    leaves = reversed(jax.tree.leaves_with_path(tree))
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in leaves]


def _default_weights(fn: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The model if it holds floats, or else its first argument, bound or not, that does."""
    if isinstance(fn, _UnderPass):
        return _default_weights(fn.fn, args, keywords)
    if isinstance(fn, _Bound):
        bound = [arg for arg in fn.args if _holds_floats(arg)]
        return _default_weights(fn.fn, [*bound, *args], fn.keywords | keywords)
    if _holds_floats(fn):
        return fn
    # A keyword is more often a batch. Beside a lone array, though, a tree of floats is the model.
    trees = (tree for tree in keywords.values() if _holds_floats(tree) and not is_array(tree))
    first = args[0] if args else None
    return next(trees, first) if first is None or is_array(first) else first


def _holds_floats(tree: Any) -> bool:
    return any(is_array(leaf) and is_real_float(leaf.dtype) for leaf in jax.tree.leaves(tree))
