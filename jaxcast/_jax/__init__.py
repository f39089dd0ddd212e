"""JAX's API for extensions, which may move: types, primitives and lowerings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval, xla

Context = mlir.LoweringRuleContext
Zero = ad.Zero
ir = mlir.ir
instantiate_zeros = ad.instantiate_zeros
is_undefined_primal = ad.is_undefined_primal
run_compiled = xla.apply_primitive


def x64_enabled() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def checks_key_reuse() -> bool:
    return jax.config.jax_debug_key_reuse  # type: ignore[attr-defined]


def is_tracing_a_kernel() -> bool:
    """Pallas turns this flag off for a kernel, and little else does.

    JAX keys each cached trace by it, so none is shared between a kernel and ordinary code.
    """
    return not jax.config.jax_mutable_array_checks  # type: ignore[attr-defined]


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def is_batched(x: Any) -> bool:
    """Whether the innermost `vmap` gives `x` a value for each row."""
    return getattr(x, "batch_dim", None) is not None


def is_staged(value: Any) -> bool:
    """Whether operations on a value go straight into a jaxpr, with no transformation between."""
    return isinstance(value, partial_eval.DynamicJaxprTracer)


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes over which `x` varies."""
    return jax.typeof(x).manual_axis_type.varying


def varying_over(axes: Iterable[Any], x: Any) -> Any:
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def is_unreduced(aval: Any) -> bool:
    """Whether each device holds one term of a sum that is yet to be taken."""
    return bool(aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced)


def is_exporting(ctx: Context) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def platform(ctx: Context) -> str:
    """Which of XLA's compilers will get the module: "cpu", "cuda", or else "other"."""
    first, *others = ctx.module_context.platforms
    return first if first in ("cpu", "cuda") and not (others or is_exporting(ctx)) else "other"


def is_whole_program(ctx: Context) -> bool:
    """False for a piece that is lowered apart, as `custom_partitioning` does."""
    return isinstance(ctx.module_context.axis_context, mlir.ShardingContext)


def is_partitioned(ctx: Context) -> bool:
    """Whether the compiler may split the operation being lowered across devices."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) != set(context.mesh.axis_names)
    return getattr(context, "num_devices", 1) > 1


def can_partition(shape: tuple[int, ...]) -> bool:
    """Whether a sharding rule can state this shape: its parser reads 32-bit sizes."""
    return all(size < 2**31 for size in shape)


def batch_partitioning(shape: tuple[int, ...], operands: int) -> dict[str, Any]:
    """The attributes that let the partitioner split a custom call along all but its last axis."""
    factors = ["ijklmnopqrstuvwxyz"[i] if i < 18 else f"z_{i - 17}" for i in range(len(shape))]
    axes = f"[{', '.join(factors)}]"
    sizes = ", ".join(f"{factor}={size}" for factor, size in zip(factors, shape, strict=True))
    rule = f"#sdy.op_sharding_rule<({', '.join([axes] * operands)})->({axes}) {{{sizes}}}, custom>"
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(shape) - 1)}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
    }


def primitive(
    name: str,
    abstract_eval: Callable[..., Any],
    lower: Callable[..., Any],
    *,
    sees_operands: bool = False,
    impl: Callable[..., Any] | None = None,
    **rules: Callable[..., Any],
) -> Primitive:
    """Defines a primitive, with any of the `rules` batch, jvp and transpose.

    If its lowering `sees_operands`, JAX runs it at each use, in place of once for each signature.
    """
    result = Primitive(name)
    result.def_abstract_eval(abstract_eval)
    result.def_impl(impl or functools.partial(run_compiled, result))
    mlir.register_lowering(result, lower, cacheable=not sees_operands)
    tables: dict[str, Any] = {
        "batch": batching.fancy_primitive_batchers,
        "jvp": ad.primitive_jvps,
        "transpose": ad.primitive_transposes,
    }
    for kind, rule in rules.items():
        tables[kind][result] = rule
    return result


def batch_in_front(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any]) -> list[Array]:
    return [
        batching.bdim_at_front(x, axis, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis)
        for x, axis in zip(operands, axes, strict=True)
    ]


def _with_64_bit_sizes(ctx: Context) -> Context:
    """A context for lowering with 64-bit types on, if the module's symbolic sizes have 32 bits.

    JAX passes those sizes to every function that it emits, and caches the functions without regard
    to their width. So the wide ones get caches of their own.
    """
    wide = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    if all(size.type == wide for size in ctx.dim_var_values):
        return ctx
    return ctx.replace(
        dim_var_values=[stablehlo.convert(wide, size) for size in ctx.dim_var_values],
        module_context=ctx.module_context.replace(lowering_cache={}, cached_primitive_lowerings={}),
    )


def lower_function(function: Callable[..., Any], ctx: Context, *operands: Any) -> Any:
    """Lowers a function with 64-bit types, on bare shapes. The compiler propagates the sharding."""
    avals: Any = ctx.avals_in
    mesh, sharding = jax.sharding.get_abstract_mesh(), jax.sharding
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, sharding.AxisType.Auto))
    with (
        jax.enable_x64(True),
        sharding.use_abstract_mesh(mesh if mesh.manual_axes else sharding.AbstractMesh((), ())),
        jax.disable_jit(False),
    ):
        bare = [jax.core.ShapedArray(x.shape, x.dtype) for x in avals]
        inner = _with_64_bit_sizes(ctx).replace(avals_in=bare)
        results = mlir.lower_fun(function, multiple_results=False)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def lower_with_64_bit_types(jaxpr: Any, ctx: Context, *operands: Any) -> Any:
    """Lowers a closed jaxpr in place, as if `jax_enable_x64` were on."""
    with jax.enable_x64(True), jax.disable_jit(False):
        inner = _with_64_bit_sizes(ctx).replace()
        results = mlir.lower_fun(jaxpr_as_fun(jaxpr))(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results
