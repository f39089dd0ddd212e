"""`audit_rounding`: how many digits of a result are right, and which lines lost the rest."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxcast._formats.formats import FloatFormat
from jaxcast._interp.arguments import Arguments
from jaxcast._interp.choosing import check_function, warn
from jaxcast._interp.driver import Driver, Input
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.rewriter.program import rewrite
from jaxcast._interp.sites import source_of
from jaxcast._interp.values import MayChange, Static
from jaxcast._jax import jaxprs
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._passes.audit.audit import check_outermost
from jaxcast._passes.precision.dtypes import is_float_dtype, widened
from jaxcast._passes.precision.emulate import Arithmetic, Emulate
from jaxcast._passes.precision.rounding_report import (
    Line,
    RoundingReport,
    Verdict,
    error_of,
    on_the_host,
    text_at,
)
from jaxcast._passes.precision.survey import Role, Roles, is_float64_already
from jaxcast._passes.precision.widening import Flags, Widening

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_CALL = "audit_rounding"
_MANY_LINES = 100

_PROGRAMS: weakref.WeakKeyDictionary[Any, set[_Program]] = weakref.WeakKeyDictionary()


def audit_rounding(
    fn: Callable[_Args, _Result],
    format: DTypeLike | FloatFormat | None = None,
    /,
    *,
    tolerance: float | None = None,
) -> Callable[_Args, tuple[_Result, RoundingReport]]:
    """Wraps `fn` to return its result, and a report on the result's error and its causes.

    The reference is the same program in float64. The report has the `error`, the `errors` of each
    leaf, an entry with `source`, `text` and `error` for each line that rounds, worst first, and
    `keep_wide`: lines that, in float64, were measured to bring the error within `tolerance`.

    Args:
        fn: A function or a model. `audit_rounding` must be the outermost transformation.
        format: If given, the result is that of `emulate(fn, format)`.
        tolerance: The error that `keep_wide` must reach. By default, a hundredth of the error.

    Returns:
        A function of the same arguments, which gives the result and the report.

    >>> def function(x):
    ...     y = 1 + x
    ...     return jnp.log(y)
    >>> result, report = jaxcast.audit_rounding(function)(jnp.float32(1e-6))
    >>> print(f"{report.error:.3f}", report[0].text)
    0.046 y = 1 + x
    """
    check_function(_CALL, fn)
    arithmetic = None if format is None else Arithmetic.of(_CALL, format)
    if tolerance is not None and not (np.ndim(tolerance) == 0 and float(tolerance) >= 0):
        raise ValueError(f"tolerance is {tolerance!r}. Give a relative error, such as 1e-6.")

    @functools.wraps(fn, updated=())
    def audited(*args: _Args.args, **kwargs: _Args.kwargs) -> tuple[_Result, RoundingReport]:
        check_outermost(_CALL, (args, kwargs))
        arguments = Arguments(fn, args, kwargs)
        outputs, (found, given) = Driver(_Real, (arithmetic,)).computed(arguments)
        program = found.value.taken(arguments)
        check_outermost(_CALL, (outputs.arrays, given))
        result = outputs.delivered(arguments)
        for operation in program.unseen:
            warn(f"{_CALL} cannot widen {operation}, so the error leaves out what that loses.")
        # A bar that waits is drawn only after a run, and the first run of a long program compiles.
        delay = 0 if len(program.sources) > _MANY_LINES else 1
        runs = 1 + len(program.rounding)
        with tqdm(desc=_CALL, unit=" runs", total=runs, delay=delay, leave=False) as bar:
            return result, _report(program, given, result, outputs.arrays, tolerance, bar)

    return audited


class _Handover:
    """Takes a `_Program` out of a trace. JAX keeps this object long after the function is gone."""

    def __init__(self, program: _Program) -> None:
        self._strong: _Program | None = program
        self._weak = weakref.ref(program)

    def taken(self, arguments: Arguments) -> _Program:
        """From now on the program lasts as long as the function, if its trace is cached at all."""
        program = self._weak()
        assert program is not None
        with contextlib.suppress(MayChange):
            arguments.key()
            _PROGRAMS.setdefault(arguments.owner, set()).add(program)
        self._strong = None
        return program


class _Real(Pass):
    """Runs the function once, with its effects, and keeps what is needed to run it again."""

    is_differentiable = False

    def __init__(self, inputs: list[Input], arithmetic: Arithmetic | None) -> None:
        self._arithmetic = arithmetic
        self._emulate = Emulate(inputs, arithmetic, None) if arithmetic else None
        self.enters_own_calls = bool(self._emulate and self._emulate.enters_own_calls)

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        emulated = self._emulate.plan(body, outer) if self._emulate else set()
        self._program = _Program(Roles(body), self._arithmetic, emulated)
        return emulated

    def opens(self, node: Node) -> bool:
        return bool(self._emulate and self._emulate.opens(node))

    def rewrite(self, node: Node, operands: list[Any], state: Any) -> tuple[list[Any], Any]:
        assert self._emulate is not None
        return self._emulate.rewrite(node, operands, state)

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        self._given = [x[...] if isinstance(x, jax.Ref) else x for x in (*constants, *inputs)]
        return constants, inputs, None

    def finish(self, results: list[Any], state: Any) -> Any:
        return Static(_Handover(self._program)), self._given


class _Program:
    """The function's lines, and its float64 form."""

    def __init__(self, survey: Roles, arithmetic: Arithmetic | None, emulated: set[Node]) -> None:
        self.unseen = tuple(dict.fromkeys(survey.unseen))
        self.has_float64 = False
        places: dict[str, int] = {}
        lines: dict[Node, int] = {}
        #: The lines that round their results. The others, such as comparisons, only read theirs.
        self.rounding: set[int] = set()
        for node, role in survey.roles.items():
            if role in (Role.EFFECT, Role.NARROW, Role.MOVE):
                continue
            if is_float64_already(node) and node not in emulated and role is not Role.CAST:
                self.has_float64 |= role is not Role.EXACT
                continue
            lines[node] = line = places.setdefault(source_of(node), len(places))
            if role is not Role.EXACT:
                self.rounding.add(line)
        self.sources = list(places)
        rule = functools.partial(Widening, survey, lines, arithmetic, emulated)
        self._compiled = jax.jit(functools.partial(_switched, rule, survey.body))

    def run(self, given: list[Any], lines: Collection[int], operands_too: bool) -> list[Any]:
        """The results, when only these lines round."""
        mask = np.zeros(len(self.sources), bool)
        mask[list(lines)] = True
        with jax.enable_x64(True):
            return self._compiled(Flags(mask, mask & operands_too), given)


