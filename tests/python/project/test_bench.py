"""What the benchmarks print and check."""

import importlib

import pytest

from places import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


def test_a_ratio_is_that_of_the_medians_in_its_table(bench):
    harness, theirs, ours = bench("harness"), [9, 10, 12], [3, 8, 6]
    assert (harness.spread(theirs), harness.spread(ours)) == ("10.0 (9.0-12.0)", "6.00 (3.00-8.00)")
    assert harness.ratio(theirs, ours) == "1.67 (1.25-3.00)"


def test_every_row_of_step_is_in_a_part(bench, tmp_path):
    step = bench("step")
    assert {name for part in step.PARTS.values() for name in part} == set(step.contenders(tmp_path))


def test_reflow_must_agree_and_clip_when_it_is_said_to(bench):
    def result(loss=5.0, norm=80.0, later_norm=0.01):
        then = {"losses": [0.002], "norms": [later_norm]}
        return {"losses": [9.0, loss], "norms": [70.0, norm], "then": then}

    check = bench("reflow").require_agreement
    check(result(), result(loss=5.01))
    for ours, theirs, fault in [
        (result(), result(loss=5.2), "losses"),
        (result(), result(later_norm=0.02), "norms"),
        (result(norm=0.9), result(norm=0.9), "Not every step clips"),
        (result(later_norm=2), result(later_norm=2), "Not every step does not clip"),
    ]:
        with pytest.raises(RuntimeError, match=fault):
            check(ours, theirs)


def test_published_runs_are_predicted_within_their_bounds_and_as_the_manual_says(
    bench, scratch, capsys, monkeypatch
):
    def only_the_jobs_own(workload, machine):
        clips = workload.usage.updates_after_backward
        forecast = workload.forecast(workload.job.config, machine, clips=clips)
        return {True: forecast, False: forecast}

    monkeypatch.setattr("overspill._commands.cli.plan.forecast_both", only_the_jobs_own)
    bench("published").run(scratch)  # It raises outside the bounds.
    assert capsys.readouterr().out in (ROOT / "docs/predictions.md").read_text()


@pytest.mark.slow
def test_the_recipes_have_the_figures_of_todays_planner(bench, scratch, capsys):
    recipes = bench("recipes")
    recipes.print_table(recipes.plans_by_ram(scratch))
    assert capsys.readouterr().out in (ROOT / "docs/70b.md").read_text()
    recipes.print_lockstep(scratch)
    assert capsys.readouterr().out in (ROOT / "docs/recipes.md").read_text()
