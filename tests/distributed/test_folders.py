"""Saving a cluster's model to a folder, and opening it again."""

import os
import shutil
import signal
import sys
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import nearkin as nk
from nearkin.algorithms.graph import algorithm as graph
from nearkin.cli import main
from nearkin.distributed import index as index_module
from nearkin.distributed.runners import Threads
from nearkin.storage import container, folders
from nearkin.storage.documents import read_value, write_value
from nearkin.storage.stored_names import IN_FOLDERS

# The folders in `RELEASED` hold these. RandomState's streams never change.
RANDOM = np.random.RandomState(0)
ROWS = RANDOM.randint(0, 6, (120, 3)).astype(float)
QUERIES = RANDOM.randint(0, 12, (25, 3)) / 2
LABELS = RANDOM.choice(["a", "b", "c"], 120, p=[0.6, 0.3, 0.1])
SAMPLE_WEIGHT = RANDOM.choice([0, 0.5, 1, 2], 120)
SHARDED = da.from_array(ROWS, ((3, 0, 70, 47), 3))
RELEASED = Path(__file__).parents[1] / "model_files" / "folders_v3"
ESTIMATORS = {
    "KNeighborsClassifier": ({"class_weight": "balanced", "tie_break": "nearest"}, LABELS),
    "KNeighborsRegressor": (
        {"aggregate": "median", "weights": "distance", "n_neighbors": 9},
        ROWS[:, 0],
    ),
}


def fitted(name, package=nk.distributed, rows=SHARDED):
    if name == "Index":
        return package.Index(rows, "minkowski", {"p": 1})
    parameters, y = ESTIMATORS[name]
    return getattr(package, name)(**parameters).fit(rows, y, SAMPLE_WEIGHT)


def assert_right_answers(model):
    name = type(model).__name__
    if name == "Index":
        found = dask.compute(*model.search(QUERIES, 7))
        oracle.assert_nearest(found, oracle.distances(QUERIES, ROWS, "manhattan"), 7)
        return
    plain = fitted(name, nk, ROWS)
    assert (model.n_samples_fit_, model.n_features_in_) == ROWS.shape
    for method in {"predict", "predict_proba"} & set(dir(model)):
        assert_array_equal(
            getattr(model, method)(QUERIES).compute(), getattr(plain, method)(QUERIES)
        )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shards_in(folder):
    return sorted(folder.glob("shard-*.nk"))


