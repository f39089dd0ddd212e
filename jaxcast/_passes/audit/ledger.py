"""The pass of `audit` that counts what each cast loses, on the device."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcast import _jax
from jaxcast._bits.decode import Fields
from jaxcast._bits.lanes import select, unsigned
from jaxcast._cast import primitive
from jaxcast._cast.operands import Operand, parts
from jaxcast._cast.request import Request
from jaxcast._diagnostics.cast_stats import CastStats
from jaxcast._diagnostics.operations import RoundingOperation, rounding_operation
from jaxcast._formats.formats import FORMATS, Float, Format, format_of
from jaxcast._formats.modes import resolve
from jaxcast._interp.choosing import sealed_around, warn
from jaxcast._interp.driver import Input
from jaxcast._interp.measuring import has_nonfinite, measured
from jaxcast._interp.rewriter.passes import Pass
from jaxcast._interp.sites import Site, site_of, source_of
from jaxcast._interp.values import Static
from jaxcast._jaxprs.nodes import Body, Node
from jaxcast._passes.audit.report import Entry
from jaxcast._passes.casts import can_lose, is_replaceable_cast, obstacle_to_cast
from jaxcast._scaled.blocks import largest

#: A count is two int32 limbs, of which the lower has this many bits.
_LIMB = 20
_LOW_BITS = 2**_LIMB - 1


class _Totals(NamedTuple):
    """The pass's state, with a row for each entry."""

    #: Those of `CastStats`, as lower and upper limbs.
    counts: Array
    #: Codes: the largest finite magnitude, and the complement of the smallest above 0.
    extremes: Array


class _Heading(NamedTuple):
    """What casts must have in common to be added up in one entry."""

    site: Site
    from_dtype: Any
    to_dtype: Any
    target: Format
    is_scaled: bool


class Counted(NamedTuple):
    """What the pass finds."""

    totals: _Totals
    headings: Static
    #: The operations whose casts could not be counted, as text.
    unseen: Static
    result_is_finite: Array
    #: What the program's Refs held at its start, from which a search for NaN can run it again.
    refs_before: list[Array]

    def entries(self) -> list[Entry]:
        limbs = np.asarray(self.totals.counts).astype(np.int64)
        counts = limbs[..., 0] + (limbs[..., 1] << _LIMB)
        codes = np.array(self.totals.extremes)
        codes[:, 1] = -codes[:, 1]
        extremes = codes.view(f"f{codes.itemsize}").tolist()
        return list(map(_entry, self.headings.value, counts, extremes))


def _entry(heading: _Heading, counts: np.ndarray, extremes: list[float]) -> Entry:
    stats, (amax, least), site = CastStats(*counts), extremes, heading.site
    is_lost = (stats.overflow or stats.underflow) and not heading.is_scaled
    rescale = _rescale(heading.target, least, amax) if is_lost else None
    dtypes = heading.from_dtype, heading.to_dtype
    return Entry(site.source, *dtypes, stats, site.scope, site.backward, amax, rescale)


def _lossy_cast(node: Node) -> RoundingOperation | None:
    """JAX's own casts are counted by jaxcast's default modes."""
    cast = rounding_operation(node.eqn.primitive, node.eqn.params)
    if not node.is_own and is_replaceable_cast(node):
        dtype = node.params["new_dtype"]
        request = Request(dtype, resolve(format_of(dtype), None, None)[0], "saturate")
        cast = rounding_operation(primitive.astype_p, request.params())
    if cast is None or cast.is_scaled:
        return cast
    source = Operand(node.operand_types[0], cast.words_of).dtype
    return cast if can_lose(format_of(source), cast.target) else None


def _heading(node: Node, cast: RoundingOperation) -> _Heading:
    to_dtype = node.result_types[0].dtype
    if to_dtype.kind != "c":
        to_dtype = _dtype_or_name(cast.target)
    from_dtype = Operand(node.operand_types[0], cast.words_of).dtype
    site = site_of(node)
    line = Site(site.source, site.scope, backward=site.backward)  # Casts of any shape share a row.
    return _Heading(line, from_dtype, to_dtype, cast.target, cast.is_scaled)


def _dtype_or_name(format: Format) -> Any:
    return np.dtype(format.name) if format.name in FORMATS else format.name


