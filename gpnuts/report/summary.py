"""The table behind `summary()`, for `Hyperposterior` and `gpnuts.ppl` alike."""

from __future__ import annotations

import html
import re
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.report.ess import ess_and_rhat

if TYPE_CHECKING:
    from gpnuts.hyperposterior import Diagnostics, Hyperposterior, PriorInfo

COLUMNS = ("", "median", "5%", "95%", "ess", "r_hat")

Row = tuple[str, ...]


class Summary(str):
    """A text table that shows itself unquoted at a prompt, and as HTML in a notebook."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def summarize(hyperposterior: Hyperposterior, max_elements: int | None) -> Summary:
    """Return the table: for each parameter, a heading with its prior and rows of elements."""
    priors = hyperposterior.priors
    held = [name for name, info in priors.items() if info.role == "held"]
    draws = {name: x for name, x in hyperposterior.draws.items() if name not in held}
    remarks = {name: _kernel_and_prior(hyperposterior, name) for name in draws}
    return table(draws, max_elements, remarks, _notes(hyperposterior, held))


def table(
    draws: dict[str, Tensor], max_elements: int | None, remarks: dict[str, str], notes: list[str]
) -> Summary:
    """Return the table of `{name: [chain, draw, *shape]}`, with remarks beside and notes below."""
    sections = [
        (name, remarks.get(name, ""), _rows(name, values, max_elements))
        for name, values in draws.items()
    ]
    summary = Summary(_as_text(sections, notes))
    summary._html = _as_html(sections, notes)
    return summary


def describe_run(size: str, diagnostics: Diagnostics) -> list[str]:
    """Return two lines on the sampler's work and its mixing, the first of which starts `size`."""
    return [
        f"{size}; {diagnostics.num_gradients:,} gradients "
        f"({diagnostics.num_warmup_gradients:,} in warm-up) on {diagnostics.backend}",
        f"min ESS {diagnostics.min_ess:.0f}, max R-hat {diagnostics.max_rhat:.2f}, "
        f"{diagnostics.num_divergences} divergences",
    ]


def describe_prior(info: PriorInfo | None) -> str:
    """Return a prior and its role in a few words."""
    if info is None or info.role == "derived":
        return "derived"
    return f"~ {info.prior}" + ("" if info.role == "user" else f" ({info.role})")


def kernel_of(hyperposterior: Hyperposterior, name: str) -> str:
    """Return the kind of a parameter's kernel, if its path has only a number for that."""
    owner = name.rpartition(".")[0]
    if not re.search(r"kernels\.\d", owner):
        return ""
    # The warm start lists each sampled parameter as "<name> <shape> of <its owner's class>".
    lines = [line.split() for line in (hyperposterior.warm or {}).get("structure", ())]
    kinds = {words[0].rpartition(".")[0]: words[-1].removesuffix("Kernel") for words in lines}
    inside = [x for path, x in kinds.items() if path.startswith(f"{owner}.") and x != "Scale"]
    if kinds.get(owner) == "Scale" and inside:
        return f"scale of {', '.join(inside)}"
    return kinds.get(owner, "")


def elements(draws: Tensor) -> np.ndarray:
    """Return draws `[chain, draw, *shape]` as a float64 array `[chain, draw, element]`."""
    return draws.numpy(force=True).astype(float).reshape(*draws.shape[:2], -1)


def leading_elements(name: str, draws: Tensor, count: int | None) -> dict[int, str]:
    """Return the flat indices and the labels of the elements that most deserve to be shown.

    These are all, if there are at most `count`; else the shortest lengthscales, or the largest
    values of any other parameter. Labels leave out dimensions of size one.
    """
    if count is not None and count < 1:
        raise GPNutsError(f"max_elements must be at least 1, or None for all, but is {count}.")
    size = np.abs(np.median(elements(draws), axis=(0, 1)))
    chosen = np.arange(len(size))
    if count is not None and len(size) > count:
        chosen = np.argsort(size if name.endswith("lengthscale") else -size, kind="stable")[:count]
    positions = list(np.ndindex(*(length for length in draws.shape[2:] if length != 1)))
    return {int(i): str(list(positions[i])) if positions[i] else "" for i in chosen}


def _kernel_and_prior(hyperposterior: Hyperposterior, name: str) -> str:
    kernel, prior = kernel_of(hyperposterior, name), hyperposterior.priors.get(name)
    return (kernel and f"[{kernel}]  ") + describe_prior(prior)


def _rows(name: str, draws: Tensor, max_elements: int | None) -> list[Row]:
    values = elements(draws)
    shown = leading_elements(name, draws, max_elements)
    groups = [(label, [index]) for index, label in shown.items()]
    if rest := [index for index in range(values.shape[-1]) if index not in shown]:
        groups.append((f"other {len(rest)}", rest))
    ess, rhat = ess_and_rhat(np.moveaxis(values, 2, 0))
    return [
        (
            label,
            *_quantiles(values[..., group]),
            f"{np.fmin.reduce(ess[group]):.0f}",
            f"{np.fmax.reduce(rhat[group]):.2f}",
        )
        for label, group in groups
    ]


def _quantiles(values: np.ndarray) -> list[str]:
    """Return the median, 5% and 95% with enough digits to tell them apart, and at least three."""
    median, low, high = np.quantile(values, [0.5, 0.05, 0.95])
    sharpness = abs(median) / (high - low) if high > low else 0.0
    digits = int(np.log10(np.clip(sharpness, 1, 1e3))) + 3
    return [f"{float(f'{value:.{digits}g}'):g}" for value in (median, low, high)]


def _notes(hyperposterior: Hyperposterior, held: list[str]) -> list[str]:
    chains, draws = next(iter(hyperposterior.draws.values())).shape[:2]
    members = len(next(iter(hyperposterior.members.values())))
    size = f"{chains} x {draws} draws, {members} members"
    notes = describe_run(size, hyperposterior.diagnostics)
    if held:
        notes.append(f"Held: {', '.join(held)}")
    if hyperposterior.stale:
        notes.append("Stale: the data has changed since these draws were made.")
    return notes


def _as_text(sections: list[tuple[str, str, list[Row]]], notes: list[str]) -> str:
    def line(row: Row) -> str:
        return f"  {row[0]:<12}" + "".join(f"{cell:>11}" for cell in row[1:])

    lines = [line(COLUMNS)]
    for name, prior, rows in sections:
        lines += [f"{name}  {prior}".rstrip(), *map(line, rows)]
    return "\n".join([*lines, "", *notes])


def _as_html(sections: list[tuple[str, str, list[Row]]], notes: list[str]) -> str:
    def cells(row: Row, tag: str) -> str:
        return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)

    lines = [f"<tr><th></th>{cells(COLUMNS, 'th')}</tr>"]
    for name, prior, rows in sections:
        heading = (
            f'<td rowspan="{len(rows)}" style="text-align:left;vertical-align:top">'
            f"<b>{html.escape(name)}</b><br>{html.escape(prior)}</td>"
        )
        lines += [
            f"<tr>{'' if i else heading}{cells(row, 'td')}</tr>" for i, row in enumerate(rows)
        ]
    return f"<table>{''.join(lines)}</table><p>{'<br>'.join(map(html.escape, notes))}</p>"
