"""The decorators that declare a model, and the identifiers that their calls return."""

import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from gpnuts.errors import GPNutsError
from gpnuts.world.ordering import argument_key
from gpnuts.world.plates import Axis, enclosing_axes

# What a call of a decorated function goes to, innermost world last. One stack for each thread.
resolvers: ContextVar[tuple[Callable[["RVIdentifier"], Any], ...]] = ContextVar(
    "resolvers", default=()
)
_definitions: defaultdict[tuple[str, str], Iterator[int]] = defaultdict(itertools.count)


class Origin(NamedTuple):
    """Where a function was defined; `serial` tells apart functions of the same name."""

    module: str
    qualname: str
    serial: int


@functools.total_ordering
class RVIdentifier:
    """The name of a part of a model: a decorated function and its arguments.

    Identifiers have a strict total order that agrees with `==` and `hash`: by module, qualified
    name, order of definition, then arguments. The plates around the call, `axes`, are no part of
    the name.
    """

    __slots__ = ("_hash", "_key", "arguments", "axes", "wrapper")

    def __init__(
        self,
        wrapper: Any,
        arguments: tuple = (),
        axes: tuple[Axis, ...] = (),
        origin: Origin | None = None,
    ) -> None:
        self.wrapper = wrapper
        self.axes = axes
        self.arguments = tuple(arguments)
        self._key = (origin or wrapper.origin, *map(argument_key, self.arguments))
        self._hash = hash(self._key)

    @property
    def function(self) -> Callable:
        """The function as it was written."""
        return self.wrapper.__wrapped__

    @property
    def is_functional(self) -> bool:
        """Whether the function returns a value."""
        return self.wrapper.kind == "functional"

    @property
    def is_factor(self) -> bool:
        """Whether the function returns terms of the log density."""
        return self.wrapper.kind == "factor"

    @property
    def is_param(self) -> bool:
        """Whether the function returns the first value of something to optimise."""
        return self.wrapper.kind == "param"

    @property
    def is_random_variable(self) -> bool:
        """Whether the function returns a distribution."""
        return self.wrapper.kind == "random variable"

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, RVIdentifier) else NotImplemented

    def __lt__(self, other: "RVIdentifier") -> bool:
        return self._key < other._key if isinstance(other, RVIdentifier) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{self.wrapper.__name__}{self.arguments}"

    def __reduce__(self) -> tuple:
        # The origin travels along because, in a reference cycle, the wrapper is restored last.
        return RVIdentifier, (self.wrapper, self.arguments, self.axes, self._key[0])


def random_variable(function: Callable) -> Callable:
    """Declare a family of random variables, one for each tuple of arguments.

    `function` returns a `torch.distributions.Distribution`. Inside a world, calling the result
    gives the variable's value; outside, its `RVIdentifier`.
    """
    return _declare(function, "random variable")


def functional(function: Callable) -> Callable:
    """Declare a deterministic function of random variables, so that it can be queried."""
    return _declare(function, "functional")


def factor(function: Callable) -> Callable:
    """Declare a tensor whose sum is added to the log density, like Stan's `target +=`.

    It is part of the prior if it is among the queries. It is part of the likelihood, with one
    observation for each element, if it is among the observations: `{censored(): None}`.
    """
    return _declare(function, "factor")


def param(function: Callable) -> Callable:
    """Declare a tensor for variational inference to optimise; `function` gives its first value."""
    return _declare(function, "param")


def _declare(function: Callable, kind: str) -> Callable:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return _call(wrapper, arguments, keywords)

    name = (str(wrapper.__module__), wrapper.__qualname__)
    wrapper.__dict__.update(
        origin=Origin(*name, next(_definitions[name])),
        kind=kind,
        axes=enclosing_axes(),
    )
    return wrapper


def _call(wrapper: Callable, arguments: tuple, keywords: dict[str, Any]) -> Any:
    if keywords:
        bound = inspect.signature(wrapper).bind(*arguments, **keywords)
        if bound.kwargs:
            raise GPNutsError(
                f"Pass {', '.join(bound.kwargs)} to {wrapper.__name__} by position: "
                "a random variable is named by its positional arguments."
            )
        arguments = bound.args
    node = RVIdentifier(wrapper, arguments, enclosing_axes())
    stack = resolvers.get()
    return stack[-1](node) if stack else node
