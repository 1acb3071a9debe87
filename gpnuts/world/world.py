"""A world: one value for each random variable that the queries and observations need."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.world import plates
from gpnuts.world.densities import Term, log_density, without_validation
from gpnuts.world.identifiers import RVIdentifier, resolvers
from gpnuts.world.initialization import InitializeFn, init_from_prior, init_to_uniform
from gpnuts.world.supports import in_support

Values = Mapping[RVIdentifier, Tensor]

MAX_NESTED = 32  # Functions that run inside each other. Each takes about ten of Python's frames.
MAX_GENERATIONS = 50_000


class _TooDeep(BaseException):  # So that no `except Exception` in a model stops it.
    """Abandons the running functions of a world, which will run again from the innermost out."""

    def __init__(self, world: "World", callers: list[RVIdentifier]) -> None:
        self.world, self.callers = world, callers


@dataclass(eq=False)
class Variable:
    """A random variable's state in one world."""

    value: Tensor
    distribution: Distribution
    parents: set[RVIdentifier]
    children: set[RVIdentifier] = field(default_factory=set)
    supported: bool = False  # the value is in the support by construction
    weight: float = 1.0  # of its log density in the joint one, for a minibatch
    _log_prob: Tensor | None = field(default=None, repr=False)

    @property
    def log_prob(self) -> Tensor:
        """The log density of each event of the value."""
        if self._log_prob is None:
            with without_validation:
                self._log_prob = log_density(self.distribution, self.value, self.supported)
        return self._log_prob


