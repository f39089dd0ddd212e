"""The pass of `audit` that counts what each cast loses, on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxcast import _compat
from jaxcast._bits.decode import Fields
from jaxcast._bits.lanes import select, unsigned
from jaxcast._cast import primitive
from jaxcast._cast.operands import Operand, parts
from jaxcast._cast.request import Request
from jaxcast._diagnostics.operations import rounding_operation
from jaxcast._diagnostics.stats import CastStats, count_losses
from jaxcast._formats.formats import FORMATS, Float, Format, format_of, holds
from jaxcast._formats.modes import keeps_specials, resolve
from jaxcast._scaled.blocks import largest
from jaxcast._scaled.stages import stage_p
from jaxcast._transform.harden import is_plain_cast
from jaxcast._transform.report import Entry
from jaxcast._transform.rewrite import Pass, Value, as_array, bind, operand_types
from jaxcast._transform.sites import Site

#: A count is two int32 limbs, of which the lower has this many bits.
_LIMB = 20


class Totals(NamedTuple):
    """A row for each entry."""

    #: Those of `CastStats`, as lower and upper limbs.
    counts: Array
    #: Codes: the largest finite magnitude, and the complement of the smallest above 0.
    extremes: Array


class _Cast(NamedTuple):
    from_dtype: Any
    target: Format
    words_of: Any
    count_with: Callable[..., CastStats]


def _lossy_cast(eqn: JaxprEqn) -> _Cast | None:
    x: Any = eqn.invars[0].aval if eqn.invars else None
    if (operation := rounding_operation(eqn.primitive, eqn.params)) and operation.is_scaled:
        return _Cast(x.dtype, operation.target, None, operation.count)
    if eqn.primitive is primitive.astype_p:
        request = Request(**eqn.params)
    elif is_plain_cast(eqn):
        dtype = eqn.params["new_dtype"]
        request = Request(dtype, resolve(format_of(dtype), None, None)[0], "saturate")
    else:
        return None
    from_dtype, target = Operand(x, request.words_of).dtype, request.target
    if holds(target, format_of(from_dtype)) and keeps_specials(target, format_of(from_dtype)):
        return None

    def count(counter: Any, x: Array, *noise: Array) -> CastStats:
        if x.dtype.kind == "c" and request.dtype.kind not in "cb":
            x = lax.real(x)  # as JAX's own cast does
        return count_losses(request.measure, counter, x, *noise)

    return _Cast(from_dtype, target, request.words_of, count)


def _float_dtype(kind: type = float) -> np.dtype[Any]:
    return jax.dtypes.canonicalize_dtype(kind)


def _extremes(x: Array, cast: _Cast) -> Array:
    dtype = _float_dtype(complex if cast.from_dtype.kind == "c" else float)
    request = Request(
        dtype, "nearest_even", "saturate_keep_inf", backend="stablehlo", words_of=cast.words_of
    )
    format, found = format_of(dtype), []
    assert isinstance(format, Float)
    for part in parts(primitive.apply(request, x)):
        fields = Fields(unsigned(part), format)
        codes = select(fields.magnitude > format.max_code, 0, fields.magnitude)
        found.append(jnp.stack(largest([codes, -codes], range(codes.ndim))))
    return functools.reduce(jnp.maximum, found)


def _carried(counts: Array) -> Array:
    low, high = counts[..., 0], counts[..., 1]
    return jnp.stack([low & (1 << _LIMB) - 1, high + (low >> _LIMB)], axis=-1)


class Ledger(Pass):
    """The state is `Totals`."""

    def __init__(self) -> None:
        self.rows: dict[tuple[Any, ...], int] = {}
        self.unseen: list[str] = []

    def start(self, capacity: int) -> Totals:
        code = f"uint{format_of(_float_dtype()).bits}"
        return Totals(jnp.zeros((capacity, 5, 2), np.int32), jnp.zeros((capacity, 2), code))

    def wants(self, eqn: JaxprEqn) -> bool:
        return _lossy_cast(eqn) is not None

    def cannot_enter(self, site: Site, inside: list[Site]) -> None:
        if not all(it.is_internal for it in inside):
            self.unseen.append(f"{site.eqn.primitive.name} at {site.source}")

    def fork(self, state: Totals, axes: tuple[Any, ...]) -> Totals:
        return jax.tree.map(lambda x: _compat.varying_over(axes, jnp.zeros_like(x)), state)

    def join(self, state: Totals, shards: Totals) -> Totals:
        counts = _carried(state.counts + shards.counts.sum(0, np.int32))
        return Totals(counts, jnp.maximum(state.extremes, shards.extremes.max(0)))

    def rewrite(self, site: Site, inputs: list[Value], state: Totals) -> tuple[list[Any], Any]:
        eqn, cast = site.eqn, _lossy_cast(site.eqn)
        if cast is None or (is_plain_cast(eqn) and site.is_internal):
            return bind(eqn, inputs), state
        result: Any = eqn.outvars[0].aval
        name = result.dtype.name if result.dtype.kind == "c" else cast.target.name
        to_dtype = np.dtype(name) if name in FORMATS or result.dtype.kind == "c" else name
        is_scaled = eqn.primitive is stage_p
        key = (
            site.source,
            cast.from_dtype,
            to_dtype,
            site.scope,
            site.backward,
            cast.target,
            is_scaled,
        )
        row = self.rows.setdefault(key, len(self.rows))

        x, *rest = map(as_array, inputs, operand_types(eqn))
        with jax.enable_x64(x.size >= 2**31 or _float_dtype() == np.float64):
            counts = jnp.stack(jax.tree.leaves(cast.count_with(_float_dtype(int), x, *rest)))
            limbs = jnp.stack([counts & (1 << _LIMB) - 1, counts >> _LIMB], axis=-1).astype(
                np.int32
            )
        totals = (
            _carried(state.counts[row] + limbs),
            jnp.maximum(state.extremes[row], _extremes(x, cast)),
        )
        rows = (
            lax.dynamic_update_index_in_dim(*pair, row, 0)
            for pair in zip(state, totals, strict=True)
        )
        return bind(eqn, inputs), Totals(*rows)


def entries(rows: tuple[tuple[Any, ...], ...], totals: Totals) -> list[Entry]:
    limbs, codes = np.asarray(totals.counts).astype(np.int64), np.array(totals.extremes)
    codes[:, 1] = -codes[:, 1]
    ends = codes.view(f"f{codes.itemsize}").tolist()
    found = []
    for i, (source, from_dtype, to_dtype, scope, backward, target, is_scaled) in enumerate(rows):
        stats, (amax, least) = CastStats(*(limbs[i, :, 0] + (limbs[i, :, 1] << _LIMB))), ends[i]
        is_lost = (stats.overflow or stats.underflow) and not is_scaled
        rescale = _rescale(target, least, amax) if is_lost else None
        found.append(Entry(source, from_dtype, to_dtype, stats, scope, backward, amax, rescale))
    return found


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
