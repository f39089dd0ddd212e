"""Asking the user's `where` which nodes to change, and telling them of those that are left."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from typing import Any

from jaxcast._formats.errors import outside_level
from jaxcast._interp.sites import Site, site_of, source_of
from jaxcast._jaxprs.nodes import Node
from jaxcast._jaxprs.primitives import Kind

Where = Callable[[Site], Any]

LOGGER = logging.getLogger("jaxcast")


def check_function(call: str, fn: Any, where: Any = None) -> None:
    if not callable(fn):
        raise TypeError(f"{call} needs a function, not {type(fn).__name__}: write {call}(fn)(x).")
    if where is not None and not callable(where):
        raise TypeError(
            f"where must be a function of a jaxcast.Site, not {type(where).__name__}. For "
            "example, write where=lambda site: 'head' not in site.scope."
        )


def sealed_around(node: Node) -> Node | None:
    """The outermost node around this one whose body cannot be replaced."""
    return next((outer for outer in node.enclosing() if outer.kind is Kind.SEALED), None)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=outside_level())


def is_logging() -> bool:
    return LOGGER.isEnabledFor(logging.INFO)


def log_product(call: str, node: Node, outcome: str, weight: str = "") -> None:
    """Says what a pass made of a product, and why."""
    if is_logging():
        site = site_of(node, weight)
        parts = [
            f"{'backward ' if site.backward else ''}{site.operation}",
            " x ".join(str(list(shape)) for shape in site.shapes[:2]),
            f"at {site.source}",
            site.scope and f"in {site.scope}",
            weight and f"with weight {weight}",
        ]
        LOGGER.info("%s: %s: %s", call, " ".join(filter(None, parts)), outcome)


class Chooser:
    """Picks among the casts or products of one trace."""

    def __init__(self, call: str, noun: str, where: Where | None) -> None:
        self._call, self._noun, self._where = call, noun, where
        self._offered: list[Site] = []
        self._has_picked = False
        self._said: set[str] = set()

    def picks(self, node: Node, weight: str = "") -> bool:
        """Whether to change a node. It warns if `where` wants one that lies out of reach."""
        if not self.is_wanted(node, weight):
            self.log(node, "left, since it was not picked", weight)
            return False
        if sealed := sealed_around(node):
            self.log(node, f"left, since it lies inside {sealed.name}", weight)
            self._warn_once(
                f"{self._call} cannot reach inside {sealed.name}, so it leaves the {self._noun} at "
                f"{source_of(node)} as it is. Call jaxcast there, or leave it out with where=."
            )
        return sealed is None

    def leaves(self, node: Node, reason: str, weight: str = "") -> None:
        """Warns of a node that cannot be changed, unless `where` leaves it out anyway."""
        self.log(node, f"left, since {reason.removesuffix('.')}", weight)
        if self.is_wanted(node, weight):
            name = self._noun if node.is_own else node.name
            self._warn_once(
                f"{self._call} leaves the {name} at {source_of(node)} as it is: {reason} To "
                "accept that, leave it out with where=."
            )

    def leaves_opaque(self, node: Node, weight: str = "") -> None:
        self.leaves(node, f"it cannot see whether there is a {self._noun} inside.", weight)

    def log(self, node: Node, outcome: str, weight: str = "") -> None:
        """The log is of products alone: a model has thousands of casts."""
        if self._noun == "product":
            log_product(self._call, node, outcome, weight)

    def check_something_was_picked(self) -> None:
        if self._where is not None and not self._has_picked:
            example = f" The first was {self._offered[0]}." if self._offered else ""
            warn(
                f"{self._call} changes nothing: where= picked none of the {len(self._offered)} "
                f"sites that it was offered.{example}"
            )

    def is_wanted(self, node: Node, weight: str = "") -> bool:
        """Whether `where` asks for a node, wherever that lies."""
        if self._where is None:
            return True
        self._offered.append(site := site_of(node, weight))
        is_picked = bool(self._where(site))
        self._has_picked |= is_picked
        return is_picked

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
