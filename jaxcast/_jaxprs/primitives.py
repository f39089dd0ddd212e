"""All that jaxcast knows of JAX's primitives. Any other counts as opaque."""

from __future__ import annotations

import enum
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.extend.core import primitives as exported

from jaxcast._jax import jaxprs


class Kind(enum.Enum):
    """What lies inside an equation."""

    #: Nothing: it is one operation, whose meaning is known.
    SIMPLE = enum.auto()
    #: A body that runs once, on the equation's operands.
    CALL = enum.auto()
    #: Likewise, under a marker by which a compiler may recognise it.
    COMPOSITE = enum.auto()
    REMAT = enum.auto()
    SHARD_MAP = enum.auto()
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()
    #: A `hijax` operation. Its body runs once, and it has its own rules for transformations.
    HIGH = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()
    #: Bodies that can be read, but not replaced.
    SEALED = enum.auto()
    #: Code that cannot even be read.
    OPAQUE = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: The names in CamelCase are those of `hijax` classes, which JAX's upgrade flags turn on.
WITH_BODIES = {
    **dict.fromkeys(_names("jit call closed_call eval_jaxpr"), Kind.CALL),
    "composite": Kind.COMPOSITE,
    **dict.fromkeys(_names("remat_opt OptRemat"), Kind.CALL),
    **dict.fromkeys(_names("remat2 RematTraced"), Kind.REMAT),
    **dict.fromkeys(_names("custom_jvp_call CustomJVPTraced"), Kind.CUSTOM_JVP),
    **dict.fromkeys(_names("custom_vjp_call CustomVJPTraced"), Kind.CUSTOM_VJP),
    "shard_map": Kind.SHARD_MAP,
    "scan": Kind.SCAN,
    "while": Kind.WHILE,
    "cond": Kind.COND,
    **dict.fromkeys(
        _names("""
            reduce reduce_window select_and_scatter scatter scatter-add scatter-sub scatter-mul
            scatter-min scatter-max custom_linear_solve linear_call custom_vmap_call
            custom_jvp_call_jaxpr custom_partitioning compute_on xla_metadata_call cudnn_fusion
            run_state run_scoped pallas_call core_map mpmd_map jaxpr_call Scan3
            custom_fusion fusible emit_pipeline pipeline_body program_order
        """),
        Kind.SEALED,
    ),
}

#: Compiled code from elsewhere, and Python that runs on the host.
FOREIGN = _names("ffi_call call_exported")
CALLBACKS = _names("pure_callback io_callback")

PRODUCTS = _names("dot_general conv_general_dilated ragged_dot_general")

#: Products that only jaxcast's own calls make.
OWN_PRODUCTS = _names("jaxcast_dot")

CASTS = _names("convert_element_type reduce_precision jaxcast_astype")

#: These give their operand back, and change only what JAX knows about it.
IDENTITIES = _names("""
    copy name CheckpointName CheckpointNameFwd stop_gradient xla_metadata_value stage
""")

#: Equinox's own primitives, as in Diffrax's loops. They pass values on, and compute nothing.
_OF_EQUINOX = _names("""
    select_if_vmap maybe_set nonbatchable nontraceable nondifferentiable_backward announce_jaxpr
""")

#: The call of `in_float64`. To every other pass it is one operation, with nothing inside.
FLOAT64_CALL = "jaxcast_in_float64"

#: Each result of these is the operand at the same position.
PAIRWISE = _names("optimization_barrier device_put")

#: For each primitive that only moves values, which operands hold them. The others hold indices.
MOVES = {
    **dict.fromkeys(
        IDENTITIES
        | _names("""
            reshape transpose squeeze broadcast_in_dim tile rev slice dynamic_slice split unstack
            gather sharding_constraint reshard layout_constraint relayout pvary preduced pbroadcast
            reduced_vary_cast reduced_vary_cast_p ppermute all_to_all all_gather
            all_gather_invariant all_gather_reduced PrimalLeftTangentRight jaxcast_rederived
        """),
        slice(0, 1),
    ),
    **dict.fromkeys(PAIRWISE | _names("concatenate stack pad"), slice(None)),
    "dynamic_update_slice": slice(0, 2),
    "select_n": slice(1, None),
}

#: Each element of the result depends on the operands' elements at its own place alone.
ELEMENTWISE = CASTS | _names("""
    add add_any sub mul div rem neg abs sign max min clamp floor ceil round nextafter fma fmuladd
    square sqrt rsqrt cbrt pow integer_pow exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma
    digamma real imag complex conj one_minus_square sinpi cospi tanpi asinpi acospi atanpi atan2pi
    bessel_i0e bessel_i1e igamma igamma_grad_a igammac polygamma regularized_incomplete_beta zeta
""")

#: These fold their operand over its `axes`.
REDUCTIONS = _names("reduce_sum reduce_prod reduce_max reduce_min")

