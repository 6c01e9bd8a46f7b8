"""The package as pip installs it, used from a folder that has its own models/ and configs/."""

import os
import shutil
import subprocess
import sys

from tests.commands import summary
from tests.support import ROOT

SHIPPED = ("diffusion", "models", "configs", "pyproject.toml", "README.md", "LICENSE")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def installed(requirement, site):
    """The content of each file, by its path."""
    options = "--no-deps", "--no-build-isolation", "--no-compile", "--no-index"
    run(sys.executable, "-m", "pip", "install", *options, "--target", site, requirement)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "diffusion"}
    files = [*(site / "bin").iterdir(), *(site / "diffusion").rglob("*.*")]
    return {path.relative_to(site): path.read_bytes() for path in files}


def test_a_wheel_and_git_install_the_same_command_which_runs_beside_the_users_own_folders(tmp_path):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the source"]):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
    files = installed(*source.glob("dist/*.whl"), site)
    assert files == installed(f"git+{source.as_uri()}", tmp_path / "from_git")
    assert len([path for path in files if path.suffix == ".py"]) == len(
        [path for name in SHIPPED for path in (ROOT / name).rglob("*.py")]
    )

    shutil.copytree(ROOT / "examples" / "own_project", project)
    for name in ("models", "configs"):
        (project / name).mkdir()
        (project / name / "__init__.py").write_text("raise SystemExit('the wrong package was imported')")
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = (
        "import diffusion.data, diffusion.models.gaussian as m; print(m.__file__, "
        "len(diffusion.data.digits().splits['val']))"
    )
    assert run(sys.executable, "-c", script, **options).split() == [str(site / "diffusion/models/gaussian.py"), "360"]
    moons = "--config-dir", "conf", "experiment=moons", "trainer.max_steps=800"  # as in docs/extending.md, but shorter
    run(site / "bin" / "diffusion-train", *moons, "trainer.val_passes=200", "run_dir=run", **options)
    assert summary(project / "run")["val/bits_per_dim"] < 1.1  # the best single Gaussian scores 1.36
