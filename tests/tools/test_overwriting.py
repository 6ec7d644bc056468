"""A flag that writes a file replaces an earlier output of its kind, and nothing else."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

FILES = {
    "net.pt": lambda path: torch.save({"weight": torch.ones(2)}, path),
    "net.safetensors": lambda path: save_file({"output.weight": torch.ones(2)}, path),
    "data.npz": lambda path: np.savez(path, output=np.ones(2), labels=np.ones(2)),
    "notes.txt": lambda path: path.write_text("module of the week"),
    "kernel.mlir": lambda path: path.write_text("module {\n  func.func @main() {\n    return\n  }\n}\n"),
    "index.html": lambda path: path.write_text("<!doctype html><title>Mine</title>"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_users_files_are_refused_before_the_model_loads(fxhlo_command, source, tmp_path, name):
    FILES[name](tmp_path / name)
    before = (tmp_path / name).read_bytes()
    (tmp_path / "link.mlir").symlink_to(name)
    calls = [("dump", "-o", name), ("dump", "-o", "link.mlir"), ("check", "--html", name)]
    for command, *flags in calls + [("run", "-o", name)] * name.endswith(("npz", "safetensors")):
        fxhlo_command(command, source("1 / 0"), *flags).assert_one_line(2, "not an earlier output")
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize(
    "argv",
    ["dump -o net.txt --locations", "check --html page", "run -o out.npz", "run -o out.safetensors"],
)
def test_an_earlier_output_is_replaced(fxhlo_command, source, argv):
    command, *flags = argv.split()
    assert [fxhlo_command(command, source(), *flags).status for _ in range(2)] == [0, 0]


def test_a_linked_file_of_a_saved_program_is_kept(fxhlo_command, source, tmp_path):
    fxhlo_command("export", source(), "-o", "saved")
    text = tmp_path / "saved/module.mlir"
    text.symlink_to(text.rename(tmp_path / "blob"))
    fxhlo_command("dump", source(), "-o", text).assert_one_line(2, "part of a saved program")
