"""`dequantizing` against the dense weights, on seeded random chains of moves and casts."""

import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from narrow_cases import drawn, values

import jaxcast
from jaxcast import ScaledFormat

FORMATS = [
    ScaledFormat("int8", -1),
    ScaledFormat("int8", 4, scale="float8_e8m0fnu"),
    ScaledFormat("int8"),
    ScaledFormat("uint4", 4, scale="float16", zero_point=True),
    ScaledFormat("int4", (2, 4)),
    ScaledFormat("float4_e2m1fn", 4, scale="float8_e4m3fn", tensor_scale=True),
]
#: Traced, so that nothing is known of them while tracing. Some are out of range.
INDICES = np.int32([1, 0, 2, -1, 3, 9, 1, -7])

# Each move takes a generator and a shape, and gives a function of the weights and the indices.


def _order(rng, count):
    return tuple(rng.sample(range(count), count))


def transpose(rng, shape):
    order = _order(rng, len(shape))
    return lambda w, _: lax.transpose(w, order)


def reshape(rng, shape):
    left, lengths = math.prod(shape), []
    for _ in range(rng.randrange(1, 4)):
        lengths.append(rng.choice([n for n in range(1, 17) if left % n == 0]))
        left //= lengths[-1]
    order = rng.choice([None, _order(rng, len(shape))])
    return lambda w, _: lax.reshape(w, (left, *lengths), order)


def broadcast(rng, shape):
    lengths = [rng.choice([1, 1, 1, 2]) for _ in range(len(shape) + rng.randrange(2))]
    places = _order(rng, len(lengths))[: len(shape)]
    for place, length in zip(places, shape, strict=True):
        lengths[place] = length
    return lambda w, _: lax.broadcast_in_dim(w, lengths, places)


def squeeze(rng, shape):
    axes = [axis for axis, length in enumerate(shape[:-1]) if length == 1 and rng.random() < 0.7]
    return lambda w, _: lax.squeeze(w, axes)


