"""The three products of each kind of operation in plain NumPy, and what their tests share."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scaled_model
from helpers import assert_same, normal
from jax import lax

from jaxcast import Quantized, Recipe, ScaledFormat
from jaxcast._matmul.operations import operation_of

E4M3, FP4, KEY = "float8_e4m3fn", "float4_e2m1fn", np.uint32([1, 2])
MATRIX, STACK = (((1,), (0,)), ((), ())), (((2,), (1,)), ((0,), (0,)))
MX, ROWS = ScaledFormat(E4M3, 32, scale="float8_e8m0fnu"), ScaledFormat("int8", -1)
NV = ScaledFormat(FP4, 16, scale=E4M3, tensor_scale=True)
TILED = dataclasses.replace(NV, block=(16, 16))
#: As the manual gives them.
RECIPES = {
    "int8": Recipe(ROWS, ROWS, None),
    "fp8": Recipe(ScaledFormat(E4M3), ScaledFormat(E4M3), ScaledFormat("float8_e5m2")),
    "fp8_blockwise": Recipe(*(ScaledFormat(E4M3, n) for n in (128, (128, 128), 128))),
    "mxfp8": Recipe(MX, MX, MX, scale_rounding="up"),
    "nvfp4": Recipe(NV, TILED, NV, stochastic_gradients=True, hadamard=True),
    "nearest": Recipe(NV, TILED, NV, hadamard=True),
    "odd": Recipe(ScaledFormat("uint4", (2, 8), zero_point=True), ROWS, "float8_e5m2"),
}


def products(function, x, w, g):
    y, pullback = jax.vjp(function, x, w)
    return y, *pullback(g)


def jitted_products(function, x, w, g):
    return jax.jit(lambda *arrays: products(function, *arrays))(x, w, g)


def assert_close(got, want, tolerance=1e-5):
    for a, b in zip(got, want, strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(
            a, b, atol=tolerance * np.abs(b).max(initial=0), rtol=0, strict=True
        )


def coarse(*shape, seed=0):
    """Multiples of 2**-10, so that the Hadamard transform is exact in any order."""
    return np.round(normal(*shape, seed=seed) ** 3 * 1024) / 1024


def operands(m, k, n, batch=(2,)):
    return [coarse(*batch, *shape, seed=i) for i, shape in enumerate([(m, k), (k, n), (m, n)])]


def rounded(x, format, recipe, across=-2, along=-1):
    """As float64, with blocks along one axis, and across another if they have two sizes."""
    if not isinstance(format, ScaledFormat):
        return (x if format is None else x.astype(format)).astype(float)
    x = np.moveaxis(x, (across, along), (-2, -1))
    parts = scaled_model.scales(x, format, -1, recipe.scale_rounding)
    elements = scaled_model.elements(x, format, -1, parts)
    values = scaled_model.values(elements, format, -1, parts, "float64")
    return np.moveaxis(values, (-2, -1), (across, along))


def in_scaled_float16(x, *_):
    """As float64. The largest magnitude lies between 2**14 and 2**15 while it is float16."""
    x = x.astype(float)
    scale = 2.0 ** (np.frexp(np.abs(x).max())[1] - 15)
    return (x / scale).astype(np.float16).astype(float) * scale


def mixed(x, axis):
    sylvester = [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]
    signs = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    x = np.moveaxis(x, axis, -1)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 16)])
    groups = padded.reshape(*x.shape[:-1], -1, 16) * signs @ np.transpose(sylvester) / 4
    return np.moveaxis(groups.reshape(padded.shape), -1, axis).astype("f4")


def modelled(recipe, x, w, g):
    """For stacks of matrices."""
    a, b, c = recipe.activations, recipe.weights, recipe.gradients
    x_rows, g_rows = (mixed(x, 1), mixed(g, 1)) if recipe.hadamard else (x, g)
    return (
        rounded(x, a, recipe) @ rounded(w.mT, b, recipe).mT,
        rounded(g, c, recipe) @ rounded(w, b, recipe).mT,
        rounded(x_rows.mT, a, recipe) @ rounded(g_rows.mT, c, recipe).mT,
    )


class Case(NamedTuple):
    """A function of JAX's, and the same as three NumPy functions of the other two arrays."""

    function: Callable
    shapes: tuple  # of lhs, rhs and the result
    result: Callable
    lhs_gradient: Callable
    rhs_gradient: Callable
    #: Where M and K lie in lhs, K and N in rhs, and M and N in the result.
    axes: tuple
    rest: tuple = ()

    def arrays(self, padding=0):
        """A ragged dot has rows that are in no group. `padding` fills those."""
        x, w, g = (coarse(*shape, seed=i) for i, shape in enumerate(self.shapes))
        for sizes in self.rest:
            for array, (rows, _) in ((x, self.axes[0]), (g, self.axes[2])):
                np.moveaxis(array, rows, 0)[sizes.sum() :] = padding
        return [x, w, g]

    def products(self, function, prepare=lambda *arrays: arrays):
        """The three products of `prepare(x, w, g)`, on which no padding may have any effect."""
        step = jax.jit(lambda *arrays: products(function, *arrays))
        got = step(*prepare(*self.arrays()))
        for padding in (1e6, np.inf, np.nan) if self.rest else ():
            padded = step(*prepare(*self.arrays(padding)))
            for a, b in zip(padded, got, strict=True):
                if not isinstance(a, Quantized):
                    assert_same(a, b)
        return got

    def operation(self):
        x, w, _ = self.arrays()
        eqn = jax.make_jaxpr(self.function)(x, w, *self.rest).eqns[-1]
        return operation_of(eqn.primitive.name, eqn.params)

    def modelled(self, q, x, w, g):
        """`q(array, part, across, along)` rounds lhs, rhs or the cotangent, as part 0, 1 or 2."""
        (x_m, x_k), (w_k, w_n), (g_m, g_n) = self.axes
        return (
            self.result(q(x, 0, x_m, x_k), q(w, 1, w_n, w_k)),
            self.lhs_gradient(q(g, 2, g_m, g_n), q(w, 1, w_k, w_n)),
            self.rhs_gradient(q(x, 0, x_k, x_m), q(g, 2, g_n, g_m)),
        )