class World(Mapping[RVIdentifier, Tensor]):
    """Maps random variables to values, and makes each variable when it is first called.

    Inside `with world:`, calling a random variable gives its value in this world. Threads may each
    run a world of their own at the same time.

    Args:
        observations: The values of the observed variables.
        initialize_fn: Gives a latent variable its value, from its distribution.
        values: Values for latent variables, used in place of `initialize_fn`.
        params: The values of params. One that is missing is added, with its first value.

    Attributes:
        given: Those `values`.
        roots: What has been called from outside the model, with its value.
    """

    def __init__(
        self,
        observations: Values | None = None,
        initialize_fn: InitializeFn = init_from_prior,
        values: Values | None = None,
        params: dict[RVIdentifier, Tensor] | None = None,
    ) -> None:
        self.params = {} if params is None else params
        self.observations = _as_tensors(observations or {})
        self.initialize_fn = initialize_fn
        self.roots: dict[RVIdentifier, Any] = {}
        self.given = _as_tensors(values or {})
        self._variables: dict[RVIdentifier, Variable] = {}
        self._axes = {node: node.axes for node in self.observations if node.axes}
        self._running: dict[RVIdentifier, set[RVIdentifier]] = {}  # callers, and what each read
        self._subsampled: dict[RVIdentifier, tuple[plates.Axis, ...]] = {}
        self._steps: dict[RVIdentifier, tuple[Any, set[RVIdentifier]]] = {}  # see `_compute`

    @staticmethod
    def initialize_world(
        queries: Iterable[RVIdentifier],
        observations: Values | None = None,
        initialize_fn: InitializeFn = init_to_uniform,
        max_retries: int = 100,
        params: dict[RVIdentifier, Tensor] | None = None,
    ) -> "World":
        """Make a world that holds the queries and the observations, with a finite log density."""
        queries, flaw = list(queries), "max_retries must be at least 1"
        for attempt in range(max_retries):
            widened = initialize_fn
            if initialize_fn is init_to_uniform:  # a bound may have to reach far-away data
                widened = partial(init_to_uniform, radius=max(2.0, 30 * attempt / max_retries))
            world = World(observations, widened, params=params)
            try:
                found = world.populate(queries).flaw()
            except torch.linalg.LinAlgError as error:
                found = f"a matrix cannot be factorised ({error}). Add jitter to its diagonal"
            if found is None:
                world.initialize_fn = initialize_fn
                return world
            flaw = flaw if attempt else found
        raise GPNutsError(f"The model has no valid starting point: {flaw}.")

    def populate(self, queries: Iterable[RVIdentifier]) -> "World":
        """Call the queries, then the observed variables, and return this world."""
        nodes = [*map(_checked, queries), *self.observations]
        self._axes.update((node, node.axes) for node in nodes if node.axes)
        for node in nodes:
            self.call(node)
        return self

    def call(self, node: RVIdentifier) -> Any:
        """The value of a random variable or functional, made along with its ancestors if new."""
        if self._running:
            if node.is_factor:
                raise GPNutsError(
                    f"The factor {node} is called inside the model. List it among the queries or "
                    "the observations instead."
                )
            return self._evaluate(node)
        if node not in self.roots:
            if node.axes and node not in self._variables:
                self._axes[node] = node.axes
            with without_validation:
                self.roots[node] = self._evaluate_root(node)
        return self.roots[node]

    def reads(self, functionals: Iterable[RVIdentifier]) -> set[RVIdentifier]:
        """Run functionals anew, and return the random variables whose values they use."""
        self._steps.clear()
        with without_validation:
            return {x for node in functionals for x in self._evaluate_root(node, True)[1]}

    def get_variable(self, node: RVIdentifier) -> Variable:
        """A random variable's value, distribution, parents and children."""
        return self._variables[node]

    def get_param(self, node: RVIdentifier) -> Tensor:
        """The value of a param."""
        if not _checked(node).is_param:
            raise GPNutsError(f"{node} is not a param. Declare its function with @param.")
        if node not in self.params:
            with self:
                first = node.function(*node.arguments)
            if not (isinstance(first, Tensor) and first.is_floating_point()):
                raise GPNutsError(
                    f"The param {node} returned {first!r}. Return a floating-point tensor."
                )
            self.params[node] = first.detach().clone()
        return self.params[node]

    @property
    def latent_nodes(self) -> set[RVIdentifier]:
        """The random variables that are not observed."""
        return {x for x in self._variables if not (x.is_factor or x in self.observations)}

    def log_prob(self, nodes: Iterable[RVIdentifier] | None = None) -> Tensor:
        """The joint log density of `nodes`, or of all the variables: a scalar."""
        chosen = self._variables if nodes is None else sorted(set(nodes))
        variables = [self._variables[node] for node in chosen]
        terms = [
            x.log_prob.sum() * x.weight if x.weight != 1 else x.log_prob.sum() for x in variables
        ]
        return sum(terms[1:], terms[0]) if terms else torch.zeros(())

    def replace(self, values: Values) -> "World":
        """A new world in which these latent variables have new values, and the rest keep theirs."""
        kept = {node: self[node] for node in self.latent_nodes}
        for node, value in _as_tensors(values).items():
            if node not in kept:
                raise GPNutsError(f"Only latent variables can be replaced, and {node} is not one.")
            kept[node] = value.clone()
        world = World(self.observations, self.initialize_fn, kept, self.params)
        world._axes.update(self._axes)
        for node in self.roots:
            world.call(node)
        return world

    def copy(self) -> "World":
        """A new world with the same values."""
        return self.replace({})

    def __getitem__(self, node: RVIdentifier) -> Tensor:
        return self.roots[node] if node in self.roots else self._variables[node].value

    def __iter__(self) -> Iterator[RVIdentifier]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __enter__(self) -> "World":
        resolvers.set((*resolvers.get(), self.call))
        return self

    def __exit__(self, *exception: object) -> None:
        resolvers.set(resolvers.get()[:-1])

    def _evaluate_root(self, root: RVIdentifier, with_reads: bool = False) -> Any:
        """Evaluate a node with any depth of ancestors, by a stack that is not Python's."""
        waiting = {root: None}
        while len(waiting) < MAX_GENERATIONS:
            node = next(reversed(waiting))
            try:
                if node is root:
                    return self._compute(node, keeps=False) if with_reads else self._evaluate(node)
                if node.is_functional:
                    self._compute(node, keeps=True)
                else:
                    self._evaluate(node)
                del waiting[node]
            except _TooDeep as deep:
                if deep.world is not self:
                    raise
                for caller in deep.callers[deep.callers[0] == node :]:
                    _check_no_cycle(caller, waiting)
                    waiting[caller] = None
        raise GPNutsError(
            f"The ancestors of {root} go too deep: they never end, or are more than "
            f"{MAX_GENERATIONS:,}. Give the series a first step, or make it one vector."
        )

    def _compute(self, functional: RVIdentifier, keeps: bool) -> tuple[Any, set[RVIdentifier]]:
        """Run a functional. The steps of a series are kept, so that each runs only once."""
        if functional not in self._steps:
            result = self._run(functional)
            if not keeps:
                return result
            self._steps[functional] = result
        value, read = self._steps[functional]
        return _cloned(value), read  # The caller may change the value in place.

    def _evaluate(self, node: RVIdentifier) -> Any:
        if node.is_param:
            return self.get_param(node)
        if node.is_functional:
            is_step = any(caller.wrapper is node.wrapper for caller in self._running)
            value, read = self._compute(node, keeps=is_step)
        else:
            if node not in self._variables:
                self._make(node)
            value, read = self._variables[node].value, {node}
        if self._running:
            next(reversed(self._running.values())).update(read)
        return value

    def _make(self, node: RVIdentifier) -> None:
        distribution, parents = self._run(node)
        axes = self._subsampled[node]
        if isinstance(distribution, Term):
            self._variables[node] = Variable(distribution.value, distribution, parents)
        elif node in self.observations:
            rows = plates.select_rows(self.observations[node], axes, len(distribution.event_shape))
            self._variables[node] = Variable(rows, distribution, parents)
        else:
            self._variables[node] = self._latent(node, distribution, parents)
        self._variables[node].weight = plates.weight_of(axes)
        for parent in parents:
            self._variables[parent].children.add(node)
            if outside := {x.name for x in self._subsampled[parent]} - {x.name for x in axes}:
                raise GPNutsError(
                    f"{node} reads {parent}, of which plate {min(outside)!r} holds only a "
                    "minibatch. Put it in that plate too, or leave out subsample_size."
                )

    def _latent(self, node: RVIdentifier, distribution: Distribution, parents: set) -> Variable:
        if node in self.given:
            return Variable(self.given[node], distribution, parents)
        try:
            return Variable(self.initialize_fn(distribution), distribution, parents)
        except NotImplementedError as error:
            raise GPNutsError(
                f"{node} cannot be latent: its {type(distribution).__name__} needs a `support` "
                "that torch.distributions.biject_to knows, and `sample` to start from its prior."
            ) from error

    def _run(self, node: RVIdentifier) -> tuple[Any, set[RVIdentifier]]:
        """Run a node's function: its result, and the random variables that it read."""
        _check_no_cycle(node, self._running)
        if len(self._running) >= MAX_NESTED:
            raise _TooDeep(self, [*self._running, node])
        outer = plates.merge([*node.wrapper.axes, *self._axes.get(node, ())])
        entered: list[plates.Axis] = []
        token = plates.scope.set(plates.Scope(outer, entered))
        parents = self._running[node] = set[RVIdentifier]()
        try:
            with self:
                result = node.function(*node.arguments)
        finally:
            del self._running[node]
            plates.scope.reset(token)
        if node.is_functional:
            if entered:
                raise GPNutsError(
                    f"The functional {node} enters plate {entered[0].name!r}, which would "
                    "broadcast nothing. Enter it in the function of the variable it is meant for."
                )
            return result, parents
        if node.is_factor:
            if not (isinstance(result, Tensor) and result.is_floating_point()):
                raise GPNutsError(f"The factor {node} must return a floating-point tensor.")
            result = Term(result)
        if not isinstance(result, Distribution):
            raise GPNutsError(
                f"The random variable {node} returned a {type(result).__name__}. Return a torch "
                "distribution, or declare it with @functional."
            )
        self._subsampled[node] = plates.subsampled([*outer, *entered])
        return plates.broadcast(result, [*outer, *entered], node), parents

    def flaw(self) -> str | None:
        """Why this world cannot start a chain, if it cannot."""
        for node, variable in self._variables.items():
            distribution, value = variable.distribution, variable.value
            family = type(distribution).__name__
            if node in self.observations and not node.is_factor:
                _check_shape(node, distribution, value)
                if not in_support(distribution, value):
                    return (
                        f"the observation of {node} is outside the support of its {family}, or is "
                        "NaN. Correct the data, or choose a distribution that can produce it"
                    )
            if not variable.log_prob.isfinite().all():
                if node.is_factor:
                    return f"the factor {node} is not finite"
                return (
                    f"the log density of {node} is not finite. Check the parameters of its "
                    f"{family}; a covariance may need jitter on its diagonal"
                )
        return None


