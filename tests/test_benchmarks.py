"""The sweep, and the figures that the docs take from it."""

import json
from pathlib import Path

import pytest

from benchmarks import report, sweep
from benchmarks.experiments import Experiment
from tests.helpers import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/benchmarks.md"])
def test_the_docs_show_the_committed_results(page):
    text = (ROOT / page).read_text()
    assert "<!-- end -->" in text and report.fill(text) == text, "run python -m benchmarks.report"


def test_a_miss_is_marked_and_a_partial_sweep_has_no_mean(monkeypatch):
    monkeypatch.setattr(report, "RESULTS", Path())
    monkeypatch.setattr(report, "random_return", lambda env_id: 10)
    monkeypatch.setitem(report.EXPERIMENTS, "x", Experiment("gail --env-id X", 0.8, "normalised", seeds=(1, 2)))
    for seed, score, cells in [(1, 60, ["0.500, not run", "", "0.8"]), (2, 110, ["0.500, 1.000", "**0.750**"])]:
        Path(f"x__{seed}.json").write_text(json.dumps({"return": score, "expert_return": 110, "steps": 1}))
        assert report.row("x")[4 : 4 + len(cells)] == cells
    assert "missed" in report.row("x")[-1]


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_skips_what_is_done(monkeypatch, tmp_path):
    runs = {"bad": "ppo --gamma 2", "good": "ppo --num-envs 1 --num-steps 64 --total-timesteps 128"}
    monkeypatch.setattr(sweep, "EXPERIMENTS", {k: Experiment(v, episodes=2, seeds=(1,)) for k, v in runs.items()})
    monkeypatch.setattr(sweep, "RUNS", tmp_path / "runs")
    monkeypatch.setattr(sweep, "RESULTS", tmp_path / "results")
    with pytest.raises(SystemExit, match="1"):
        sweep.main()
    (path,) = Path("results").iterdir()
    assert path.name == "good__1.json" and [step for step, _ in json.loads(path.read_text())["curve"]] == [64, 128]
    path.write_text("kept")
    with pytest.raises(SystemExit, match="0"):
        sweep.main(only="good")
    assert path.read_text() == "kept"