def _by_einsum(function, shapes, subscripts, axes, constants=(), rest=()):
    """The three products of the sum that `subscripts` write for lhs, rhs, the result and more."""
    x, w, y, *others = subscripts.split()

    def product(first, second, wanted):
        text = f"{','.join([first, second, *others])}->{wanted}"
        return lambda a, b: np.einsum(text, a, b, *constants, optimize=("greedy", 10**7))

    return Case(function, shapes, product(x, w, y), product(y, w, x), product(x, y, w), axes, rest)


def dot_case():
    function = lambda x, w: lax.dot_general(x, w, (((0,), (2,)), ((1,), (1,))))  # noqa: E731
    shapes = (24, 2, 5), (7, 2, 24), (2, 5, 7)
    return _by_einsum(function, shapes, "kbm nbk bmn", ((2, 0), (2, 0), (1, 2)))


def ragged_case(transposed=False):
    """One group is empty, and the last rows are in none."""
    sizes, m, k, n = np.int32([5, 0, 13, 2]), 22, 24, 10
    member = np.zeros((m, len(sizes)))
    member[np.arange(sizes.sum()), np.repeat(np.arange(len(sizes)), sizes)] = 1
    if not transposed:
        shapes, axes = ((m, k), (4, k, n), (m, n)), ((0, 1), (1, 2), (0, 1))
        return _by_einsum(lax.ragged_dot, shapes, "mk gkn mn mg", axes, [member], (sizes,))
    numbers = lax.RaggedDotDimensionNumbers((((0,), (2,)), ((), ())), [1], [1])
    function = lambda x, w, sizes: lax.ragged_dot_general(x, w, sizes, numbers)  # noqa: E731
    shapes, axes = ((k, m), (n, 4, k), (m, n)), ((1, 0), (2, 0), (0, 1))
    return _by_einsum(function, shapes, "km ngk mn mg", axes, [member], (sizes,))


def _taps(length, window, stride, padding, image_step, window_step):
    """1 where this pixel meets this place of the window, in this pixel of the result."""
    span = (length - 1) * image_step + 1 + sum(padding) - (window - 1) * window_step
    taps = np.zeros((length, window, (span - 1) // stride + 1))
    for pixel, place, out in np.ndindex(taps.shape):
        taps[pixel, place, out] = (
            padding[0] + pixel * image_step == out * stride + place * window_step
        )
    return taps


def convolution_case(
    layout=("NHWC", "HWIO", "NHWC"),
    strides=(1, 1),
    padding=((1, 1), (0, 0)),
    lhs_dilation=(1, 1),
    rhs_dilation=(1, 1),
    feature_groups=1,
    batch_groups=1,
    batch=6,
):
    inputs, outputs, image, window = 12, 6, (6, 5), (3, 2)
    taps = list(map(_taps, image, window, strides, padding, lhs_dilation, rhs_dilation))
    own_inputs, own_batch = inputs // feature_groups, batch // batch_groups

    def links(whole, own, groups):
        """1 where this output takes this place of the whole axis, as this place of its group's."""
        result = np.zeros((outputs, whole, own))
        for output, place in np.ndindex(outputs, own):
            result[output, output * groups // outputs * own + place, place] = 1
        return result

    def function(x, w):
        options = lhs_dilation, rhs_dilation, layout, feature_groups, batch_groups
        return lax.conv_general_dilated(x, w, strides, padding, *options)

    letters = [
        dict(zip(*it, strict=True)) for it in (("NCHW", "bchw"), ("OIHW", "oipq"), ("NCHW", "moyx"))
    ]
    names = ["".join(map(own.get, order)) for own, order in zip(letters, layout, strict=True)]
    lengths = batch, inputs, *image, outputs, own_inputs, *window, own_batch
    sizes = dict(zip("bchwoipqmyx", (*lengths, *(it.shape[2] for it in taps)), strict=True))
    shapes = tuple(tuple(map(sizes.get, name)) for name in names)
    axes = tuple(
        tuple(map(order.index, pair))
        for order, pair in zip(layout, ("NC", "IO", "NC"), strict=True)
    )
    groups = links(inputs, own_inputs, feature_groups), links(batch, own_batch, batch_groups)
    subscripts = " ".join([*names, "hpy wqx oci obm"])
    return _by_einsum(function, shapes, subscripts, axes, [*taps, *groups])


CASES = {
    "dot": dot_case(),
    "ragged": ragged_case(),
    "ragged, transposed": ragged_case(transposed=True),
    "convolution": convolution_case(),
    "strided and dilated": convolution_case(
        ("NCHW", "OIHW", "NCHW"), (2, 3), ((2, 0), (1, 2)), rhs_dilation=(2, 1)
    ),
    "transposed, in an odd layout": convolution_case(
        ("WCNH", "IHWO", "CHWN"), (1, 2), ((2, -1), (1, 1)), lhs_dilation=(2, 3)
    ),
    "grouped": convolution_case(strides=(2, 1), feature_groups=3),
    "grouped by batch": convolution_case(("CNHW", "OHWI", "NHWC"), batch_groups=2),
}
