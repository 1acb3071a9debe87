"""Prior and posterior predictive draws."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from gpnuts.errors import GPNutsError
from gpnuts.ppl.groups import Checks, prior_source
from gpnuts.ppl.rerunning import DrawingWorld, own_generator
from gpnuts.ppl.samples import MonteCarloSamples
from gpnuts.report.arviz_data import to_inference_data
from gpnuts.world import RVIdentifier
from gpnuts.world.world import Values


class Predictions(MonteCarloSamples):
    """What `simulate` returns. In ArviZ data, its draws are a predictive group."""

    def __init__(self, draws: Values, posterior: MonteCarloSamples | None) -> None:
        super().__init__(draws)
        self.posterior = posterior

    def to_inference_data(self, **options: Any) -> Any:
        """The posterior's ArviZ data, if there is a posterior, and these draws."""
        draws = {rv: self._in_view(x) for rv, x in self.samples.items()}
        if (posterior := self.posterior) is None:
            (checks := Checks(self.source, {})).add("prior_predictive", draws)
            return to_inference_data({}, {}, checks.groups)
        if self.chain is not None and posterior.chain is None:
            posterior = posterior.get_chain(self.chain)
        (checks := posterior._checks(**options)).add("posterior_predictive", draws)
        return posterior._arviz_data(checks)


def simulate(
    queries: Iterable[RVIdentifier],
    posterior: MonteCarloSamples | Values | None = None,
    num_samples: int | None = None,
    vectorized: bool = False,
    *,
    seed: int | None = None,
) -> MonteCarloSamples:
    """Draw the queries at each draw of a posterior, or else from the prior.

    An observed variable is drawn anew if it is a query, or a queried functional reads it. The
    others keep their data, so a forecast starts from what was seen.

    Args:
        queries: Random variables and functionals.
        posterior: What `infer` returned, or `{rv: [chain, draw, *shape]}`. A latent variable that
            it has no draws of is drawn given its parents.
        num_samples: The number of draws from the prior, which come as one chain.
        vectorized: Has no effect: draws are made in batches wherever the model allows it.
        seed: `None` takes one from torch's generator.
    """
    queries = list(queries) if isinstance(queries, Iterable) else []
    if not (queries and all(isinstance(query, RVIdentifier) for query in queries)):
        raise GPNutsError("Pass the queries as a list of calls: simulate([y()], samples).")
    if (posterior is None) == (num_samples is None):
        raise GPNutsError("Pass either a posterior, or num_samples to draw from the prior.")
    if posterior is None:
        if not isinstance(num_samples, Integral) or num_samples < 1:
            raise GPNutsError(f"num_samples must be a positive integer, not {num_samples!r}.")
        source = prior_source(queries, num_samples, {})
        return Predictions(source.evaluate(queries, {}, own_generator(seed), {}), None)
    if not isinstance(posterior, MonteCarloSamples):
        if not isinstance(posterior, Mapping):
            raise GPNutsError("Pass as posterior what infer returned, or {mu(): draws}.")
        posterior = MonteCarloSamples(posterior)
    generator, data, redrawn = own_generator(seed), posterior.observations, set(queries)

    def note_reads(world: DrawingWorld) -> list:
        redrawn.update(world.reads(query for query in queries if query.is_functional))
        return []

    posterior.source.first().map(note_reads, data, generator)
    kept = {node: x for node, x in data.items() if node not in redrawn}
    return Predictions(posterior.source.evaluate(queries, kept, generator, data), posterior)
