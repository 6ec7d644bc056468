"""Whatever happens to a save, the folder holds the old program or the new one."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fxhlo
from fxhlo.archive import folder, replacing


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def with_bias(program, number):
    return program.with_weights({"bias": torch.full([3], float(number))})


def bias_in(path):
    return fxhlo.load(path).weights["bias"][0].item()


# Saves the second program over copies of the first. Each save is a fork, which is killed one step later than the last.
KILLED_SAVES = """
import itertools, os, shutil, signal, sys
import fxhlo
from fxhlo.archive import replacing

def save_until(last, path):
    steps = itertools.count()

    def step(event, arguments):
        if event.startswith(("open", "os.", "shutil.", "ctypes.")) and event != "os.kill" and next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(step)
    program.save(path)
    os._exit(0)

program = fxhlo.load(sys.argv[2])
program.save("warm")
for way in ("exchange", "steps"):
    for last in itertools.count():
        path = shutil.copytree(sys.argv[1], f"{way}/{last}/saved")
        if (pid := os.fork()) == 0:
            save_until(last, path)
        if not os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
            break
    replacing._exchange = lambda a, b: False
"""


def test_a_save_may_be_killed_at_any_step(linear, tmp_path):
    for number, name in enumerate(["old", "new"]):
        with_bias(linear, number).save(tmp_path / name)
    (tmp_path / "old/notes.txt").write_text("mine")
    result = subprocess.run([sys.executable, "-c", KILLED_SAVES, "old", "new"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    for way in ("exchange", "steps"):
        paths = [parent / "saved" for parent in sorted((tmp_path / way).iterdir(), key=lambda path: int(path.name))]
        assert all(map(Path.exists, paths)) == (way == "exchange" and sys.platform == "linux")
        found = list(map(bias_in, paths))
        assert found == sorted(found) and found.count(0) > 10 and found[-1] == 1
        for path in paths:
            with_bias(linear, 2).save(path)
            assert (bias_in(path), (path / "notes.txt").read_text()) == (2, "mine")
            assert list(path.parent.iterdir()) == [path], "the next save clears up"


@pytest.mark.parametrize("room", [0, 2_000, 20_000], ids=["module", "manifest", "weights"])
def test_a_write_that_fails_part_way_leaves_the_old_folder(saved, room):
    """A limit on the size of files fails a write as a full disk does, be it Python's or safetensors'."""
    model = torch.nn.Linear(100, 100) if room > 10_000 else torch.nn.Identity()
    program = fxhlo.export(lambda x, names: model(x), (torch.ones(100), "x" * 3_000))
    before, limits = contents(saved.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(fxhlo.ArchiveError, match="cannot save to .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            program.save(saved)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(saved.parent) == before and list(saved.parent.iterdir()) == [saved]


def test_a_disk_that_proves_full_only_when_flushed_leaves_the_old_folder(linear, saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(saved.parent)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(fxhlo.ArchiveError, match="No space left"):
        with_bias(linear, 1).save(saved)
    assert contents(saved.parent) == before


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("notes.txt", "mine"),
        ("weights.safetensors", "mine"),
        ("manifest.json", '{"name": "a web app"}'),
        ("manifest.json", '{"format": "fxhlo", "format_version": 99, "files": {}}'),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(linear, tmp_path, file, text):
    (tmp_path / file).write_text(text)
    with pytest.raises(fxhlo.ArchiveError, match="not a saved program that can be replaced"):
        linear.save(tmp_path)
    with pytest.raises(fxhlo.ArchiveError, match="it is a file"):
        linear.save(tmp_path / file)
    assert contents(tmp_path) == {Path(file): text.encode()}


def test_the_working_folder_is_not_replaced(linear, saved, monkeypatch):
    monkeypatch.chdir(saved)
    with pytest.raises(fxhlo.ArchiveError, match="the working folder"):
        linear.save(".")


def test_what_the_user_added_stays_and_the_old_files_go(linear, saved):
    (saved / "notes").mkdir()
    (saved / "notes/a.txt").write_text("mine")
    (saved / "link").symlink_to("nowhere")
    with_bias(linear, 1).save(saved)
    assert bias_in(saved) == 1 and not (saved / "sample_inputs.safetensors").exists()
    assert (saved / "notes/a.txt").read_text() == "mine" and (saved / "link").is_symlink()

    (saved / "sample_inputs.safetensors").write_text("mine")
    with pytest.raises(fxhlo.ArchiveError, match="would overwrite sample_inputs.safetensors"):
        linear.save(saved, (torch.ones(2, 4),))
    assert bias_in(saved) == 1


@pytest.mark.parametrize("name", ["a/b/c", 'é "*[x]\n', "x" * 255], ids=["nested", "odd", "long"])
def test_any_name_serves_and_a_link_is_followed(linear, tmp_path, name):
    linear.save(tmp_path / name)
    (tmp_path / "latest").symlink_to(name)
    with_bias(linear, 1).save(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and bias_in(tmp_path / name) == 1


def test_a_folder_left_aside_is_found_under_its_own_name_only(saved):
    first, second = (saved.with_name("x" * 100 + end) for end in "12")
    saved.rename(replacing._beside(first, "previous"))
    fxhlo.load(first)
    with pytest.raises(fxhlo.ArchiveError, match="no such folder"):
        fxhlo.load(second)


def test_a_load_never_mixes_two_saves(tmp_path, monkeypatch):
    def scaled(number):
        model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        model.weight.fill_(number)
        return fxhlo.export(torch.nn.Sequential(model, torch.nn.Threshold(1e9, number)), (torch.ones(1),))

    def weights_after_another_save(*arguments):
        if next(reads) == 0:
            scaled(2).save(tmp_path / "saved")
        return read_weights(*arguments)

    scaled(1).save(tmp_path / "saved")
    reads, read_weights = itertools.count(), folder._weights
    monkeypatch.setattr(folder, "_weights", weights_after_another_save)
    program = fxhlo.load(tmp_path / "saved")
    assert program(torch.ones(1)).item() == program.weights["0.weight"].item() == 2


def test_saves_from_several_threads_leave_one_of_them(linear, saved):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: with_bias(linear, number).save(saved), range(12)))
    assert bias_in(saved) in range(12) and list(saved.parent.iterdir()) == [saved]


def test_a_loaded_program_needs_its_folder_no_more(linear, saved):
    program, x = fxhlo.load(saved), torch.randn(3, 4)
    (saved / "weights.safetensors").write_bytes(b"")
    shutil.rmtree(saved)
    assert program(x).equal(linear(x))
