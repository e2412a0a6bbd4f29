"""Less work for the tests that fit Auto models and do not judge how good those are."""


def tune_quickly(monkeypatch):
    """Tune in few steps, and over few models."""
    monkeypatch.setattr("nearkin.auto.metric.learn._N_STEPS", 30)
    monkeypatch.setattr("nearkin.auto.metric.train_networks._BASE_STEPS", 40)
    ks = {"distance_squared": (1, 5, 20), "tricube": (8,)}
    monkeypatch.setattr("nearkin.auto.tuning.selection._KS", ks)
    monkeypatch.setattr("nearkin.auto.tuning.selection._MAX_LINEAR_VALUES", 0)


def shorten_curves(monkeypatch):
    """Draw the learning curve from four small fits."""
    monkeypatch.setattr("nearkin.workflow.refit_curves._MAX_TRAIN_ROWS", 40)
    monkeypatch.setattr("nearkin.workflow.refit_curves._N_REPEATS", 2)
