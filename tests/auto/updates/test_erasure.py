"""What a forgotten row leaves in a file or a pickle."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import nearkin as nk

RNG = np.random.default_rng(0)
WORDS = RNG.choice([f"word{number}" for number in range(30)], (120, 5))
X = pd.DataFrame(
    {
        "x": RNG.normal(size=120),
        "town": ["Zanzibar", *RNG.choice(["Ayr", "Bath", "Cork"], 119)],
        "note": ["quokka xylophone word1 word1 marmalade", *map(" ".join, WORDS[1:])],
        "same": "always",
    }
)
Y = X["x"].to_numpy() + (WORDS == "word3").any(axis=1) + (X["town"] == "Ayr").to_numpy()
LABELS = np.array(["platypus", *np.where(Y[1:] > 0.5, "high", "low")])
SECRETS = ["zanzibar", "quokka", "xylophone", "marmalade", "platypus"]


@pytest.fixture
def stored_words(tmp_path):
    def stored_words(model, words=SECRETS):
        nk.save(model, tmp_path / "model.nk")
        content = ((tmp_path / "model.nk").read_bytes() + pickle.dumps(model)).lower()
        codecs = "utf-8", "utf-32-le"
        return [word for word in words if any(word.encode(one) in content for one in codecs)]

    return stored_words


@pytest.fixture(scope="module")
def regressor():
    return nk.AutoRegressor().fit(X, Y)


@pytest.mark.parametrize(
    "rows", [X, pa.table(X.astype({"town": "category"}))], ids=["pandas", "Arrow dictionary"]
)
def test_words_levels_and_classes_go_with_their_last_row(rows, stored_words):
    model = nk.AutoClassifier().fit(rows, LABELS)
    assert stored_words(model) == SECRETS
    assert stored_words(model.forget([0])) == []


def test_a_pair_of_common_words_goes_with_its_last_row(stored_words):
    rows = X.assign(note=["blue moon", "moon river blue", *X["note"][2:]])
    model = nk.AutoRegressor().fit(rows, Y)
    assert stored_words(model, ["blue moon"])
    assert stored_words(model.forget(0), ["blue moon", "moon river"]) == ["moon river"]


def test_a_forgotten_key_is_like_one_never_seen(regressor):
    model = copy.copy(regressor).forget(0)
    unseen = X[:1].assign(town="Timbuktu", note="aardvark banjo word1 word1 custard")
    assert_array_equal(model.predict_interval(X[:1]), model.predict_interval(unseen))
    assert regressor.predict(X[:1]) != regressor.predict(unseen)
    code = regressor._output().schema.encodings["town"].levels.index("zanzibar")
    before, after = (
        [
            member.embedding.supervised.target_encodings[0][code].any()
            for member in one._output().members
            if member.embedding.scaling != "none"
        ]
        for one in (regressor, model)
    )
    assert any(before)
    assert not any(after)


def test_the_other_rows_keep_their_coordinates(regressor):
    ensemble = copy.copy(regressor).forget([0, 5, 6])._output()
    features = ensemble.schema.encode(ensemble.raw_rows.rows(ensemble.schema))
    for member in ensemble.members:
        assert not abs(
            member.embedding.transform(features) - member.model._fitted().index.rows()
        ).sum()


def test_a_key_stays_until_the_last_of_its_rows_goes(regressor, stored_words):
    model = copy.copy(regressor).forget(7).partial_fit(X[:1], [0.0]).forget(0)
    assert "zanzibar" in model._output().schema.encodings["town"].levels
    assert stored_words(model.forget(120)) == []


def test_late_keys_are_erased_too(regressor, stored_words):
    late = X[1:41].assign(town="Timbuktu", note="aardvark word2", same="changed")
    words = ["timbuktu", "aardvark", "changed"]
    model = copy.copy(regressor).forget(7).partial_fit(late, np.full(40, 50.0))
    assert set(model._output().schema.late_encodings) == {"town", "note", "same"}
    assert stored_words(model.forget(range(120, 159)), words) == words
    assert stored_words(model.forget(159), words) == []


def test_an_erased_level_can_be_learned_again(regressor):
    rows = X[1:61].assign(town="Zanzibar")
    model = copy.copy(regressor).forget(0).partial_fit(rows[:50], np.full(50, 50.0))
    assert model.predict(rows[50:]).mean() > 40


def test_plain_estimators_and_indexes_keep_no_trace(stored_words):
    model = nk.KNeighborsClassifier(metric="gower").fit(X, LABELS)
    index = nk.Index(X, "gower")
    assert stored_words(model) == SECRETS
    assert stored_words(index) == SECRETS[:-1]
    model.forget(0).predict(X[:1])
    index.remove([0])
    index.search(X[:1], 1)
    assert stored_words(model) == stored_words(index) == []


def test_editing_erases_the_keys_of_the_rows_it_drops_and_still_knows_those_rows(stored_words):
    labels = np.where(X["x"] > 0, "high", "low")
    labels[0] = "low" if labels[0] == "high" else "high"
    rows = X.assign(x=np.sign(X["x"]) + X["x"])
    model = nk.AutoClassifier(edit=True).fit(rows, labels)
    assert 0 not in model.ids_
    assert stored_words(model) == []
    with pytest.raises(ValueError, match="these very rows"):
        nk.evaluate(model, rows, labels, cv="prefit")


def test_a_condensed_model_keeps_the_levels_that_its_prototypes_stand_for():
    rng = np.random.default_rng(0)
    codes = rng.integers(100, size=1000)
    rows = pd.DataFrame({"shop": [f"s{code}" for code in codes], "x": rng.normal(size=1000)})
    model = nk.AutoClassifier(condense=True).fit(rows[:800], codes[:800] % 2)
    assert len(model.ids_) < 50
    assert model.score(rows[800:], codes[800:] % 2) > 0.95


@pytest.mark.parametrize("model", [nk.AutoRegressor(), nk.KNeighborsRegressor()])
@pytest.mark.parametrize(("dtype", "message"), [(int, "flatnonzero"), (bool, "integer ids")])
def test_a_mask_is_not_taken_for_ids(model, dtype, message):
    X = np.random.default_rng(0).normal(size=(40, 2))
    model.fit(X, X[:, 0])
    with pytest.raises(ValueError, match=message):
        model.forget((X[:, 0] > 0).astype(dtype))
    assert model.ids_.tolist() == list(range(40))


def test_a_fragment_goes_though_its_rows_have_no_known_word(stored_words):
    notes = ["zanzibar", "zanzibari", *(f"a common note {number}" for number in range(1000))]
    model = nk.AutoRegressor(metric="cosine", kinds={"note": "text"})
    model.fit(pd.DataFrame({"note": notes}), np.arange(len(notes)) % 3)
    assert stored_words(model, ["#zanzi"])
    assert not stored_words(model.forget([0, 1]), ["zanzi"])
