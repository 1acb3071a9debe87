"""The tutorials run, and are stored with clean outputs."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.examples import mostly_slow

NOTEBOOKS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.ipynb"))

# BoTorch's hypervolume acquisitions would compile C++ for minutes.
NO_CXX_BUILD = "import botorch.acquisition.multi_objective.logei as m; m._load_attempted = True"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def printed(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    return "".join(out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs)


@pytest.mark.parametrize("path", mostly_slow(NOTEBOOKS), ids=lambda path: path.stem)
def test_runs_in_quick_mode_without_leaving_the_native_backend(path, monkeypatch, tmp_path):
    monkeypatch.setenv("GPNUTS_QUICK", "1")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(NO_CXX_BUILD))
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=300, resources=resources).execute()
    assert "on eager" not in printed(notebook)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_is_stored_as_one_whole_run_without_local_paths(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert printed(notebook)
    assert not re.search(r"site-packages|/tmp/|/home/|\.py:\d+", printed(notebook))
