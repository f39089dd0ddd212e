"""The one way in which every pass is traced, cached and run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxcast import _jax
from jaxcast._cast.operands import is_array, is_real_float
from jaxcast._interp.driver import sharing
from jaxcast._interp.driver.tracing import Call, Trace, Tracer
from jaxcast._interp.rewriter.passes import Pass, as_arrays
from jaxcast._interp.rewriter.rewriter import Rewriter
from jaxcast._jaxprs.nodes import Body
from jaxcast._scaled.quantized import Quantized


class Input(NamedTuple):
    """What a pass is told of one of the program's inputs."""

    #: Its key path as text, if it lies in the first argument.
    path: str | None
    is_quantized: bool


MakePass = Callable[[list[Input]], Pass]


class Driver:
    """Traces one function, for passes to run over.

    Args:
        follows_weights: Whether the floats of the first argument must always be traced.
        takes_quantized: Whether the function sees each `Quantized` argument as a dense array.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        follows_weights: bool = False,
        takes_quantized: bool = False,
    ) -> None:
        self._tracer, self._follows_weights = Tracer(fn), follows_weights
        self._is_leaf = _is_quantized if takes_quantized else None

    def trace(self, args: Any, kwargs: Any) -> TracedCall:
        call = Call(args, kwargs, self._is_leaf)
        first = jax.tree.leaves(args[:1], self._is_leaf) if self._follows_weights else []
        weights = {i for i, x in enumerate(first) if is_array(x) and is_real_float(x.dtype)}
        return TracedCall(call, self._tracer.trace(call, weights))


def _is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


class TracedCall:
    def __init__(self, call: Call, trace: Trace) -> None:
        self._call, self._trace = call, trace
        self._inputs = [call.leaves[place] for place in trace.places]

    @property
    def has_refs(self) -> bool:
        return any(isinstance(x, jax.Ref) for x in (*self._trace.jaxpr.consts, *self._inputs))

    def run(self, make_pass: MakePass, extra: Any = None) -> tuple[Any, Any]:
        """The function's result under a pass, and what the pass found."""
        trace = self._trace
        if make_pass not in trace.programs:
            paths = self._call.paths_in_first_argument()
            paths_of_inputs = [paths.get(place) for place in trace.places]
            trace.programs[make_pass] = _Program(trace.jaxpr, paths_of_inputs, make_pass)
        outputs, found = trace.programs[make_pass](self._inputs, extra)
        return trace.result(outputs, self._call.leaves), found


def rewritten(
    fn: Callable[..., Any], make_pass: MakePass, extra: Any = None, **options: Any
) -> Callable[..., Any]:
    """`fn` under a pass that only changes it. `options` are those of `Driver`."""
    driver = Driver(fn, **options)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return driver.trace(args, kwargs).run(make_pass, extra)[0]

    return call


class _Program:
    """One pass over one trace."""

    def __init__(self, jaxpr: Any, paths: list[str | None], make_pass: MakePass) -> None:
        self._constants = list(jaxpr.consts)

        def program(constants: list[Any], inputs: list[Any], extra: Any) -> Any:
            rule, body = make_pass(list(map(Input, paths, map(_is_quantized, inputs)))), Body(jaxpr)
            rewriter = Rewriter(rule, body)
            constants, inputs, state = rule.start(constants, inputs, extra)
            results, state = rewriter.run(body, inputs, state, constants)
            return as_arrays(results), rule.finish(results, rewriter.on_this_mesh(state))

        self._program, self._transformable = program, jax.jit(program)
        self._shared: dict[Any, Any] = {}

    def __call__(self, inputs: list[Any], extra: Any) -> Any:
        arguments = self._constants, inputs, extra
        leaves, structure = jax.tree.flatten(arguments)
        if _jax.is_traced(*leaves):
            return self._transformable(*arguments)
        # A `Quantized` is traced as its dense array, so the trace says nothing of its parts.
        key = structure, tuple(map(jax.typeof, leaves))
        if key not in self._shared:
            jaxpr, shapes = jax.make_jaxpr(self._program, return_shape=True)(*arguments)
            self._shared[key] = sharing.compiled(jaxpr), jax.tree.structure(shapes)
        function, layout = self._shared[key]
        return jax.tree.unflatten(layout, function(*leaves))
