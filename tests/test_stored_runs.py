"""What users stored with a release opens whole. A folder of tests/stored_runs is never changed once it is released."""

import shutil

import pytest

import diffusion
from tests.commands import report, rows, summary, train
from tests.support import ROOT

every_stored = pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests" / "stored_runs").glob("v*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)


@every_stored
def test_a_stored_run_scores_reports_and_goes_on(tmp_path, monkeypatch, stored):
    monkeypatch.chdir(stored)  # where its data is
    run, stored = shutil.copytree(stored / "run", tmp_path / "run"), stored / "run"
    report(run)
    assert f"{summary(stored)['val/bits_per_dim']:.4f}" in (run / "report.html").read_text(encoding="utf-8")
    (run / "summary.json").unlink()  # so that the stored weights are scored again
    train(f"resume={run}")
    assert {name: summary(run)[name] for name in summary(stored)} == pytest.approx(summary(stored), rel=1e-4)
    train(f"resume={run}", "trainer.max_steps=24")
    assert rows(run)[: len(rows(stored)) - 1] == rows(stored)[:-1]
    assert summary(run)["val/nelbo"] < summary(stored)["val/nelbo"]


@every_stored
def test_a_stored_export_and_fit_give_the_stored_evaluation(monkeypatch, stored):
    monkeypatch.chdir(stored)
    model = diffusion.load(stored / "export", device="cpu").using(fitted=stored / "eval")
    difference = model.score(limit=8).difference(stored / "eval")
    assert difference["test/difference_bits_per_dim"] == pytest.approx(0, abs=1e-3)
