"""With default settings, fits converge on real data. Any warning of gpnuts is an error here."""

import pytest
from gpytorch.kernels import LinearKernel, PeriodicKernel, ScaleKernel, SpectralMixtureKernel

from benchmarks import real_data
from tests.fit.oracles import fit
from tests.fit.parts import GP

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("name", ["yacht", "concrete"])
@pytest.mark.parametrize("units", ["raw", "scaled"])
def test_it_converges_and_predicts_about_as_well_as_map_or_better(shared, name, units):
    row = real_data.compare(shared / "data", name, units)
    assert row["min ESS"] >= 64
    assert row["max R-hat"] <= 1.1
    assert row["LPD"] > row["MAP LPD"] - 0.25


@pytest.mark.parametrize(
    ("units", "months"),
    [("raw", 100), pytest.param("raw", 300, marks=slow), pytest.param("scaled", 300, marks=slow)],
)
def test_it_finds_the_year_in_co2(shared, units, months):
    rows = real_data.split(shared / "data", "mauna_loa_co2")[0][:months]
    draws = fit(real_data.build(rows, units)).hyperposterior.draws
    (period,) = (value for name, value in draws.items() if name.endswith("period_length"))
    years = period * (1 if units == "raw" else rows[-1, 0] - rows[0, 0])
    assert (years - 1).abs().max() < 0.05


@slow
def test_a_line_far_from_its_origin_does_not_hide_the_year(shared):
    rows = real_data.split(shared / "data", "mauna_loa_co2")[0][:200]
    model = fit(GP(rows[:, :1], rows[:, 1:], LinearKernel() + ScaleKernel(PeriodicKernel())))
    period = model.hyperposterior.draws["covar_module.kernels.1.base_kernel.period_length"]
    assert (period - 1).abs().max() < 0.05


@slow
def test_a_spectral_mixture_finds_the_trend_the_year_and_its_harmonic(shared):
    rows = real_data.split(shared / "data", "mauna_loa_co2")[0]
    draws = fit(GP(rows[:, :1], rows[:, 1:], SpectralMixtureKernel(3))).hyperposterior.draws
    frequencies = draws["covar_module.mixture_means"].flatten(2).sort().values
    assert frequencies.median(1).values.tolist() == [pytest.approx([0, 1, 2], abs=0.05)] * 2
