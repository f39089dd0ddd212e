"""The container for values in a scaled format."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcast import _jax
from jaxcast._cast import two_bits
from jaxcast._cast.astype import astype
from jaxcast._cast.operands import is_real_float
from jaxcast._cast.scope import own_code
from jaxcast._formats.formats import FORMATS, format_of, is_supported
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat, name_of, storable
from jaxcast._formats.unscaled import parse_dtype
from jaxcast._scaled.blocks import Blocks, Shape, at_rank, axis_from_end, blocks_of, scale_shape
from jaxcast._xla import scheduling


def value_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Checks a dtype for dequantized values."""
    if not is_real_float(dtype) or not format_of(dtype).signed:
        raise TypeError(f"Dequantized values need a signed float dtype like float32, not {dtype}.")
    return dtype


def _stored_array(name: str, array: Any, dtype: str) -> Any:
    found = getattr(array, "dtype", type(array).__name__)
    if isinstance(array, np.ndarray) and found.type is np.void and found.itemsize == 1:  # type: ignore[union-attr]
        array = array.view(dtype)  # numpy.load returns narrow floats as bare bytes
    elif not is_supported(found) or found != np.dtype(dtype):
        cure = f"If it holds the saved bytes, pass {name}.view('{dtype}')."
        if FORMATS[dtype].bits < 8:
            cure = (
                f"If it holds a byte for each element, pass numpy.asarray({name}).view('{dtype}'). "
                f"If its bytes are packed, {_unpacking(name, dtype)}"
            )
        raise TypeError(f"{name} must be an array of {dtype}, not {found}. {cure}")
    bits = FORMATS[dtype].bits
    if bits < 8 and isinstance(array, np.ndarray) and array.view(np.uint8).max(initial=0) >> bits:
        raise ValueError(
            f"{name} is a NumPy view of packed bytes, which hides all but the first element of "
            f"each. Instead, {_unpacking(name, dtype)}"
        )
    return array


def _unpacking(name: str, dtype: str) -> str:
    return f"unpack them with jax.numpy.asarray({name}.view('uint8')).view('{dtype}')."


def _one_for_each_array(name: str, array: Any, shape: Shape, batch: Shape) -> Any:
    """Checks a part that is a scalar, but for any axes that `vmap` has given the elements."""
    if np.shape(array) == batch[: np.ndim(array)]:
        return array
    if np.shape(array) == (1,):
        return array.reshape(())
    raise ValueError(
        f"{name} must be a scalar, or have one entry for each of a batch of arrays, but has shape "
        f"{np.shape(array)} where data has shape {shape}."
    )


def _checked_part(
    name: str, array: Any, dtype: Any, format: ScaledFormat, axis: int, shape: Shape
) -> Any:
    """Checks the scale, the tensor scale or the zero point."""
    if name != "scale" and not getattr(format, name):
        if array is not None:
            raise ValueError(f"{name_of(format)} has no {name}: leave it out.")
        return None
    if name != "scale" and array is None:
        raise ValueError(f"{name_of(format)} needs a {name}.")
    if type(array) in (int, float) and FORMATS[dtype].encode(array) is not None:
        array = np.array(array, dtype)
    array = _stored_array(name, array, dtype)
    if format.block is None or name == "tensor_scale":
        leading = shape[: _leading_rank(format, axis, len(shape))]
        return _one_for_each_array(name, array, shape, leading)
    if np.shape(array) != scale_shape(format, axis, shape):
        raise ValueError(
            f"{name} must have shape {scale_shape(format, axis, shape)}, one entry for each block "
            f"of {format.block} on axis {axis} of {shape}, not {np.shape(array)}."
        )
    return array


def _leading_rank(format: ScaledFormat, axis: int, rank: int) -> int:
    """How many axes come before the blocked ones. One scale for a whole array suits any part."""
    return rank if format.block is None else rank + axis + 1 - int(np.size(format.block))


