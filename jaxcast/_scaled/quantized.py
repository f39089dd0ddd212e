"""The container for values in a scaled format."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcast._cast.operands import is_real_float
from jaxcast._formats.formats import FORMATS, format_of, is_supported
from jaxcast._formats.parser import parse_scaled
from jaxcast._formats.scaled import ScaledFormat, name_of, storable
from jaxcast._formats.unscaled import parse_dtype
from jaxcast._scaled.blocks import Shape, axis_from_end, scale_shape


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


def _part(name: str, array: Any, dtype: Any, format: ScaledFormat, axis: int, shape: Shape) -> Any:
    """Checks the scale, the tensor scale or the zero point."""
    if (array is None) == getattr(format, name, True) and name != "scale":
        need = f"needs a {name}" if array is None else f"has no {name}: leave it out"
        raise ValueError(f"{name_of(format)} {need}.")
    if array is None and name != "scale":
        return None
    if type(array) in (int, float) and FORMATS[dtype].encode(array) is not None:
        array = np.array(array, dtype)
    array = _stored_array(name, array, dtype)
    if format.block is None or name == "tensor_scale":
        first = len(shape) if format.block is None else axis + 1 - np.size(format.block)
        return _one_for_each_array(name, array, shape, shape[:first])
    if np.shape(array) != scale_shape(format, axis, shape):
        raise ValueError(
            f"{name} must have shape {scale_shape(format, axis, shape)}, one entry for each block "
            f"of {format.block} on axis {axis} of {shape}, not {np.shape(array)}."
        )
    return array


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Quantized:
    """An array in a scaled format: a pytree of elements and scales.

    Attributes:
        data: The elements, in the shape of the original array.
        scale: One scale for each block. Edge blocks may be short.
        tensor_scale: A float32 factor of every scale, or None.
        zero_point: One offset for each block, or None.
        format: The format's name, or its `ScaledFormat` if it has none.
        axis: The axis that blocks run along, or the last of theirs, counted from the end.
        dtype: The dtype that `dequantize` returns by default.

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
            _part("scale", scale, format.scale, *where),
            _part("tensor_scale", tensor_scale, "float32", *where),
            _part("zero_point", zero_point, format.element, *where),
        ]
        self._fill((name_of(format), axis, value_dtype(parse_dtype(dtype))), arrays)

    def _fill(self, static: tuple[Any, ...], arrays: Any) -> None:
        vars(self).update(zip(_ARRAYS, arrays, strict=False))
        vars(self).update(zip(("format", "axis", "dtype"), static, strict=True))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        names = _ARRAYS[: 3 + getattr(self.format, "zero_point", False)]
        arrays = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return arrays, (self.format, self.axis, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: Any) -> Quantized:
        self = object.__new__(cls)  # transformations put any object in place of the arrays
        self._fill(static, arrays)
        return self

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all the arrays, with 4-bit and 2-bit ones packed."""
        bits = (math.prod(x.shape) * format_of(x.dtype).bits for x in jax.tree.leaves(self))
        return sum((count + 7) // 8 for count in bits)

    @property
    def mT(self) -> Quantized:
        """The same values with the last two axes swapped, and the blocks with them."""
        format, axis = parse_scaled(self.format), self.axis
        scalars = ["tensor_scale", *("scale", "zero_point") * (format.block is None)]
        batch_rank = max(len(getattr(getattr(self, name), "shape", ())) for name in scalars)
        if self.ndim - batch_rank < 2:
            raise ValueError(
                f"mT needs two axes that one tensor scale spans, but the shape is {self.shape}."
            )
        if isinstance(format.block, int) and axis >= -2:
            axis = -3 - axis
        elif isinstance(format.block, tuple) and axis >= -2:
            *others, rows, columns = (*format.block, *[1] * (-1 - axis))
            format, axis = dataclasses.replace(format, block=(*others, columns, rows)), -1
        present = (name for name in _ARRAYS if getattr(self, name) is not None)
        arrays = {name: getattr(self, name).mT for name in present if name not in scalars}
        return dataclasses.replace(self, format=format, axis=axis, **arrays)

    def __repr__(self) -> str:
        about = f"axis={self.axis}, dtype={self.dtype}"
        if not hasattr(self.data, "shape"):
            return f"Quantized({self.format}, data={self.data!r}, scale={self.scale!r}, {about})"
        size = math.prod(self.shape)
        if (
            isinstance(size, int)
            and size
            and all(is_supported(getattr(x, "dtype", None)) for x in jax.tree.leaves(self))
        ):
            about += f", {8 * self.nbytes / size:.3g} bits per value"
        return f"Quantized({self.format}, shape={self.shape}, {about})"


_ARRAYS = "data", "scale", "tensor_scale", "zero_point"
