"""Seeded tables whose rows depend on each other, by time or by group."""

import numpy as np
import pandas as pd


def months(seed=0, n_rows=300):
    """Give a monthly random walk with drift, and a column of noise."""
    rng = np.random.default_rng(seed)
    dates = pd.date_range("1990-01-01", periods=n_rows, freq="MS")
    X = pd.DataFrame({"date": dates, "noise": rng.normal(size=n_rows)})
    return X, np.cumsum(rng.normal(0.15, 1, n_rows))


def visits(seed=0, n_patients=50, first=0, as_words=False):
    """Give eight visits of each patient. Patients differ in level."""
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(n_patients), 8)
    dose = rng.normal(size=len(patients))
    y = dose + rng.normal(0, 2, n_patients)[patients] + rng.normal(0, 0.3, len(patients))
    names = [f"p{first + one}" for one in patients] if as_words else first + patients
    return pd.DataFrame({"who": names, "dose": dose}), y


def shops(seed=0, n_shops=24, n_weeks=30):
    """Give a panel, in which each shop has a level of its own and all sales rise."""
    rng = np.random.default_rng(seed)
    shop, week = np.divmod(np.arange(n_shops * n_weeks), n_weeks)
    price = rng.normal(size=len(shop))
    y = rng.normal(0, 3, n_shops)[shop] + 0.2 * week - price + rng.normal(0, 0.3, len(shop))
    dates = pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * week, "D")
    return pd.DataFrame({"shop": [f"s{one}" for one in shop], "date": dates, "price": price}), y