def _checked_index(index: Any, leading_rank: int, rank: int) -> tuple[Any, ...]:
    """An index as a tuple for the leading axes, without the parts at its end that take all."""
    items = list(index) if isinstance(index, tuple) else [index]
    if items and items[-1] is Ellipsis:
        items.pop()
    while 0 < len(items) <= rank and isinstance(items[-1], slice) and items[-1] == slice(None):
        items.pop()

    def is_integer(item: Any) -> bool:
        if isinstance(item, Array | np.ndarray | np.generic):
            return jnp.issubdtype(item.dtype, np.integer)
        return isinstance(item, int) and not isinstance(item, bool)

    if len(items) > leading_rank or not all(isinstance(i, slice) or is_integer(i) for i in items):
        raise IndexError(
            "A Quantized takes integers, slices and integer arrays, on the leading axes that have "
            f"no blocks. This one has {leading_rank} of those. For any other index, write "
            "jaxcast.dequantize(q)[index]."
        )
    return tuple(items)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Quantized:
    """An array in a scaled format: a pytree of elements and scales.

    `quantize` makes one, and `dequantize` gives its values. Build one yourself from arrays that
    were stored apart. Each argument is also an attribute.

    Args:
        data: The elements, in the shape of the original array.
        scale: One scale for each block. Edge blocks may be short.
        tensor_scale: A float32 factor of every scale, if the format has one.
        format: A `ScaledFormat` or its name. The attribute is the name where there is one.
        axis: The axis that blocks run along, or the last of theirs. The attribute is counted from
            the end.
        dtype: The dtype that `dequantize` returns by default.
        zero_point: One offset for each block, if the format has them.

    >>> q = jaxcast.quantize(jnp.ones((4, 64)), "mxfp4")
    >>> jaxcast.Quantized(q.data, q.scale, format="mxfp4", axis=-1, dtype="float32")
    Quantized(mxfp4, shape=(4, 64), axis=-1, dtype=float32, 4.25 bits per value)
    """

    __module__ = "jaxcast"

    data: Array
    scale: Array
    tensor_scale: Array | None
    format: str | ScaledFormat
    axis: int
    dtype: np.dtype[Any]
    zero_point: Array | None = None  # the default serves pickles that have no such field

    def __init__(
        self,
        data: ArrayLike,
        scale: ArrayLike,
        tensor_scale: ArrayLike | None = None,
        *,
        format: str | ScaledFormat,
        axis: int,
        dtype: DTypeLike,
        zero_point: ArrayLike | None = None,
    ) -> None:
        format = storable(parse_scaled(format))
        data = _stored_array("data", data, str(format.element))
        axis = axis_from_end(axis, np.shape(data), format)
        where = format, axis, np.shape(data)
        arrays = [
            data,
            _checked_part("scale", scale, format.scale, *where),
            _checked_part("tensor_scale", tensor_scale, "float32", *where),
            _checked_part("zero_point", zero_point, format.element, *where),
        ]
        self._fill((name_of(format), axis, value_dtype(parse_dtype(dtype))), arrays)

    def _fill(self, static: tuple[Any, ...], arrays: Any) -> None:
        vars(self).update(zip(_ARRAYS, arrays, strict=False))
        vars(self).update(zip(("format", "axis", "dtype"), static, strict=True))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        has_zero_point = isinstance(self.format, ScaledFormat) and self.format.zero_point
        names = _ARRAYS if has_zero_point else _ARRAYS[:-1]
        arrays = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return arrays, (self.format, self.axis, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: Any) -> Quantized:
        self = object.__new__(cls)  # transformations put any object in place of the arrays
        self._fill(static, arrays)
        return self

    @property
    def shape(self) -> Shape:
        """The shape of the values, which is also that of `data`.

        >>> jaxcast.quantize(jnp.ones((4, 64)), "mxfp4").shape
        (4, 64)
        """
        return self.data.shape

    @property
    def ndim(self) -> int:
        """The number of axes.

        >>> jaxcast.quantize(jnp.ones((4, 64)), "mxfp4").ndim
        2
        """
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all the arrays, with elements of under 8 bits packed.

        >>> jaxcast.quantize(jnp.ones(32), "mxfp4").nbytes  # 32 half bytes and one scale
        17
        """
        bits = (math.prod(x.shape) * format_of(x.dtype).bits for x in jax.tree.leaves(self))
        return sum((count + 7) // 8 for count in bits)

    @property
    @own_code
    def mT(self) -> Quantized:
        """The same values with the last two axes swapped, and the blocks with them.

        >>> jaxcast.quantize(jnp.ones((4, 64)), "mxfp4").mT
        Quantized(mxfp4, shape=(64, 4), axis=-2, dtype=float32, 4.25 bits per value)
        """
        format, axis = parse_scaled(self.format), self.axis
        per_block = _per_block_parts(self)
        per_array = [part for name, part in _parts(self).items() if name not in per_block]
        batch_rank = max((part.ndim for part in per_array), default=0)
        if self.ndim - batch_rank < 2:
            raise ValueError(
                f"mT needs two axes that one tensor scale spans, but the shape is {self.shape}."
            )
        if isinstance(format.block, int) and axis >= -2:
            axis = -3 - axis
        elif isinstance(format.block, tuple) and axis >= -2:
            *others, rows, columns = blocks_in(self).sizes
            format, axis = dataclasses.replace(format, block=(*others, columns, rows)), -1
        swapped = {name: part.mT for name, part in per_block.items()}
        return dataclasses.replace(self, data=self.data.mT, format=format, axis=axis, **swapped)

    @own_code
    def __getitem__(self, index: Any) -> Quantized:
        """Picks a layer, an expert or an embedding's rows, and leaves them quantized.

        Args:
            index: Integers, slices and integer arrays, for the leading axes that have no blocks.

        Returns:
            The `Quantized` of `dequantize(q)[index]`.

        >>> table = jaxcast.quantize(jnp.ones((100, 64)), "mxfp4")
        >>> table[jnp.array([3, 7])]
        Quantized(mxfp4, shape=(2, 64), axis=-1, dtype=float32, 4.25 bits per value)
        """
        leading_rank = _leading_rank(parse_scaled(self.format), self.axis, self.ndim)
        items = _checked_index(index, leading_rank, self.ndim)
        on_device = any(isinstance(item, Array) for item in items)

        def picked(part: Any) -> Any:
            if not part.ndim:
                return part
            if part.ndim < len(items):  # Each array of a batch gives its scale to all of its rows.
                part = jnp.broadcast_to(at_rank(part, len(items)), self.shape[: len(items)])
            return (jnp.asarray(part) if on_device else part)[items]

        stays_on_host = isinstance(self.data, np.ndarray) and not on_device
        source = self if stays_on_host else without_float6_constant(self)
        return jax.tree.map(functools.partial(two_bits.moved, picked), source)

    # Python would otherwise iterate by indexing, and never stop: JAX clamps an index.
    __iter__ = None

    @own_code
    def to_device(self, sharding: Any, /) -> Quantized:
        """Moves the arrays to a device, or splits them among several.

        Args:
            sharding: A device, or the sharding that the dense array would have. `data` takes it.
                Each other part follows it on the axes where the blocks divide among the shards,
                and is replicated on the rest.

        Returns:
            The same values, there.

        >>> device = jax.devices()[0]
        >>> jaxcast.quantize(jnp.ones(32), "mxfp4").to_device(device).scale.devices() == {device}
        True
        """
        if isinstance(sharding, jax.P):  # It refers to the mesh of `jax.set_mesh`.
            mesh, spec = jax.sharding.get_abstract_mesh(), sharding
        elif isinstance(sharding, jax.NamedSharding):
            mesh, spec = sharding.mesh, sharding.spec  # type: ignore[assignment]
        else:
            return jax.tree.map(lambda part: _put(part, sharding), self)
        data = _put(self.data, sharding)
        followed = blocks_in(self).spec_of_scales(self.shape, spec, mesh)
        parts: dict[str, Any] = {}
        for name, part in _parts(self).items():
            own = jax.P(*followed[: part.ndim])
            place = own if isinstance(sharding, jax.P) else sharding.update(spec=own)
            parts[name] = _put(part, place)
        return dataclasses.replace(self, data=data, **parts)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            "A Quantized is not an array. jaxcast.dequantize(q) gives its values, and q.data its "
            "elements without their scales."
        )

    def __repr__(self) -> str:
        about = f"axis={self.axis}, dtype={self.dtype}"
        if not hasattr(self.data, "shape"):
            return f"Quantized({self.format}, data={self.data!r}, scale={self.scale!r}, {about})"
        size = math.prod(self.shape)
        has_arrays = all(is_supported(getattr(x, "dtype", None)) for x in jax.tree.leaves(self))
        if has_arrays and isinstance(size, int) and size:
            about += f", {8 * self.nbytes / size:.3g} bits per value"
        return f"Quantized({self.format}, shape={self.shape}, {about})"


_ARRAYS = "data", "scale", "tensor_scale", "zero_point"


def _put(part: Any, place: Any) -> Array:
    return two_bits.moved(lambda x: jax.device_put(x, place), part)


def _parts(q: Quantized) -> dict[str, Any]:
    """The arrays beside `data` that the format has."""
    return {name: getattr(q, name) for name in _ARRAYS[1:] if getattr(q, name) is not None}


def _per_block_parts(q: Quantized) -> dict[str, Any]:
    """Those of the parts that have an axis for each of the elements'."""
    if parse_scaled(q.format).block is None:
        return {}
    return {name: part for name, part in _parts(q).items() if name != "tensor_scale"}


def blocks_in(q: Quantized) -> Blocks:
    """Where the blocks of `q` lie. With `block=None`, each array of a batch is one."""
    return blocks_of(parse_scaled(q.format), q.axis, q.ndim - q.scale.ndim)


@own_code
def without_float6_constant(q: Quantized) -> Quantized:
    """The same values, safe for a jitted function that closes over `q` to pass on.

    XLA crashes on a small constant of 6-bit floats, unless a cast reads it at once.
    """
    data = q.data
    if format_of(data.dtype).bits != 6 or _jax.is_traced(data):
        return q
    if not scheduling.may_be_embedded(data):
        return q
    return dataclasses.replace(q, data=astype(astype(data, np.float32), data.dtype))
