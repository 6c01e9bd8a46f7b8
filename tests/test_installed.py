"""The package as pip installs it, used from a folder that has its own models/ and configs/."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.commands import TINY, summary
from tests.support import ROOT

SHIPPED = ("diffusion", "models", "configs", "pyproject.toml", "README.md", "LICENSE")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_command_runs_beside_the_users_own_folders(tmp_path, origin):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
        (requirement,) = source.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the source"]):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "diffusion"}

    shutil.copytree(ROOT / "examples" / "own_project", project)
    for name in ("models", "configs"):
        (project / name).mkdir()
        (project / name / "__init__.py").write_text("raise SystemExit('the wrong package was imported')")
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import diffusion.models as m; print(m.__file__)", **options)
    command = site / "bin" / "diffusion-train"
    if origin == "wheel":
        run(command, "experiment=gaussian_digits", *TINY, "run_dir=run", **options)
        assert summary(project / "run")["val/examples"] == 360
    else:
        run(command, "--config-dir", "conf", "experiment=moons", "run_dir=run", **options)  # as in docs/extending.md
        assert summary(project / "run")["val/bits_per_dim"] < 1.1  # the best single Gaussian scores 1.36
