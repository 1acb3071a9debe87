import copy
import io
import pickle
from xml.etree import ElementTree

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.legend import Legend

from gpnuts import GPNutsError
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.report.arviz_data import to_inference_data
from tests.examples import LENGTHSCALE, MEAN, NOISE


def row(summary, label):
    (line,) = (line for line in summary.splitlines() if line.strip().startswith(label))
    return [float(cell) for cell in line.split()[-5:]]


def test_state_survives_weights_only_loading(hyperposterior):
    hyperposterior.warm = [{"position": np.arange(3.0), "step_size": np.float64(0.5), "name": "a"}]
    buffer = io.BytesIO()
    torch.save(hyperposterior.state(), buffer)
    buffer.seek(0)
    loaded = Hyperposterior.from_state(torch.load(buffer, weights_only=True))
    assert loaded.summary(None) == hyperposterior.summary(None)
    torch.testing.assert_close(loaded.members, hyperposterior.members, rtol=0, atol=0)
    assert isinstance(loaded.warm[0]["position"], np.ndarray)
    np.testing.assert_equal(loaded.warm, hyperposterior.warm)


def test_state_of_another_version_is_refused(hyperposterior):
    with pytest.raises(GPNutsError, match="version 99"):
        Hyperposterior.from_state({**hyperposterior.state(), "version": 99})


def test_copies_go_stale_on_their_own(hyperposterior):
    for twin in (copy.deepcopy(hyperposterior), pickle.loads(pickle.dumps(hyperposterior))):
        twin.stale = True
        assert "Stale" in twin.summary()
    assert "Stale" not in hyperposterior.summary()


def test_summary_of_100_lengthscales_fits_a_screen_and_leads_with_the_shortest(hyperposterior):
    lines = hyperposterior.summary().splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines[2:4]] == ["[42]", "[7]"]
    assert "other 92" in lines[10]
    assert len(hyperposterior.summary(None).splitlines()) == len(lines) + 91


def test_summary_agrees_with_arviz(hyperposterior):
    values = hyperposterior.draws[LENGTHSCALE][..., 0, 42].numpy()
    expected = [*np.quantile(values, [0.5, 0.05, 0.95]), az.ess(values), az.rhat(values)]
    np.testing.assert_allclose(row(hyperposterior.summary(), "[42]"), expected, rtol=0.01)


def test_folded_row_shows_a_hidden_element_that_did_not_mix(hyperposterior):
    hyperposterior.draws[LENGTHSCALE][0, :, 0, 99] *= 100
    assert row(hyperposterior.summary(), "other")[-1] > 1.5


def test_summary_tells_roles_and_diagnostics(hyperposterior):
    summary = hyperposterior.summary()
    assert repr(summary) == str(summary)
    for words in ("(default)", "Held: layer.weight", "3 divergences", "12,345 gradients"):
        assert words in summary and words in summary._repr_html_()
    page = ElementTree.fromstring(f"<div>{summary._repr_html_().replace('<br>', ' ')}</div>")
    assert len(page.findall(".//tr")) == 1 + 9 + 1 + 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chains, draws", [(1, 200), (2, 1), (1, 3), (1, 8)])
def test_summary_of_few_chains_and_draws(hyperposterior, chains, draws):
    hyperposterior.draws = {MEAN: hyperposterior.draws[MEAN][:chains, :draws]}
    summary = hyperposterior.summary()
    assert f"{chains} x {draws} draws" in summary
    assert ("nan" in summary) == (draws < 4)


def test_arviz_reads_the_export(hyperposterior):
    data = hyperposterior.to_inference_data()
    assert data.posterior[LENGTHSCALE].dims == ("chain", "draw", f"{LENGTHSCALE}_input")
    assert data.posterior[NOISE].dims == ("chain", "draw")
    table = az.summary(data, kind="stats", round_to="none")
    assert len(table) == 102
    assert table.loc[MEAN, "mean"] == pytest.approx(hyperposterior.draws[MEAN].mean().item())

    # What the plots return differs between ArviZ's versions, so look at what they draw.
    az.plot_trace(data, var_names=[NOISE, MEAN], backend="matplotlib")
    lines = [list(line.get_ydata()) for axes in plt.gcf().axes for line in axes.lines]
    for name in (NOISE, MEAN):
        assert all(chain.flatten().tolist() in lines for chain in hyperposterior.draws[name])
    az.plot_energy(data, backend="matplotlib")
    assert plt.gcf().findobj(Legend)


def test_statistics_of_independent_problems_are_those_of_the_joint_chain():
    stats = {
        "energy": torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]),
        "diverging": torch.tensor([[[True, False], [False, False]]]),
    }
    exported = to_inference_data({"a": torch.zeros(1, 2)}, stats).sample_stats
    assert exported["energy"].values.tolist() == [[3.0, 7.0]]
    assert exported["diverging"].values.tolist() == [[True, False]]


def test_further_groups_share_the_dimensions_of_their_variables():
    groups = {
        "observed_data": {"y": torch.ones(5, 1, 3), "z": torch.tensor(2.0)},
        "log_likelihood": {"y": torch.ones(2, 4, 5), "z": torch.ones(2, 4)},
        "prior": {"a": torch.zeros(1, 9, 2)},
        "prior_predictive": {},
    }
    data = to_inference_data({"a": torch.zeros(2, 4, 2)}, {}, groups)
    assert not hasattr(data, "prior_predictive")
    assert dict(data.observed_data["y"].sizes) == {"y_dim_0": 5, "y_dim_1": 3}
    assert data.observed_data["z"].item() == 2.0
    assert data.log_likelihood["y"].dims == ("chain", "draw", "y_dim_0")
    assert dict(data.prior["a"].sizes) == {"chain": 1, "draw": 9, "a_dim_0": 2}
