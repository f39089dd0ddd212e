"""Casts for JAX that mean one thing everywhere."""

from jaxcast import checkpoint, optim, reference, tree
from jaxcast._cast.astype import astype
from jaxcast._cast.random_bits import random_bits
from jaxcast._cast.round_to import round_to
from jaxcast._diagnostics.cast_stats import CastStats
from jaxcast._diagnostics.explain import explain
from jaxcast._diagnostics.stats import stats
from jaxcast._formats.errors import CastError
from jaxcast._formats.formats import FloatFormat
from jaxcast._formats.scaled import ScaledFormat
from jaxcast._interp.sites import Site
from jaxcast._matmul.dot import dot_general
from jaxcast._matmul.gradients import round_gradient
from jaxcast._matmul.recipes import Recipe
from jaxcast._passes.audit.audit import audit
from jaxcast._passes.audit.audit_products import audit_products
from jaxcast._passes.audit.report import Entry, Origin, Report
from jaxcast._passes.autocast.autocast import autocast
from jaxcast._passes.calibrate.quantize_weights import quantize_weights
from jaxcast._passes.dequantize.dequantizing import dequantizing
from jaxcast._passes.harden import harden
from jaxcast._passes.precision.audit_rounding import audit_rounding
from jaxcast._passes.precision.emulate import emulate
from jaxcast._passes.precision.in_float64 import in_float64
from jaxcast._passes.simulate import simulate
from jaxcast._scaled.quantize import dequantize, fake_quantize, quantize
from jaxcast._scaled.quantized import Quantized

__version__ = "0.3.0"

__all__ = [
    "CastError",
    "CastStats",
    "Entry",
    "FloatFormat",
    "Origin",
    "Quantized",
    "Recipe",
    "Report",
    "ScaledFormat",
    "Site",
    "astype",
    "audit",
    "audit_products",
    "audit_rounding",
    "autocast",
    "checkpoint",
    "dequantize",
    "dequantizing",
    "dot_general",
    "emulate",
    "explain",
    "fake_quantize",
    "harden",
    "in_float64",
    "optim",
    "quantize",
    "quantize_weights",
    "random_bits",
    "reference",
    "round_gradient",
    "round_to",
    "simulate",
    "stats",
    "tree",
]
