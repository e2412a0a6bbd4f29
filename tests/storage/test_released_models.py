"""What a release has written opens in every later one, and the stored names never change."""

import io
import json
import pickle
import pickletools
import re
from pathlib import Path

import numpy as np
import pytest
import released_models
from released_models import CASES, LABELS, QUERIES, ROWS, SAVED, answers

import nearkin as nk
from nearkin.storage import container
from nearkin.storage.objects import class_of, known_keys
from nearkin.storage.stored_names import IN_FILES, IN_PICKLES

FOLDERS = sorted((Path(released_models.__file__).parents[1] / "model_files").glob("v*"))
LATEST = [one for one in FOLDERS if one.name.split("_")[0] == f"v{container.FORMAT_VERSION}"]
EXPECTED = {folder: json.loads((folder / "answers.json").read_text()) for folder in FOLDERS}


def for_each_released(suffix, names):
    paths = [folder / f"{name}{suffix}" for folder in FOLDERS for name in EXPECTED[folder]]
    return pytest.mark.parametrize(
        "path",
        [path for path in paths if path.stem in names],
        ids=lambda path: f"{path.parent.name}-{path.stem}",
    )


@pytest.fixture(autouse=True)
def _sentence_encoder():
    with released_models.sentence_encoder():
        yield


def assert_same(actual, expected, tolerance):
    if isinstance(expected, dict):
        assert set(actual) >= set(expected)
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance, nan_ok=True)
    else:
        assert actual == expected


def figures(diagnosis):
    """Give the numbers of a printed diagnosis: the verdict's in any order, and the table's."""
    verdict, table = (
        [float(one) for one in re.findall(r"-?\d+(?:\.\d+)?", part.replace("95% interval", ""))]
        for part in diagnosis.split("spread of distances")
    )
    return [sorted(verdict), table]


def assert_released_answers(model, path):
    name = path.stem
    # The Auto models compute their coordinates in float32, whose last bits depend on the CPU.
    tolerance = 1e-4 if name.startswith(("auto", "encoder")) else 1e-12
    actual, expected = answers(model, CASES[name][1]), EXPECTED[path.parent][name]
    if name.startswith("diagnosis"):  # Its words are today's, and its figures the stored ones.
        actual, expected = (one | {"repr": figures(one["repr"])} for one in (actual, expected))
    assert_same(actual, expected, tolerance)


def stored_objects(node):
    """Yield the name and the state of each object in a file's document."""
    if isinstance(node, dict):
        if "object" in node:
            yield node["object"]
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from stored_objects(item)


def outline(node):
    """Give a document without the numbers of its arrays, which follow the order of keys.

    The segments are left out too, since format 3 holds more of each.
    """
    if isinstance(node, dict):
        left_out = "array", "scalar", "segments"
        return {key: None if key in left_out else outline(node[key]) for key in node}
    return [outline(item) for item in node] if isinstance(node, list) else node


@for_each_released(".nk", SAVED)
def test_a_released_file_gives_its_answers(path):
    assert_released_answers(nk.load(path), path)


@for_each_released(".nk", SAVED)
def test_a_released_file_is_saved_again_with_the_same_names_and_keys(path, tmp_path):
    nk.save(nk.load(path), tmp_path / "again.nk")
    again, _ = container.read(tmp_path / "again.nk")
    original, _ = container.read(path)
    assert outline(again) == outline(original)


@for_each_released(".pickle", CASES)
def test_a_released_pickle_gives_its_answers(path):
    assert_released_answers(nk.load_pickle(path), path)


def test_a_compressed_joblib_file_of_a_release_opens():
    path = FOLDERS[0] / "callable_weights.joblib"
    assert_released_answers(nk.load_pickle(path), path)


@for_each_released(".pickle", CASES)
def test_a_new_pickle_names_no_module_of_ours(path):
    data = pickle.dumps(nk.load_pickle(path))
    texts = [text for _, text, _ in pickletools.genops(io.BytesIO(data)) if isinstance(text, str)]
    assert not [text for text in texts if text.startswith("nearkin.")]
    assert_released_answers(pickle.loads(data), path)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_model_with_a_callable_metric_pickles(protocol):
    model = nk.KNeighborsClassifier(metric=np.dot).fit(ROWS, LABELS)
    again = pickle.loads(pickle.dumps(model, protocol))
    np.testing.assert_array_equal(again.kneighbors(QUERIES), model.kneighbors(QUERIES))


def test_every_stored_class_is_in_a_file_of_the_latest_format():
    documents = [container.read(path)[0] for folder in LATEST for path in folder.glob("*.nk")]
    assert {name for name, _ in stored_objects(documents)} == set(IN_FILES)


