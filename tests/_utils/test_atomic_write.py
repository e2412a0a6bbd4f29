"""Atomic file writes."""

from pathlib import Path

import pytest

from nearkin._utils.files import atomic_write


def test_a_file_that_cannot_be_replaced_is_kept_and_the_error_says_why(tmp_path, monkeypatch):
    def refuse(source, target):  # As Windows does for a file that is mapped.
        raise PermissionError(13, "Access is denied", str(source))

    (path := tmp_path / "model.nk").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(PermissionError, match=r"mmap=True.*model\.nk'"), atomic_write(path) as file:
        file.write(b"new")
    assert [(one.name, one.read_bytes()) for one in tmp_path.iterdir()] == [("model.nk", b"old")]