def _bounds(rng, length):
    start = rng.choice([0, length // 2, rng.randrange(length)])
    part = start, rng.choice([length, start + 1, rng.randint(start + 1, length)])
    return rng.choice([(0, length, 1), (0, length, 1), (*part, 1), (*part, 2)])


def static_slice(rng, shape):
    bounds = list(zip(*(_bounds(rng, length) for length in shape), strict=True))
    return lambda w, _: lax.slice(w, *bounds)


def split(rng, shape):
    axis, which = rng.randrange(len(shape)), rng.randrange(2)
    if len(shape) > 1 and (shape[axis] == 1 or rng.random() < 0.3):
        return lambda w, _: jnp.unstack(w, axis=axis)[-which]
    sizes = [shape[axis] // 2, shape[axis] - shape[axis] // 2] if shape[axis] > 1 else [1]
    return lambda w, _: lax.split(w, sizes, axis)[-which]


def dynamic_slice(rng, shape):
    count, first = rng.randrange(len(shape) + 1), rng.randrange(4)
    sizes = [rng.choice([1, rng.randint(1, n)]) for n in shape[:count]] + list(shape[count:])
    return lambda w, i: lax.dynamic_slice(w, [i[(first + n) % 8] for n in range(w.ndim)], sizes)


def take(rng, shape):
    axis, count = rng.choice([0, 0, rng.randrange(len(shape))]), rng.choice([(2,), (1,), (2, 2)])
    first, mode = rng.randrange(5), rng.choice(["clip", "wrap", "fill"])
    options = {"mode": mode, "fill_value": 3 if mode == "fill" and first % 2 else None}
    return lambda w, i: jnp.take(w, i[first:][: math.prod(count)].reshape(count), axis, **options)


def gather(rng, shape):
    """By any of the leading axes in any order, with the picked entries on any axis."""
    axes = _order(rng, rng.randrange(1, max(len(shape), 2)))
    collapsed = tuple(axis for axis in sorted(axes) if rng.random() < 0.7)
    sizes = [1 if axis in axes else length for axis, length in enumerate(shape)]
    rank = 1 + len(shape) - len(collapsed)
    picked = rng.choice([0, 0, rng.randrange(rank)])
    numbers = lax.GatherDimensionNumbers(
        tuple(axis for axis in range(rank) if axis != picked), collapsed, axes
    )
    options = rng.choice([{"mode": "clip"}, {"mode": "fill", "fill_value": -2}])
    return lambda w, i: lax.gather(w, jnp.resize(i, (2, len(axes))), numbers, sizes, **options)


def reverse(rng, shape):
    axis = rng.randrange(len(shape))
    return lambda w, _: lax.rev(w, [axis])


def cast(rng, shape):
    dtypes = rng.choices(["bfloat16", "float16", "float32", "float8_e5m2"], [4, 4, 4, 1], k=2)
    convert = rng.choice([jnp.astype, jaxcast.astype])
    return lambda w, _: functools.reduce(convert, dtypes, w)


def inside_a_body(rng, shape):
    is_looped = len(shape) > 1 and rng.random() < 0.5
    move = rng.choice([transpose, broadcast, cast, take])(rng, shape[is_looped:])
    if is_looped:
        backwards = rng.random() < 0.5
        return lambda w, i: lax.scan(lambda *it: (None, move(it[1], i)), None, w, None, backwards)[
            1
        ]
    either = lambda w, i: lax.cond(i[0] > 0, move, lambda w, i: move(w, i[::-1]), w, i)  # noqa: E731
    return rng.choice([jax.jit(move), jax.checkpoint(move), either])


MOVES = [transpose, reshape, broadcast, squeeze, static_slice, split, dynamic_slice, take, gather]
MOVES += [reverse, cast, cast, inside_a_body]


def product(rng, shape):
    """With any dimension numbers, on either side, and with few rows or many."""
    order, summed = _order(rng, len(shape)), rng.choice([1, 1, 2])
    axes = order[:summed], order[summed:][: rng.randrange(2)]
    lengths = [rng.choice([2, 9]), *(shape[axis] for group in axes for axis in group)]
    x = np.random.default_rng(0).integers(-2, 3, lengths)
    own = iter(range(1, x.ndim))
    numbers, side = [([next(own) for _ in group], group) for group in axes], rng.choice([1, -1])

    def multiply(w, _):
        operands = (x.astype(w.dtype if w.dtype.itemsize > 1 else "float32"), w)[::side]
        return lax.dot_general(*operands, [it[::side] for it in numbers], "highest", "float32")

    return multiply


def chain(seed):
    """A function, its `Quantized` and dense weights, and a description."""
    rng = random.Random(seed)
    shape = tuple(rng.choice([1, 2, 4, 4, 6, 8]) for _ in range(rng.choice([2, 3, 3])))
    format = rng.choice(FORMATS)
    q = drawn(format, shape, rng.choice([-1] if np.size(format.block) > 1 else [-1, -2]), seed)
    dtype = rng.choice(["float32", "float32", "bfloat16"])
    q, dense = (
        jaxcast.Quantized(**vars(q) | {"dtype": dtype}),
        jaxcast.reference.astype(values(q), dtype),
    )
    steps, names, w = [], [f"seed {seed}: {q}"], jax.ShapeDtypeStruct(shape, dtype)
    for move in rng.choices(MOVES, k=rng.randint(1, 4)):
        steps.append(move(rng, w.shape))
        w = jax.eval_shape(steps[-1], w, INDICES)
        names.append(f"{move.__name__} to {w.dtype}{list(w.shape)}")
    multiply = product(rng, w.shape)

    def function(w, indices):
        for step in steps:
            w = step(w, indices)
        return lax.convert_element_type(w, "float32") * 1, multiply(w, indices)

    return function, q, dense, ", ".join(names)


@pytest.mark.parametrize(
    "first", [0, 6, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(12, 60, 6))]
)
def test_chains(first):
    functions, quantized, dense, names = zip(*map(chain, range(first, first + 6)), strict=True)

    def run(weights, indices):
        return [function(w, indices) for function, w in zip(functions, weights, strict=True)]

    # XLA would otherwise drop the casts that `jnp.astype` makes.
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    results = jit(jaxcast.dequantizing(run))(quantized, INDICES), jit(run)(dense, INDICES)
    for got, want, name in zip(*results, names, strict=True):
        np.testing.assert_array_equal(got[0], want[0], name, strict=True)
        tolerance = 2e-5 * np.abs(np.nan_to_num(want[0])).max()
        np.testing.assert_allclose(got[1], want[1], 1e-5, tolerance, err_msg=name, strict=True)
