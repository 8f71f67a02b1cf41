"""Writing to a folder that may hold the user's own files."""

from pathlib import Path

import pytest

from armc.core import files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_only_files_that_are_as_armc_wrote_them_are_replaced_or_removed(tmp_path):
    notes = []
    (tmp_path / "mine.txt").write_bytes(b"mine")
    (tmp_path / "taken.txt").write_bytes(b"mine")
    first = dict.fromkeys(["taken.txt", "again.txt", "edited.txt", "stale.txt", "edited_stale.txt"], b"first")
    files.write_folder(tmp_path, first, notes.append, remove_stale=True)
    for name in ("edited.txt", "edited_stale.txt"):
        (tmp_path / name).write_bytes(b"mine")
    second = dict.fromkeys(["again.txt", "edited.txt"], b"second")
    users = dict.fromkeys(["mine.txt", "taken.txt", "edited.txt", "edited_stale.txt"], b"mine")
    files.write_folder(tmp_path, second, notes.append, remove_stale=False)
    assert contents(tmp_path) == users | {"again.txt": b"second", "stale.txt": b"first"}
    files.write_folder(tmp_path, second, notes.append, remove_stale=True)
    assert contents(tmp_path) == users | {"again.txt": b"second"}
    assert [Path(note.split(" is left")[0]).name for note in notes] == ["taken.txt", "edited.txt", "edited.txt"]


def test_an_interrupt_between_two_renames_leaves_no_old_file_beside_a_new_one(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in ("model.h", "model.c")]
    files.write_whole(dict.fromkeys(paths, b"old"))

    def interrupted(draft, path):
        monkeypatch.undo()
        draft.replace(path)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        files.write_whole(dict.fromkeys(paths, b"new"))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new", b"new"]