def _check_no_cycle(node: RVIdentifier, callers: Collection[RVIdentifier]) -> None:
    if node in callers:
        path = [*callers, node]
        cycle = " -> ".join(map(str, path[path.index(node) :]))
        raise GPNutsError(f"The model has a cycle: {cycle}. No variable may depend on itself.")


def _cloned(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_cloned, value))
    return value.clone() if isinstance(value, Tensor) else value


def _checked(node: RVIdentifier) -> RVIdentifier:
    if not isinstance(node, RVIdentifier):
        raise GPNutsError(
            f"Expected an RVIdentifier, but got a {type(node).__name__}. Call a function that is "
            "decorated with @random_variable or @functional: mu(), not mu."
        )
    return node


def _as_tensors(values: Values) -> dict[RVIdentifier, Tensor]:
    for node in values:
        if not (_checked(node).is_random_variable or node.is_factor):
            kind = node.wrapper.kind
            raise GPNutsError(f"{node} is a {kind}; only a random variable takes a value.")
    given = {node: 0 if node.is_factor else value for node, value in values.items()}
    return {
        node: value if isinstance(value, Tensor) else torch.tensor(np.array(value))
        for node, value in given.items()
    }


def _check_shape(node: RVIdentifier, distribution: Distribution, value: Tensor) -> None:
    shape = distribution.batch_shape + distribution.event_shape
    try:
        size = math.prod(np.broadcast_shapes(shape, value.shape))  # Torch's would import SymPy.
    except ValueError:
        size = -1
    # A column against a row would broadcast, and count every pair of them.
    if size not in (shape.numel(), value.numel()):
        raise GPNutsError(
            f"The observation of {node} has shape {tuple(value.shape)}, but its distribution has "
            f"shape {tuple(shape)}. Reshape one to match the other."
        )
