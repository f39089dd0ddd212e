"""`quantize_weights`: its arguments, and its report."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcast import _jax
from jaxcast._formats.formats import format_of
from jaxcast._formats.modes import check_name
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import NAMED, ScaledFormat, storable
from jaxcast._interp.choosing import Where, check_function
from jaxcast._interp.sites import Site
from jaxcast._interp.values import is_quantized
from jaxcast._passes.calibrate import calibration
from jaxcast._passes.calibrate.model import Model, taken_apart
from jaxcast._passes.calibrate.report import WeightEntry, WeightReport
from jaxcast._passes.calibrate.survey import FormatAt, Survey, Target
from jaxcast._trees.picking import is_float_array

_Params = TypeVar("_Params")

SHORT_NAMES = {
    "int8": ScaledFormat("int8", -1),
    "fp8": ScaledFormat("float8_e4m3fn", -1),
    "int4": ScaledFormat("int4", 32, scale="bfloat16", zero_point=True),
}


def quantize_weights(
    fn: Callable[[_Params, Any], Any],
    params: _Params,
    batches: Iterable[Any],
    format: str | ScaledFormat | Callable[[Site], str | ScaledFormat | None],
    /,
    *,
    calibrate: bool = True,
    where: Where | None = None,
) -> tuple[_Params, WeightReport]:
    """Quantizes a model's weights, which it finds with their axes by tracing the model.

    It runs the model on the batches, and chooses scales and elements so that the result of each
    product changes little on such inputs. Run the quantized model with `dequantizing(fn)`.

    Args:
        fn: The model, as `fn(params, batch)`.
        params: Any pytree. For Flax NNX or Equinox, the model itself. It is not changed.
        batches: Sample inputs, like those that the model will meet. They are read once.
        format: A scaled format, "int8", "fp8" or "int4". Or a function that gives one of those for
            each `Site`, or None to leave its weight as it is.
        calibrate: If False, each weight is rounded to nearest, as by `quantize`. The model does not
            run, and only the shapes of the first batch matter.
        where: A function that says of each `Site` whether to quantize its weight.

    Returns:
        A copy of `params` with `Quantized` weights, and a report that prints as a table. The report
        has an entry for each float leaf of two axes or more, worst first, with `weight`, `format`,
        `reason`, `note`, `bits`, `amax` and `error`.

    >>> layer = lambda params, x: x @ params["kernel"] + params["bias"]
    >>> rng = np.random.default_rng(0)
    >>> params = {"kernel": rng.standard_normal((64, 8), np.float32), "bias": jnp.ones((1, 8))}
    >>> batches = [rng.standard_normal((16, 64), np.float32) for _ in range(4)]
    >>> small, report = jaxcast.quantize_weights(layer, params, batches, "mxfp4")
    >>> small["kernel"]
    Quantized(mxfp4, shape=(64, 8), axis=-2, dtype=float32, 4.25 bits per value)
    >>> [(entry.weight, entry.reason) for entry in report]
    [("['kernel']", ''), ("['bias']", 'it is the weight of no product')]
    """
    check_function("quantize_weights", fn, where)
    if not isinstance(calibrate, bool | np.bool_):
        raise TypeError(f"calibrate must be True or False, not {calibrate!r}.")
    format_at = _checked_formats(format)
    samples = _read(batches, calibrate)
    if _jax.is_traced(*jax.tree.leaves((params, samples))):
        raise TypeError("quantize_weights cannot be traced. Call it outside jit, vmap and grad.")

    model = Model(fn, params)
    types = {leaf: _type_of(x) for leaf, x in _matrices(model).items() if not is_quantized(x)}
    survey = Survey(model.paths, types)
    _, layout, inputs = taken_apart(samples[0])
    jax.eval_shape(functools.partial(model.under, survey, layout), model.arrays, inputs, ())
    targets, reasons = survey.choose(format_at, where)
    if not targets:
        raise ValueError(_why_there_is_no_weight(model, reasons))

    if calibrate:
        outcomes = calibration.calibrated(model, list(types), targets, samples)
    else:
        outcomes = calibration.to_nearest(model, targets)
    arrays = list(model.arrays)
    entries = {leaf: _left(model, leaf, reasons) for leaf in _matrices(model)}
    for target, outcome in outcomes.items():
        arrays[target.leaf] = outcome.quantized
        entries[target.leaf] = _entry(target, outcome, entries[target.leaf].bits_before)
    return model.params_with(arrays), WeightReport(entries.values())


def _checked_format(format: Any) -> ScaledFormat:
    if isinstance(format, str):
        check_name("format", format, [*SHORT_NAMES, *NAMED])
        format = SHORT_NAMES.get(format, format)
    return storable(parse_scaled(format))


def _checked_formats(format: Any) -> FormatAt:
    if isinstance(format, type) or not callable(format):  # A dtype is callable too.
        checked = _checked_format(format)
        return lambda site: checked

    def format_at(site: Site) -> ScaledFormat | None:
        chosen = format(site)
        try:
            return None if chosen is None else _checked_format(chosen)
        except (TypeError, ValueError) as error:
            error.args = (f"At leaf {site.weight}: {error}",)
            raise

    return format_at


def _read(batches: Any, calibrate: bool) -> list[Any]:
    """The batches that are needed. Each pass over the layers goes through them again."""
    try:
        is_one_batch, iterator = isinstance(batches, Mapping | str), iter(batches)
    except TypeError:
        is_one_batch = True
    if is_one_batch:
        raise TypeError(
            f"batches must be an iterable of inputs, not {type(batches).__name__}. For one batch, "
            "write [batch]."
        )

    def kept(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            if calibrate:
                raise TypeError("batches holds shapes. Give arrays, or else calibrate=False.")
            return jnp.zeros(x.shape, x.dtype)
        return x.copy() if isinstance(x, np.ndarray) else x  # A loader may use its buffer again.

    needed = itertools.islice(iterator, None if calibrate else 1)
    samples = [jax.tree.map(kept, batch) for batch in needed]
    if not samples:
        raise ValueError("batches is empty. Give at least one batch, even with calibrate=False.")
    return samples


def _matrices(model: Model) -> dict[int, Any]:
    """The leaves that the report is about."""
    leaves = {leaf: model.arrays[leaf] for leaf in model.paths}
    floats = {leaf: x for leaf, x in leaves.items() if is_quantized(x) or is_float_array(x)}
    return {leaf: x for leaf, x in floats.items() if x.ndim >= 2 and math.prod(x.shape)}


def _type_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _why_there_is_no_weight(model: Model, reasons: Mapping[int, str]) -> str:
    examples = {reason: model.paths[leaf] for leaf, reason in reversed(list(reasons.items()))}
    found = "".join(f" {path} is left, since {reason}." for reason, path in examples.items())
    return (
        "quantize_weights found no weight to quantize. A weight is a dense float leaf of params, "
        f"of two axes or more, that fn(params, batch) multiplies by.{found}"
    )


def _bits(x: Any) -> float:
    return 8 * x.nbytes / math.prod(x.shape) if is_quantized(x) else format_of(x.dtype).bits


def _left(model: Model, leaf: int, reasons: Mapping[int, str]) -> WeightEntry:
    x = model.arrays[leaf]
    reason = "it is quantized already" if is_quantized(x) else reasons.get(leaf, "")
    return WeightEntry(model.paths[leaf], x.shape, None, _bits(x), _bits(x), reason)


def _entry(target: Target, outcome: calibration.Outcome, bits_before: float) -> WeightEntry:
    q, notes, amax, error = outcome.quantized, [target.note], None, None
    if outcome.norms is not None:
        amax, error = _figures(target, outcome.amax, outcome.norms)
        unfed, count = np.count_nonzero(outcome.amax == 0), target.axes.matrix_count
        if unfed:
            which = "it" if unfed == count else f"{unfed} of its {count} matrices"
            notes.append(f"{which} saw no input but zeros")
    note = "; ".join(filter(None, notes))
    return WeightEntry(target.path, q.shape, q.format, _bits(q), bits_before, "", note, amax, error)


def _figures(target: Target, amax: Any, norms: Any) -> list[Any]:
    """From those of each matrix, the amax and the error of each iteration of a `scan`."""
    axes = target.axes
    shape = *(axes.shape[axis] for axis in axes.apart), axes.groups
    within = tuple(i for i, axis in enumerate([*axes.apart, None]) if axis not in target.scanned)
    change, result = (np.square(x, dtype=float).reshape(shape).sum(within) for x in norms)
    with np.errstate(divide="ignore", invalid="ignore"):
        error = np.where(change == 0, 0, np.sqrt(change / result)).astype(np.float32)
    return [x if x.ndim else float(x) for x in (amax.reshape(shape).max(within), error)]