def test_every_stored_key_is_in_a_file_or_a_pickle_of_the_latest_format(monkeypatch):
    documents = [container.read(path)[0] for folder in LATEST for path in folder.glob("*.nk")]
    objects = list(stored_objects(documents))
    unpickle = nk._unpickle

    def noting(name, state=None):
        objects.append((name, state or {}))
        return unpickle(name, state)

    monkeypatch.setattr(nk, "_unpickle", noting)
    for path in (path for folder in LATEST for path in folder.glob("*.pickle")):
        if path.stem not in SAVED:
            pickle.loads(path.read_bytes())

    def covered(name, keys):
        # The estimators inherit their optional keys, so one estimator stands for all.
        entry = IN_PICKLES[name]
        shared = {*entry.optional.split(), *entry.defaults} if entry.kind == "estimator" else ()
        return {("any estimator" if key in shared else name, key) for key in keys}

    assert {name for name, _ in objects} == set(IN_PICKLES)
    wanted = set().union(*(covered(name, known_keys(IN_PICKLES[name])) for name in IN_PICKLES))
    found = set().union(*(covered(name, state) for name, state in objects))
    # Only the Auto models store a `Rule`, and they leave these two at their defaults.
    assert wanted - found == {("Rule", "tie_break"), ("Rule", "radius")}


def test_a_released_folder_is_never_written_again(tmp_path):
    with pytest.raises(FileExistsError):
        released_models.write_all(tmp_path, ["index"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_table_keeps_every_released_name_and_key(folder):
    released = json.loads((folder / "names.json").read_text())
    for name, keys in released.items():
        assert set(known_keys(IN_PICKLES[name])) >= set(keys), name
        added = set(IN_PICKLES[name].keys.split()) - set(keys)
        assert added <= set(IN_PICKLES[name].defaults), name


@pytest.mark.parametrize("name", [name for name in IN_FILES if IN_FILES[name].kind == "estimator"])
def test_the_table_has_every_parameter_of_an_estimator(name):
    entry = IN_FILES[name]
    keys = {entry.renamed.get(key, key) for key in [*entry.keys.split(), *entry.defaults]}
    assert set(class_of(name)().get_params()) == keys


def assert_keys_are_checked(document, arrays, class_name, state, path):
    def assert_refused(message):
        container.write(path, document, arrays)
        with pytest.raises(nk.ModelFileError, match=message):
            nk.load(path)

    state["stray"] = 1
    assert_refused(f"{class_name} has the unknown key 'stray'")
    del state["stray"]
    entry = IN_FILES[class_name]
    required = [key for key in state if key not in [*entry.defaults, *entry.optional.split()]]
    for key in required[:1] + required[-1:]:
        value = state.pop(key)
        assert_refused(f"{class_name} lacks the key '{key}'")
        state[key] = value


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_key_too_many_or_too_few_is_refused(folder, tmp_path):
    paths = [folder / f"{name}.nk" for name in EXPECTED[folder] if name in SAVED]
    checked = set()
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        document, arrays = container.read(path)
        for class_name, state in dict(stored_objects(document)).items():
            if class_name not in checked:
                checked.add(class_name)
                assert_keys_are_checked(document, arrays, class_name, state, tmp_path / "new.nk")
    assert checked


def test_an_unknown_class_is_refused(tmp_path):
    container.write(tmp_path / "model.nk", {"object": ["Evaluation", {}]}, [])
    with pytest.raises(nk.ModelFileError, match="No class is stored under the name 'Evaluation'"):
        nk.load(tmp_path / "model.nk")


def test_a_users_attribute_is_refused_by_save_and_kept_by_pickle(tmp_path):
    model = nk.KNeighborsClassifier().fit(ROWS, LABELS)
    model.note = "mine"
    with pytest.raises(TypeError, match="attribute 'note'"):
        nk.save(model, tmp_path / "model.nk")
    assert pickle.loads(pickle.dumps(model)).note == "mine"


def test_a_partly_fitted_estimator_can_be_pickled():
    model = released_models.OwnClassifier()
    model.classes_ = ["a"]
    assert pickle.loads(pickle.dumps(model)).classes_ == ["a"]


def test_a_released_pickle_of_protocol_0_opens():
    path = FOLDERS[0] / "lsh_classifier.protocol0"
    assert_released_answers(nk.load_pickle(path), path)


def test_a_pickled_diagnosis_names_no_module_of_ours():
    diagnosis = nk.diagnostics.diagnose(ROWS, LABELS)
    data = pickle.dumps(diagnosis)
    assert b"nearkin." not in data
    assert pickle.loads(data).to_dict() == diagnosis.to_dict()