def _switched(rule: Callable[[], Widening], body: Body, flags: Flags, given: list[Any]) -> Any:
    """The program in float64. `given` is its constants and inputs, with a value for each Ref."""
    variables, count = [*body.jaxpr.constvars, *body.jaxpr.invars], len(body.constants)
    given = [
        jax.new_ref(widened(x)) if jaxprs.is_ref_type(var.aval) else x
        for x, var in zip(given, variables, strict=True)
    ]
    return rewrite(rule(), body, given[count:], (flags, given[:count]))[0]


def _report(
    program: _Program, given: list[Any], result: Any, outputs: list[Any], tolerance: Any, bar: Any
) -> RoundingReport:
    """`outputs` has the computed leaves of `result`, and whatever else the function changed."""
    in_result = set(map(id, jax.tree.leaves(result)))
    places = [i for i, x in enumerate(outputs) if id(x) in in_result]
    floats = [i for i in places if is_float_dtype(outputs[i].dtype)]
    exact = program.run(given, (), False)
    bar.update()
    reference = {i: on_the_host(exact[i]) for i in places}
    by_id = {id(outputs[i]): error_of(on_the_host(outputs[i]), reference[i]) for i in places}
    error = max((by_id[id(outputs[i])] for i in floats), default=0.0)

    def measure(lines: Collection[int], operands_too: bool) -> float:
        results = program.run(given, lines, operands_too)
        bar.update()
        return max((error_of(on_the_host(results[i]), reference[i]) for i in floats), default=0)

    alone = {line: measure([line], False) for line in sorted(program.rounding)}
    bar.total = None  # The length of the search is not known.
    target = _default_tolerance(error) if tolerance is None else float(tolerance)
    harmless_first = sorted(range(len(program.sources)), key=lambda it: alone.get(it, 0))
    narrow = set(harmless_first)
    if error > target:
        narrow = _most_lines(harmless_first, lambda lines: measure(lines, True) <= target)

    keep_wide = {source for line, source in enumerate(program.sources) if line not in narrow}
    lines = [Line(program.sources[i], it, text_at(program.sources[i])) for i, it in alone.items()]
    lines.sort(key=lambda line: -line.error)
    errors = jax.tree.map(lambda leaf: by_id.get(id(leaf), 0.0), result)
    verdict = Verdict(
        errors=[(outputs[i].dtype, by_id[id(outputs[i])]) for i in floats],
        integers_differ=any(by_id[id(outputs[i])] for i in places if i not in floats),
        is_finite=all(np.isfinite(reference[i]).all() for i in floats),
        has_float64=program.has_float64,
        was_given_a_tolerance=tolerance is not None,
    )
    return RoundingReport(error, errors, keep_wide, target, program.unseen, lines, verdict)


def _default_tolerance(error: float) -> float:
    """A hundredth of infinity would ask for nothing, so that case asks for two digits."""
    return (error if math.isfinite(error) else 1) / 100


def _most_lines(lines: Sequence[int], is_good: Callable[[set[int]], bool]) -> set[int]:
    """A set of lines that may all round, to which no other can be added.

    Errors do not add up, so each step is measured. It tries many lines at once, and halves a group
    that fails. A later line's error may cancel an earlier one's, so it goes on until none joins.
    """
    chosen: set[int] = set()

    def add(group: Sequence[int]) -> None:
        if is_good(chosen.union(group)):
            chosen.update(group)
        elif len(group) > 1:
            add(group[: len(group) // 2])
            add(group[len(group) // 2 :])

    add(lines)
    count = 0
    while count < len(chosen):
        count = len(chosen)
        for line in [it for it in lines if it not in chosen]:
            add([line])
    return chosen
