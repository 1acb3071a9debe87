"""Runs the benchmarks, or those that are named, and rewrites their tables in docs/benchmarks.md."""

import argparse
import os
import platform
import re
import warnings
from importlib.metadata import version

from llvmlite.binding import get_host_cpu_name

from benchmarks import (
    ablation,
    ax_trials,
    calibration,
    campaigns,
    candidates,
    export,
    fits,
    funnels,
    gpu,
    gradients,
    latent,
    low_rank,
    modes,
    ppl,
    real_data,
    steps,
    study,
    variational,
)
from benchmarks.environments import ROOT


def machine() -> str:
    packages = ("torch", "botorch", "gpytorch", "numba", "llvmlite", "scipy")
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    system = f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    return f"{system}; {versions}."


SECTIONS = {
    function.__name__: function
    for function in (
        *(machine, fits.default_fit, fits.nutpie, fits.against_map, fits.rbf, fits.fixed_costs),
        *(gradients.gradients, gradients.large, gpu.crossover, gpu.large_fits),
        *(campaigns.acquisition, campaigns.regret, campaigns.long_loop, ppl.programs),
        *(steps.compiled, steps.whole_step, steps.optuna_step, ax_trials.ax_trials),
        *(candidates.candidates, study.study, ablation.ablation, export.export),
        *(funnels.funnels, modes.modes, calibration.calibration, real_data.real_data),
        variational.variational,
        *(latent.classifier, latent.held_out, low_rank.sgpr_gradient, low_rank.sgpr_fit),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(SECTIONS))
    warnings.simplefilter("ignore")  # The tables show ESS and divergences.
    page = ROOT / "docs" / "benchmarks.md"
    for name in parser.parse_args().names or SECTIONS:
        if text := SECTIONS[name]():
            print(f"{name}\n{text}\n", flush=True)
            cores = f"<sub>{os.cpu_count()} `{get_host_cpu_name()}` cores</sub>"
            block = f"<!-- {name} -->\n{text}\n\n{cores}\n<!-- end -->"
            page.write_text(re.sub(f"(?s)<!-- {name} -->.*?<!-- end -->", block, page.read_text()))
