"""A model keeps to the sentence encoder that it was fitted with."""

import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.tables import text_encodings

TEXTS = pd.DataFrame({"text": [f"{word} film {at}" for at in range(15) for word in ("ok", "bad")]})
LABELS = np.arange(30) % 2


class Library:
    """Stands in for sentence-transformers. A model's weights are a file's text, or its revision."""

    __version__ = "6.0.0"

    def __init__(self):
        self.newest = "first"
        self.fetched = []

    def SentenceTransformer(self, source, revision=None):
        if Path(source).is_dir():
            weights = Path(source, "weights").read_text()
        else:
            weights = revision or self.newest
            self.fetched.append((source, revision))

        def embed(word):
            return np.random.default_rng(zlib.crc32(f"{weights} {word}".encode())).normal(size=16)

        return SimpleNamespace(
            encode=lambda texts: [sum(map(embed, text.split())) for text in texts],
            max_seq_length=12,
            tokenizer=lambda texts, **_: {"input_ids": [["<", *one.split(), ">"] for one in texts]},
            model_card_data=SimpleNamespace(base_model_revision=weights),
        )


@pytest.fixture
def library(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sentence_transformers", library := Library())
    monkeypatch.setattr(text_encodings, "_last_loaded", None)
    monkeypatch.chdir(tmp_path)
    Path("encoder").mkdir()
    Path("encoder/weights").write_text("own")
    Path("elsewhere").mkdir()
    return library


def saved(encoder):
    """Fit and save a model. Give its answers, and what predicts as a new process would."""
    model = nk.AutoClassifier(n_neighbors=3, kinds={"text": "text"}, text_encoder=encoder)
    path = Path("model.nk").resolve()
    nk.save(model.fit(TEXTS, LABELS), path)

    def predict():
        text_encodings._last_loaded = None
        return nk.load(path).predict_proba(TEXTS).tolist()

    return model.predict_proba(TEXTS).tolist(), predict


def test_a_folder_stays_a_folder(library, monkeypatch, tmp_path):
    expected, predict = saved("encoder")
    monkeypatch.chdir("elsewhere")
    assert predict() == expected
    (tmp_path / "encoder").rename("encoder")
    assert predict() == expected
    Path("encoder").rename("gone")
    with pytest.raises(FileNotFoundError, match=r"Copy it to .*encoder or .*elsewhere"):
        predict()
    assert library.fetched == []


@pytest.mark.parametrize("is_loaded", [False, True])
def test_texts_beyond_the_window_are_counted(library, is_loaded):
    encoder = library.SentenceTransformer("small") if is_loaded else "small"
    model = nk.AutoClassifier(n_neighbors=3, kinds={"text": "text"}, text_encoder=encoder)
    texts = TEXTS.copy()
    texts.loc[0, "text"] = "a " * 10
    assert model.fit(texts, LABELS).notes_ == {}
    texts.loc[1:3, "text"] = "a " * 11
    assert model.fit(texts, LABELS).notes_ == {
        "text": "the encoder reads only the first 12 tokens, which cuts short 3 of 30 texts"
    }


def test_changed_weights_are_noticed(library):
    _, predict = saved("encoder")
    Path("encoder/weights").write_text("retrained")
    with pytest.raises(ValueError, match="has changed since the model was fitted"):
        predict()


def test_the_revision_is_kept_and_a_folder_cannot_pose_as_it(library):
    expected, predict = saved("small")
    library.newest = "second"
    assert predict() == expected
    assert library.fetched == [("small", None), ("small", "first")]
    Path("encoder").rename("small")
    with pytest.raises(ValueError, match="has changed"):
        predict()


def test_a_library_that_would_run_a_folders_code_is_refused(library):
    library.__version__ = "5.7.0"
    with pytest.raises(ImportError, match="runs code"):
        saved("encoder")
