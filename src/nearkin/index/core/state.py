"""What a model file or a pickle holds of an index, and the checks on reading it.

Exact structures depend on the CPU and are quickly built again, so only their rows are stored.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from nearkin.algorithms.config import SEARCH_PARAM_NAMES, SearchParams
from nearkin.algorithms.devices import why_unusable
from nearkin.algorithms.rows import keep_columns
from nearkin.index.core.snapshot import Snapshot
from nearkin.index.validation import checked_ids


def state_of(snapshot: Snapshot) -> dict[str, Any]:
    """Give the live rows and what is needed to search them, with no trace of removed rows."""
    snapshot = snapshot.compacted()
    config = snapshot.config
    space = config.space
    rows = snapshot.rows()
    ids = snapshot.ids()
    if config.is_precomputed and len(ids) < snapshot.next_id:
        rows = keep_columns(rows, ids)
    used_words = (
        np.intersect1d(list(space.category_texts), rows).tolist() if space.category_texts else []
    )
    segments = None
    if config.may_be_approximate:
        segments = [(segment.n_live, segment.algorithm.state()) for segment in snapshot.segments]
    return {
        "rows": rows,
        "ids": ids,
        "next_id": snapshot.next_id,
        "metric": space.name,
        "metric_params": space.parameters,
        "spellings": {number: space.category_texts[number] for number in used_words},
        "segments": segments,
        **vars(config.params),
    }


def search_params(state: dict[str, Any]) -> SearchParams:
    """Give the stored parameters. A model from a GPU is searched on the CPU where there is none."""
    params = SearchParams(**{name: state[name] for name in SEARCH_PARAM_NAMES})
    if params.device != "cpu" and why_unusable(params.device):
        return replace(params, device="cpu")
    return params


def restored(empty: Snapshot, rows: Any, state: dict[str, Any]) -> Snapshot:
    """Fill an empty snapshot with the checked rows of a state, under their stored ids."""
    ids = checked_ids(state["ids"], "ids")
    next_id = int(state["next_id"])
    if (
        not np.array_equal(ids, state["ids"])
        or len(ids) != rows.shape[0]
        or ids.min(initial=0) < 0
        or ids.max(initial=-1) >= next_id
    ):
        raise ValueError("The stored ids do not fit the stored rows.")
    if empty.config.is_precomputed and next_id != rows.shape[1]:
        raise ValueError("The stored ids do not fit the stored distances.")
    empty.config.space.category_texts.update(state["spellings"])
    if state["segments"] is None:
        snapshot = empty.added(rows, ids)
    else:
        snapshot = empty.restored(rows, ids, state["segments"])
    return replace(snapshot, next_id=next_id)
