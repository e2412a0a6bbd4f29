"""`nearkin fit --cost` and `--balanced`, and what the other commands do with such a model."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import nearkin as nk
from nearkin.cli import main

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(120, 2)), columns=["a", "b"])
LEVELS = np.digitize(X["a"] + RNG.normal(size=120), [0.3, 1.3])


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        status = main(list(arguments))
        out, err = capsys.readouterr()
        assert status == code, err
        return " ".join(err.split()) if code else out

    return run


@pytest.fixture
def fit(run):
    def fit(labels, *flags, code=0):
        X.assign(y=np.array(labels)[LEVELS]).to_csv("rows.csv", index=False)
        return run("fit", "rows.csv", "--target", "y", "--out", "model.nk", *flags, code=code)

    return fit


@pytest.mark.parametrize(
    ("labels", "typed", "costs"),
    [
        (["Good", "Fair", "Bad"], ["bad=10", "FAIR = 2.5"], {"Bad": 10, "Fair": 2.5}),
        ([1, 0, -1], ["-1=5", "0.0=2"], {-1: 5, 0: 2}),
        (["<=50K", ">50K", "a=1"], ["<=50K=3", "a=1=4"], {"<=50K": 3, "a=1": 4}),
        ([0.5, 1.5, 2.5], ["2.50=7"], {"2.5": 7}),
        (["no", "no", "yes"], ["true=4"], {"yes": 4}),
    ],
)
@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_a_class_is_named_as_in_a_file(fit, labels, typed, costs):
    flags = [part for one in typed for part in ("--cost", one)]
    fit(labels, *flags, "--no-score", "--task", "classification")
    assert nk.load("model.nk").costs == costs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cost", "awful=2"], "--cost 'awful' is not a class of the model, which has 'bad'"),
        (["--cost", "10"], "such as bad=2.5; got '10'"),
        (["--cost", "bad=much"], "such as bad=2.5"),
        (["--cost", "bad=-1"], "--cost gives the class 'bad' the cost -1"),
        (["--cost", "bad=nan"], "--cost gives the class 'bad' the cost nan"),
        (["--cost", "bad=2", "--cost", "Bad=3"], "two costs"),
        (["--cost", "bad=2", "--balanced"], "leave out either"),
    ],
)
def test_bad_costs_are_refused(fit, flags, message):
    assert message in fit(["good", "fair", "bad"], *flags, code=2)


def test_an_amount_has_no_costs(fit):
    assert "are for classes" in fit(
        [0.5, 1.5, 2.7], "--task", "regression", "--cost", "1=2", code=2
    )


@pytest.mark.usefixtures("quick_tuning", "short_curves")
def test_the_summary_and_the_report_give_the_costs(fit, tmp_path):
    out = fit(["good", "fair", "<b>bad"], "--cost", "<b>bad=10", "--report", "page.html")
    assert "Missing a row costs 10 for <b>bad, 1 for fair, 1 for good." in out
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "costs 10 for &lt;b&gt;bad" in page
    assert "mean cost" in out
    assert "mean cost" in page


def test_balancing_sets_costs_and_leaves_the_probabilities(fit):
    summary = json.loads(fit(["good", "fair", "bad"], "--balanced", "--no-score", "--json"))
    shares = dict(zip(["good", "fair", "bad"], np.bincount(LEVELS) / 120, strict=True))
    assert summary["costs"] == pytest.approx({name: 1 / 3 / one for name, one in shares.items()})
    balanced = nk.load("model.nk").predict_proba(X + 0.1)
    fit(["good", "fair", "bad"], "--no-score")
    assert_array_equal(balanced, nk.load("model.nk").predict_proba(X + 0.1))


def test_predict_decides_by_cost_and_a_threshold_overrules_it_for_one_class(fit, run):
    fit(["good", "fair", "bad"], "--cost", "bad=10", "--cost", "fair=3", "--no-score")
    (X + 0.1).to_csv("new.csv", index=False)
    out = pd.read_csv(io.StringIO(run("predict", "model.nk", "new.csv")))
    assert_array_equal(out["prediction"], nk.load("model.nk").predict(X + 0.1))

    flags = "--positive", "bad", "--threshold", "0.4"
    out = pd.read_csv(io.StringIO(run("predict", "model.nk", "new.csv", *flags)))
    others = np.where(3 * out["probability_fair"] > out["probability_good"], "fair", "good")
    assert_array_equal(out["prediction"], np.where(out["probability_bad"] >= 0.4, "bad", others))
