"""Which of JAX's own casts `harden` can replace, and `audit` can count."""

from __future__ import annotations

from jaxcast import _jax
from jaxcast._formats.formats import Format, format_of, holds, is_supported
from jaxcast._formats.modes import keeps_specials
from jaxcast._jaxprs.nodes import Node
from jaxcast._jaxprs.primitives import plain_cast


def can_lose(source: Format, target: Format) -> bool:
    return not (holds(target, source) and keeps_specials(target, source))


def is_replaceable_cast(node: Node) -> bool:
    dtypes = plain_cast(node.eqn)
    if dtypes is None or not all(map(is_supported, dtypes)):
        return False
    return not _jax.is_unreduced(node.operand_types[0])


def obstacle_to_cast(node: Node) -> str | None:
    """Why a cast that may lose something is not replaceable, or None for any other node."""
    dtypes = plain_cast(node.eqn)
    if dtypes is None or is_replaceable_cast(node):
        return None
    if unknown := [dtype for dtype in dtypes if not is_supported(dtype)]:
        return f"jaxcast does not know the dtype {unknown[0]}."
    if can_lose(*map(format_of, dtypes)):
        return "it rounds each device's term of an unreduced sum, and not the sum."
    return None
