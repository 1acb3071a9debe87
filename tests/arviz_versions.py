"""What ArviZ 0.x and ArviZ 1 call by different names."""

import arviz as az

IS_VERSION_1 = not az.__version__.startswith("0.")


def loo_of_each(data):
    loo = az.loo(data, pointwise=True)
    return loo.elpd_i if IS_VERSION_1 else loo["loo_i"]


def predictive_plots(data, name):
    """Return some axes of each plot that the manual names."""
    if IS_VERSION_1:
        plots = [
            *(az.plot_ppc_dist(data, group=f"{x}_predictive") for x in ("posterior", "prior")),
            *(plot(data) for plot in (az.plot_loo_pit, az.plot_prior_posterior)),
        ]
        return [plot.viz["figure"].item().axes[0] for plot in plots]
    return [
        *(az.plot_ppc(data, group=group, num_pp_samples=5) for group in ("posterior", "prior")),
        az.plot_loo_pit(data, y=name, n_unif=5),
        az.plot_dist_comparison(data).flat[0],
    ]