#: The rest of JAX's primitives that hold no body, cast or product. A new one must be added here.
_OTHERS = _names("""
    accum_grad_in_ref addupdate after_all all_gather_done all_gather_reduced_start all_gather_start
    all_to_all_done all_to_all_start and approx_top_k argmax argmin axis_index bitcast_convert_type
    check cholesky cholesky_update clz create_linear create_token cumlogsumexp cummax cummin cumprod
    cumsum dce_sink debug_callback debug_print dim_as_value dimension_size eig eigh empty empty2
    empty_ref eq eq_to fft free_ref freeze from_edtype ge geqp3 geqrf get gt hessenberg
    householder_product inspect_sharding iota iota_2x32_shape is_finite le le_to lt lt_to lu
    lu_pivots_to_permutation mulhi ne new_ref not or ormqr pbroadcast_dynamic philox2x32 philox4x32
    pin platform_index pmax pmax_scatter pmin pmin_scatter polynomial population_count ppermute_done
    ppermute_start precv psend psum psum_done psum_invariant psum_invariant_start qr
    ragged_all_to_all random_bits random_clone random_fold_in random_gamma random_gamma_grad
    random_poisson random_seed random_split random_unwrap random_wrap reduce_and reduce_or
    reduce_scatter reduce_scatter_done reduce_scatter_start reduce_window_max reduce_window_min
    reduce_window_sum reduce_xor rng_bit_generator rng_uniform schur select_and_gather_add
    select_and_scatter_add shape_assertion shift_left shift_right_arithmetic shift_right_logical
    sort svd swap symmetric_product threefry2x32 threefry4x32 tie to_edtype top_k triangular_solve
    tridiagonal tridiagonal_solve unpin unreachable unreduced_pmax unreduced_pmin unreduced_psum
    unreduced_reduce_scatter vary_unreduced_cast vary_unreduced_cast_p xor zeros_like
""")

_SIMPLE = _OTHERS.union(PRODUCTS, MOVES, ELEMENTWISE, REDUCTIONS)


def kind_of(eqn: JaxprEqn) -> Kind:
    name = jaxprs.name_of(eqn)
    if name in WITH_BODIES:
        return WITH_BODIES[name]
    if name != FLOAT64_CALL and any(True for _ in jaxprs_in_params(eqn.params)):
        return Kind.SEALED
    if name in _SIMPLE or name.startswith("jaxcast_"):
        return Kind.SIMPLE
    avals = (var.aval for var in (*eqn.invars, *eqn.outvars))
    if jaxprs.high_primitive(eqn) is not None and all(map(jaxprs.is_array_type, avals)):
        return Kind.HIGH
    return Kind.OPAQUE


def bodies_of(eqn: JaxprEqn) -> list[Any]:
    """The jaxprs inside an equation. A `while` has its test first, and then its step."""
    name, params = jaxprs.name_of(eqn), jaxprs.params_of(eqn)
    if kind_of(eqn) in (Kind.SIMPLE, Kind.OPAQUE):
        return []
    if name == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    if jaxprs.high_primitive(eqn) is not None and "jaxpr" not in params:
        return [jaxprs.expansion(eqn)]
    groups = (value if isinstance(value, tuple) else [value] for value in params.values())
    return [value for group in groups for value in group if jaxprs.is_jaxpr(value)]


def moved_operands(eqn: JaxprEqn) -> slice | None:
    """Which operands hold the values, if the equation only moves them."""
    name = jaxprs.name_of(eqn)
    if name == "scatter" and eqn.params["update_jaxpr"] is None:
        return slice(0, 3, 2)
    return MOVES.get(name)


def only_passes_on(eqn: JaxprEqn) -> bool:
    """Whether this is a library's own primitive, which is known to compute nothing."""
    name, params = eqn.primitive.name, eqn.params
    while name == "vprim":  # Equinox's wrapper for a primitive under `vmap`
        name, params = params["prim"].name, dict(params["params"])
    return name in _OF_EQUINOX


def main_body(eqn: JaxprEqn) -> tuple[Any, list[int]] | None:
    """If a sealed equation's values are those of one body: that, and the places of its inputs."""
    name, params, places = eqn.primitive.name, eqn.params, list(range(len(eqn.invars)))
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        start = counts.matvec + counts.vecmat
        return params["jaxprs"].solve, places[start : start + counts.solve] + places[sum(counts) :]
    key = {"linear_call": "callee", "custom_vmap_call": "call", "custom_partitioning": "call"}
    return (params[key[name]], places) if name in key else None


def plain_cast(eqn: JaxprEqn) -> tuple[Any, Any] | None:
    """The source and target dtypes, if this is one of JAX's own casts and it changes the dtype."""
    if eqn.primitive is not exported.convert_element_type_p:
        return None
    operand: Any = eqn.invars[0].aval
    source, target = operand.dtype, eqn.params["new_dtype"]
    return None if source == target else (source, target)