@pytest.fixture
def folder(client, tmp_path):
    nk.save(fitted("KNeighborsClassifier"), tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def on_threads(monkeypatch):
    """Work as if there were no client, so that a test's patches reach the tasks."""
    monkeypatch.setattr(index_module, "runner_for", lambda client: Threads())
    with dask.config.set(scheduler="threads"):
        yield


@pytest.mark.parametrize("name", IN_FOLDERS)
def test_the_workers_save_and_load_a_model(client, name, tmp_path, monkeypatch):
    model, touched = fitted(name), []
    for function in container.read, container.write:

        def noting(path, *others, function=function):
            touched.append(Path(path).name)
            return function(path, *others)

        monkeypatch.setattr(container, function.__name__, noting)
    monkeypatch.chdir(tmp_path)  # The workers stay where they are.
    nk.save(model, "model")
    loaded = nk.load("model")
    assert touched == ["manifest.nk"] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert type(loaded) is type(model)
    assert_right_answers(loaded)
    if name in ESTIMATORS:
        assert loaded.get_params() == model.get_params()


@pytest.mark.parametrize("name", IN_FOLDERS)
def test_a_released_folder_opens(client, name):
    assert_right_answers(nk.load(RELEASED / name))


def test_it_opens_on_another_number_of_workers(folder):
    settings = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_kwargs": {"dashboard": False}}
    settings |= dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with (
        LocalCluster(n_workers=3, threads_per_worker=1, processes=False, **settings) as cluster,
        Client(cluster, set_as_default=False) as other,
    ):
        with other.as_current():
            loaded = nk.load(folder)
        assert sum(map(len, other.has_what().values())) >= 3
        assert_right_answers(loaded)


def test_a_loaded_model_knows_its_columns_and_chooses_k(client, tmp_path):
    frame = dd.from_pandas(pd.DataFrame(ROWS, columns=list("uvw")), 3)
    model = nk.distributed.KNeighborsRegressor().fit(frame, ROWS[:, 0])
    nk.save(model, tmp_path)
    loaded = nk.load(tmp_path)
    queries = pd.DataFrame(QUERIES, columns=list("uvw"))
    assert loaded.choose(queries[list("wuv")], QUERIES[:, 0], [1, 9]) == model.choose(
        queries, QUERIES[:, 0], [1, 9]
    )


def test_an_estimator_that_is_not_fitted(tmp_path):
    model = nk.distributed.KNeighborsClassifier(3, memory="1GB")
    nk.save(model, tmp_path)
    assert vars(nk.load(tmp_path)) == vars(model)


def test_the_workers_map_their_shards(client, tmp_path):
    rows = np.random.default_rng(0).random((100_000, 3))
    nk.save(nk.distributed.Index(da.from_array(rows, (50_000, 3))), tmp_path)
    loaded = nk.load(tmp_path, mmap=True)
    if sys.platform == "linux":
        mapped = client.run(lambda: [one.path for one in psutil.Process().memory_maps()])
        assert set(map(str, shards_in(tmp_path))) <= set().union(*mapped.values())
    assert_array_equal(loaded.search(rows[::9999], 1)[1].compute()[:, 0], range(0, 100_000, 9999))


def test_a_graph_is_not_built_again(on_threads, tmp_path, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(2100, 12))
    sharded = da.from_array(rows[100:], (1000, 12))
    index = nk.distributed.Index(sharded, algorithm="graph", recall=0.9)
    nk.save(index, tmp_path)
    monkeypatch.setattr(graph, "build_nodes", None)
    found, expected = (
        dask.compute(*one.search(rows[:100], 10)) for one in (nk.load(tmp_path), index)
    )
    assert_array_equal(found, expected)
    with pytest.raises(TypeError, match="not callable"):
        nk.distributed.Index(sharded, algorithm="graph", recall=0.9)


def test_saving_over_a_model_leaves_none_of_its_rows(folder):
    (folder / "notes.txt").write_text("mine")
    killed = folder / f".shards.{folders.new_fit_id()}.partial"
    killed.mkdir()
    shutil.copy(shards_in(folder)[1], killed)
    assert ROWS[3:73].tobytes() in b"".join(map(Path.read_bytes, shards_in(folder)))
    nk.save(nk.distributed.Index(ROWS[:3]), folder)
    files = contents(folder)
    assert len(files) == 3
    assert files["notes.txt"] == b"mine"
    assert ROWS[3:73].tobytes() not in b"".join(files.values())
    assert len(nk.load(folder)) == 3


@pytest.mark.parametrize("is_same_model", [False, True])
@pytest.mark.parametrize("step", ["write_value", "replace_file"])
@pytest.mark.parametrize("failing", ["-1.nk", "manifest.nk"])
def test_a_failed_save_changes_nothing(
    on_threads, tmp_path, monkeypatch, step, failing, is_same_model
):
    old = fitted("Index")
    nk.save(old, tmp_path)
    before, function = contents(tmp_path), getattr(folders, step)

    def fail(path, *others):
        if path.name.endswith(failing):
            raise OSError("The disk is full.")
        function(path, *others)

    monkeypatch.setattr(folders, step, fail)
    with dask.config.set(num_workers=1), pytest.raises(OSError, match="disk is full"):
        nk.save(old if is_same_model else nk.distributed.Index(SHARDED + 1), tmp_path)
    assert contents(tmp_path) == before


def test_workers_that_do_not_share_the_folder(folder, monkeypatch):
    model, before, files = nk.load(folder), contents(folder), index_module._Layout.files
    # To the workers, the client's path leads nowhere.
    monkeypatch.setattr(index_module._Layout, "files", lambda self, path: files(self, path / "x"))
    monkeypatch.setattr(folders.ShardFile, "check_exists", lambda self: None)
    for call in [
        lambda: nk.save(model, folder),
        lambda: nk.save(model, folder.with_name("new")),
        lambda: nk.load(folder),
    ]:
        with pytest.raises(FileNotFoundError, match=r"A worker on .* must share that folder"):
            call()
    assert contents(folder) == before
    assert list(folder.parent.iterdir()) == [folder]


def test_a_clusters_model_needs_a_client(folder, on_threads):
    with pytest.raises(ValueError, match="there is no Dask client"):
        nk.load(folder)


def test_a_model_whose_client_is_closed_is_refused(client, folder):
    before = contents(folder)
    with Client(client.scheduler.address, set_as_default=False) as other:
        index = nk.distributed.Index(SHARDED, client=other)
    with pytest.raises(ValueError, match="client is closed"):
        nk.save(index, folder)
    assert contents(folder) == before


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def from_another_fit(path):
    nk.save(fitted("KNeighborsClassifier", rows=SHARDED + 1), other := path.parent / "other")
    shutil.copy(shards_in(other)[1], path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, r"lacks the shard shard-\w+-1.nk"),
        (flip_a_bit, "-1.nk is damaged"),
        (lambda path: shutil.copy(shards_in(path.parent)[2], path), "-1.nk holds another shard"),
        (from_another_fit, "-1.nk holds another shard"),
        (lambda path: nk.save(nk.Index(ROWS), path), "-1.nk does not hold a valid model"),
        (lambda path: path.with_name("manifest.nk").unlink(), "has no manifest.nk"),
        (lambda path: flip_a_bit(path.with_name("manifest.nk")), "manifest.nk is damaged"),
    ],
)
def test_a_damaged_folder_is_refused_and_mended_by_saving_again(folder, damage, message):
    model = nk.load(folder)
    damage(shards_in(folder)[1])
    with pytest.raises(nk.ModelFileError, match=message):
        nk.load(folder)
    nk.save(model, folder)
    assert nk.load(folder).n_samples_fit_ == len(ROWS)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(stray=1),
        lambda state: state.pop("labels"),
        lambda state: state.update(labels=state["labels"][:2], class_weights=np.ones(2)),
        lambda state: state.update(class_weights=np.ones(2)),
        lambda state: state["shards"].update(sizes=[3, 69, 48]),
        lambda state: state["shards"].update(sizes=[]),
        lambda state: state["shards"].update(fit_id="../other"),
        lambda state: state["shards"].pop("metric"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(folder, change):
    manifest = read_value(folder / "manifest.nk")
    change(manifest["state"])
    write_value(folder / "manifest.nk", manifest)
    with pytest.raises(nk.ModelFileError):
        nk.load(folder)


def test_what_cannot_be_saved_is_refused(client, tmp_path):
    model = fitted("KNeighborsRegressor")
    (tmp_path / "mine.txt").write_text("mine")
    for path, message in [
        (tmp_path, "holds other files"),
        (tmp_path / "mine.txt", "it is a file"),
        (tmp_path / "a" / "b", "does not exist"),
    ]:
        with pytest.raises(OSError, match=message):
            nk.save(model, path)
    with pytest.raises(TypeError, match="'weights', which holds the function sqrt"):
        nk.save(model.set_params(weights=np.sqrt), tmp_path / "model")
    model.note = "mine"
    with pytest.raises(TypeError, match="attribute 'note'"):
        nk.save(model, tmp_path / "model")
    assert contents(tmp_path) == {"mine.txt": b"mine"}


def test_a_part_of_a_folder_and_the_command_line_say_what_to_do(folder, capsys):
    with pytest.raises(nk.ModelFileError, match="load its folder"):
        nk.load(folder / "manifest.nk")
    assert main(["compile", str(folder)]) == 2
    assert "nearkin.load" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_lost_workers_shards_are_read_again(client, folder):
    model = nk.load(folder)
    nk.save(model, folder)  # This must leave the files that the model was read from.
    (holder, *_), *_ = client.who_has(model._index.shards).values()
    os.kill(client.run(os.getpid)[holder], signal.SIGKILL)
    assert_right_answers(model)
