"""Made-up tables of the kinds on which a report or a list of suspects can go wrong."""

import numpy as np
import pandas as pd

CLASS_OPENING = "Hardware > Computers > Laptops > Spares > "
MESSAGE_OPENING = "Dear customer service team, I am writing to you today because of my order, "


def one_useful_column(n_rows):
    """Clean labels that follow one of 31 columns."""
    rows = np.random.default_rng(0).normal(size=(n_rows, 31)).round(4)
    return pd.DataFrame(rows).add_prefix("c").assign(label=np.where(rows[:, 17] > 0, "up", "down"))


def gems(n_rows):
    """Widely spread prices, with errors in proportion. The useful columns come last."""
    rng = np.random.default_rng(0)
    carat = rng.lognormal(-0.4, 0.6, n_rows).clip(0.2, 3).round(2)
    grade = rng.integers(0, 5, n_rows)
    price = 3000 * carat**1.7 * 1.2**grade * rng.lognormal(0, 0.1, n_rows)
    noise = {f"noise{number}": rng.random(n_rows).round(2) for number in range(9)}
    ids = [f"G-{number:06}" for number in rng.permutation(n_rows)]
    useful = {"grade": np.array(list("ABCDE"))[grade], "carat": carat}
    return pd.DataFrame({"sku": ids, **noise, **useful, "price": price.round()})


def many_classes(n_classes, rows_each=12):
    """Clusters on a grid, whose names differ only at the end."""
    rng = np.random.default_rng(0)
    numbers = rng.permutation(np.repeat(np.arange(n_classes), rows_each))
    x, y = (np.array(divmod(numbers, 7)) + rng.normal(0, 0.25, (2, len(numbers)))).round(3)
    labels = [f"{CLASS_OPENING}part ${number:02}$" for number in numbers]
    return pd.DataFrame({"x": x, "y": y, "label": labels})


def messages(n_rows, has_signal=True):
    """Long texts with a common opening, and enough rare words for a model to memorise them."""
    rng = np.random.default_rng(0)
    is_late = rng.random(n_rows) < 0.5
    topics = np.where(
        is_late, "which is late and still undelivered", "which came broken and dented"
    )
    texts = [
        f"{MESSAGE_OPENING}{topic if has_signal else ''} "
        + " ".join(f"word{number}" for number in rng.integers(0, n_rows * 2, 12))
        for topic in topics
    ]
    labels = np.where(is_late, "late", "damaged")
    return pd.DataFrame({"message": texts, "hour": rng.random(n_rows).round(3), "label": labels})