class Ledger(Pass):
    enters_own_calls = True
    is_differentiable = False

    def __init__(self, _: list[Input]) -> None:
        self._rows: dict[_Heading, int] = {}
        self._casts: dict[Node, tuple[RoundingOperation, int]] = {}
        self._unseen: dict[str, None] = {}
        self._float = jax.dtypes.canonicalize_dtype(float)

    def plan(self, body: Body, outer: Node | None) -> set[Node]:
        for node in body.walk(into_own=True):
            cast, sealed = _lossy_cast(node), sealed_around(node)
            if cast and sealed:
                self._cannot_see(sealed, "its body cannot be changed.")
            elif cast:
                row = self._rows.setdefault(_heading(node, cast), len(self._rows))
                self._casts[node] = cast, row
            elif reason := obstacle_to_cast(node):
                self._cannot_see(node, reason)
            elif node.may_hide_work:
                self._cannot_see(node, "its code cannot be read.")
        return set(self._casts)

    def _cannot_see(self, node: Node, reason: str) -> None:
        place = f"{node.name} at {source_of(node)}"
        if not node.is_own and place not in self._unseen:
            self._unseen[place] = None
            warn(f"audit does not count the casts of the {place}: {reason}")

    def start(self, constants: list[Any], inputs: list[Any], extra: Any) -> tuple[Any, Any, Any]:
        self._refs_before = [x[...] for x in (*constants, *inputs) if isinstance(x, jax.Ref)]
        rows, code = len(self._rows), f"uint{8 * self._float.itemsize}"
        totals = _Totals(jnp.zeros((rows, 5, 2), np.int32), jnp.zeros((rows, 2), code))
        return constants, inputs, totals

    def rewrite(self, node: Node, operands: list[Any], state: _Totals) -> tuple[list[Any], Any]:
        cast, row = self._casts[node]
        x, *rest = operands
        if x.dtype.kind == "c" and node.result_types[0].dtype.kind not in "cb":
            x = lax.real(x)  # JAX's own cast drops the imaginary part.
        limbs, extremes = measured(functools.partial(self._measure, cast), x, *rest)
        counts = _with_carries(state.counts[row] + limbs)
        extremes = jnp.maximum(state.extremes[row], extremes)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=row, axis=0)
        return node.bind(operands), _Totals(
            put(state.counts, counts), put(state.extremes, extremes)
        )

    def _measure(self, cast: RoundingOperation, x: Array, *rest: Array) -> tuple[Array, Array]:
        with jax.enable_x64(x.size >= 2**31 or _jax.x64_enabled()):
            stats = cast.count(jax.dtypes.canonicalize_dtype(int), x, *rest)
            counts = jnp.stack(list(vars(stats).values()))
            limbs = jnp.stack([counts & _LOW_BITS, counts >> _LIMB], axis=-1).astype(np.int32)
        return limbs, _extremes(x, cast.words_of, self._float)

    def fork(self, state: _Totals, axes: tuple[Any, ...]) -> _Totals:
        return jax.tree.map(lambda x: _jax.varying_over(axes, jnp.zeros_like(x)), state)

    def join(self, state: _Totals, shards: _Totals) -> _Totals:
        counts = _with_carries(state.counts + shards.counts.sum(0, np.int32))
        return _Totals(counts, jnp.maximum(state.extremes, shards.extremes.max(0)))

    def finish(self, results: list[Any], state: _Totals) -> Counted:
        is_finite = ~has_nonfinite(results)
        headings, unseen = Static(tuple(self._rows)), Static(tuple(self._unseen))
        return Counted(state, headings, unseen, is_finite, self._refs_before)


def _extremes(x: Array, words_of: Any, dtype: np.dtype[Any]) -> Array:
    format, found = format_of(dtype), []
    assert isinstance(format, Float)
    if Operand(x, words_of).dtype.kind == "c":
        dtype = np.result_type(dtype, np.complex64)
    request = Request(
        dtype, "nearest_even", "saturate_keep_inf", backend="stablehlo", words_of=words_of
    )
    for part in parts(primitive.apply(request, x)):
        fields = Fields(unsigned(part), format)
        codes = select(fields.magnitude > format.max_code, 0, fields.magnitude)
        found.append(jnp.stack(largest([codes, -codes], range(codes.ndim))))
    return functools.reduce(jnp.maximum, found)


def _with_carries(counts: Array) -> Array:
    low, high = counts[..., 0], counts[..., 1]
    return jnp.stack([low & _LOW_BITS, high + (low >> _LIMB)], axis=-1)


def _rescale(target: Format, least: float, amax: float) -> float | None:
    """The power of two nearest to 1 that brings all within the normal range, or failing that as
    high as they go without leaving the smallest to underflow."""
    if not least:
        return None
    exponents = np.frexp([target.max, amax, least])[1].tolist()
    highest = exponents[0] - exponents[1]
    highest -= bool(np.ldexp(amax, highest) > target.max)
    lowest = target.step_exponent - exponents[2] + 1
    normal = lowest + getattr(target, "mantissa_bits", 0)
    if lowest > highest or lowest <= 0 <= highest:  # in the second case, size is not the trouble
        return None
    return float(np.ldexp(1.0, min(max(normal, 0), highest)))
