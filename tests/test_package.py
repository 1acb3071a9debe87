"""Imports run one way, and what is optional stays so."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gpnuts
from gpnuts.errors import import_extra

PACKAGE = Path(gpnuts.__file__).parent

ENGINE = {"errors", "compiler", "world", "sampling"}
RESULTS = {"errors", "hyperposterior", "report", "plots"}
MAY_IMPORT = {
    "errors": set(),
    "compiler": {"errors"},
    "world": {"errors", "compiler"},
    "sampling": {"errors", "compiler", "report"},
    **dict.fromkeys(RESULTS - {"errors"}, RESULTS),
    "models": {"errors"},
    "modules": {"errors"},
    "predict": {"errors", "modules", "ensemble"},
    "ensemble": {"errors", "hyperposterior", "modules", "predict"},
    "acquisition": {"errors", "ensemble"},
    "adapters": ENGINE | {"ensemble", "hyperposterior", "models", "modules"},
    "fit": ENGINE | {"adapters", "ensemble"},
    "ppl": ENGINE | RESULTS | {"adapters", "ensemble"},
    "ax": {"errors", "acquisition", "ensemble", "fit", "models", "sampling"},
}
GP_LIBRARIES = {"gpytorch", "botorch", "linear_operator"}
MUST_NOT_KNOW = dict.fromkeys(ENGINE, GP_LIBRARIES)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    wrong = set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for library, *rest in imports_of(path):
            if library == "gpnuts" and rest[0] not in MAY_IMPORT[part] | {part}:
                wrong.add((part, rest[0]))
            if library in MUST_NOT_KNOW.get(part, set()) | {"jax", "numpyro", "pyro"}:
                wrong.add((part, library))
    assert not wrong


def test_importing_gpnuts_loads_no_other_library():
    code = "import sys, gpnuts; print({'torch', 'numba', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_loads():
    assert all(getattr(gpnuts, name) for name in (*gpnuts.__all__, "acquisition", "ax", "ppl"))


def test_help_needs_no_extra():
    absent = "sys.modules.update(dict.fromkeys(['ax', 'arviz', 'matplotlib']))"
    code = f"import sys, gpnuts; {absent}; help(gpnuts)"
    assert "fit_fully_bayesian" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(gpnuts.GPNutsError, match=r"pip install .*\[plot\]"):
        import_extra("a_module_that_is_not_there", "plot")
