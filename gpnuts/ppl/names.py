"""What variables are called in tables and in ArviZ data."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from gpnuts.world import RVIdentifier

Key = TypeVar("Key")


def labels(nodes: Iterable[RVIdentifier]) -> dict[RVIdentifier, str]:
    """A distinct name for each identifier."""
    return distinct({node: str(node) for node in nodes})


def distinct(names: Mapping[Key, str]) -> dict[Key, str]:
    """Number each name from its second use on."""
    uses: Counter[str] = Counter()
    numbered = {}
    for key, name in names.items():
        uses[name] += 1
        numbered[key] = name if uses[name] == 1 else f"{name}#{uses[name]}"
    return numbered
