"""Made-up tables whose truth is known."""

import numpy as np
import pandas as pd


def customers(n_rows, seed=0):
    """Mixed columns with gaps; `spend` depends on income, region and membership alone."""
    rng = np.random.default_rng(seed)
    income = np.round(rng.lognormal(7.5, 0.6, n_rows), 1)
    region = rng.choice(["north", "south", "Zürich", "NA"], n_rows)
    member = rng.random(n_rows) < 0.4
    spend = 30 * np.log(income) + 25 * (region == "south") - 20 * member + rng.normal(0, 4, n_rows)
    frame = pd.DataFrame(
        {
            "id": 5000 + 7 * rng.permutation(n_rows),
            "income": np.where(rng.random(n_rows) < 0.04, np.nan, income),
            "noise": np.round(rng.normal(0, 1000, n_rows), 2),
            "rate": np.round(rng.random(n_rows), 2),
            "region": region,
            "member": member,
            "branch": rng.choice(["007", "07", "012"], n_rows),
            "joined": np.datetime64("2020-01-01") + rng.integers(0, 900, n_rows),
            "country": "UK",
        }
    )
    return frame, pd.Series(np.round(spend, 2), name="spend")


def tiers(spend):
    return pd.Series(
        np.array(["None", "gold", "top"])[np.searchsorted([210, 240], spend)], name="tier"
    )


def reviews(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    is_good = rng.random(n_rows) < 0.5
    filler = [f"word{number}" for number in range(150)]
    keywords = np.where(
        is_good, rng.choice(["great", "superb"], n_rows), rng.choice(["awful", "poor"], n_rows)
    )
    texts = [" ".join(rng.permutation([word, *rng.choice(filler, 7)])) for word in keywords]
    return pd.DataFrame({"review": texts, "length": rng.normal(size=n_rows)}), is_good
