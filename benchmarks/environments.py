"""Installs each peer in an environment of its own, and runs jobs there."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

REQUIREMENTS = {
    "botorch": ["torch==2.13.0", "botorch[fully-bayesian]==0.18.1", "pyro-ppl", "-e.[plot]"],
    "optuna": ["torch==2.13.0", "optuna", "greenlet", "scikit-learn", "-e.[plot]"],
    "pymc": ["pymc>=6", "nutpie>=0.16.11"],
    "beanmachine": [
        *("beanmachine==0.2.0", "torch==1.12.1", "functorch==0.2.1", "botorch==0.6.6"),
        *("numpy<1.24", "scipy<1.12", "arviz<0.15", "setuptools<70"),
    ],
}
INTERPRETERS = {"pymc": "python3.12", "beanmachine": "python3.9"}


def python_of(peer: str) -> Path | None:
    """Return the interpreter that has `peer`, or `None` if it needs a Python that is absent."""
    folder = ROOT / ".peers" / peer
    if not (folder / "installed").exists():
        base = shutil.which(INTERPRETERS.get(peer, sys.executable))
        if base is None or subprocess.run([base, "-m", "venv", folder]).returncode:
            print(f"Skipping {peer}, which needs {INTERPRETERS[peer]} on the PATH.")
            return None
        pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *REQUIREMENTS[peer]], check=True, cwd=ROOT)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def run_job(python: Path | str, job: str, *arguments: Any, env: dict | None = None) -> Any:
    """Return `module.function(*arguments)` from a new process, for `job = "module.function"`."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [python, "-m", "benchmarks.job", job, json.dumps(arguments), result]
        subprocess.run(command, check=True, cwd=ROOT, env=env)
        return json.loads(result.read_text())
