"""Imports run one way, and what is optional stays so."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path

import pytest

import gpnuts
from gpnuts.errors import import_extra

PACKAGE = Path(gpnuts.__file__).parent

BASE = {"errors", "runtime"}
ENGINE = BASE | {"compiler", "world", "sampling"}
RESULTS = {"errors", "hyperposterior", "report"}
MAY_IMPORT = {
    **dict.fromkeys(BASE, set()),
    "compiler": BASE,
    "world": BASE | {"compiler"},
    "sampling": BASE | {"compiler", "hyperposterior", "report", "world"},
    **dict.fromkeys(RESULTS - {"errors"}, RESULTS),
    "models": {"errors"},
    "modules": BASE | {"compiler"},
    "predict": BASE | {"compiler", "hyperposterior", "world", "modules"},
    "ensemble": BASE | {"world", "hyperposterior", "models", "modules", "predict"},
    "export": BASE | {"__version__", "compiler", "ensemble", "modules", "predict", "world"},
    "plots": RESULTS | {"ensemble", "predict"},
    "acquisition": {"errors", "ensemble"},
    "adapters": ENGINE | {"hyperposterior", "models", "modules"},
    "fit": ENGINE | {"adapters", "ensemble"},  # the only part that knows both
    "variational": ENGINE | {"modules"},
    "ppl": ENGINE | RESULTS | {"adapters", "modules", "predict", "variational"},
    "ax": {"errors", "acquisition", "ensemble", "fit", "models", "predict", "sampling"},
}
GP_LIBRARIES = {"gpytorch", "botorch", "linear_operator"}
MUST_NOT_KNOW = dict.fromkeys(ENGINE, GP_LIBRARIES)


def imports_of(path):
    """Imports for annotations alone do not run, so they do not count."""
    statements = ast.parse(path.read_text()).body
    running = (s for s in statements if not ast.unparse(s).startswith("if TYPE_CHECKING"))
    for node in chain(*map(ast.walk, running)):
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


def test_no_files_import_each_other_in_a_circle():
    def name_of(path):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    files = {name_of(path): path for path in PACKAGE.rglob("*.py")}
    graph = {}
    for name, path in files.items():
        targets = (".".join(p if ".".join(p) in files else p[:-1]) for p in imports_of(path))
        graph[name] = {target for target in targets if target in files} - {name}
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)


def test_no_two_files_share_a_name():
    names = Counter(path.stem for path in PACKAGE.rglob("[!_]*.py"))
    assert max(names.values()) == 1


def test_the_nuts_kernel_knows_no_torch():
    files = (PACKAGE / "sampling" / "nuts").glob("*.py")
    assert "torch" not in {library for path in files for library, *_ in imports_of(path)}


def test_importing_gpnuts_loads_no_other_library():
    code = "import sys, gpnuts; print({'torch', 'numba', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_loads():
    assert all(getattr(gpnuts, name) for name in (*gpnuts.__all__, "acquisition", "ax", "ppl"))


def test_help_needs_no_extra():
    absent = "sys.modules.update(dict.fromkeys(['ax', 'arviz', 'matplotlib', 'onnx']))"
    code = f"import sys, gpnuts; {absent}; help(gpnuts)"
    assert "fit_fully_bayesian" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(gpnuts.GPNutsError, match=r"pip install .*\[plot\]"):
        import_extra("a_module_that_is_not_there", "plot")
