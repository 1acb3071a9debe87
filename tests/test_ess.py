"""All scalars at once get the ESS and R-hat that ArviZ gives each."""

import numpy as np
import pytest
from arviz_stats.base import array_stats

from gpnuts.report.ess import ess_and_rhat


@pytest.mark.parametrize("length", [8, 9, 10, 13, 64, 301])
@pytest.mark.parametrize("chains", [2, 4])
def test_they_equal_arviz(chains, length):
    noise = np.random.default_rng(0).normal(size=(10, chains, length + 1))
    white = noise[..., 1:]
    apart = white + np.arange(chains)[:, None]
    draws = np.vstack([white, white.cumsum(2), np.diff(noise), apart, white.round()])
    ess, rhat = ess_and_rhat(draws)
    np.testing.assert_allclose(ess, array_stats.ess(draws, method="bulk"), rtol=1e-9)
    np.testing.assert_allclose(rhat, array_stats.rhat(draws, method="rank"), rtol=1e-9)
