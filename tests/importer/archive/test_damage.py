"""A folder that is not as it was saved raises `ArchiveError`, with the cause."""

import copy
import json
import os

import pytest
import torch

import fxhlo
from fxhlo.archive import manifest

FILES = ["module.mlirbc", "module.mlir", "weights.safetensors", "sample_inputs.safetensors"]


def assert_refused(folder, cause):
    with pytest.raises(fxhlo.ArchiveError, match=f"cannot load .*saved: .*{cause}"):
        fxhlo.load(folder)


def contents_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def edit(folder, **changes):
    (folder / "manifest.json").write_text(json.dumps(contents_of(folder) | changes))


def forge(folder, contents):
    """Write a manifest whose checksum is right, as another tool would."""
    contents = {key: value for key, value in contents.items() if key != "checksum"}
    (folder / "manifest.json").write_text(json.dumps(contents | {"checksum": manifest._checksum(contents)}))


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_truncated_edited_or_missing(saved, name):
    whole = (saved / name).read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    for data, cause in [(whole[:-1], "is truncated"), (whole + b" ", "was edited"), (flipped, "was edited or damaged")]:
        (saved / name).write_bytes(data)
        assert_refused(saved, f"{name} {cause}")
    (saved / name).unlink()
    assert_refused(saved, f"{name} is missing")


def test_a_manifest_that_is_truncated_edited_or_missing(saved):
    path = saved / "manifest.json"
    whole = path.read_bytes()
    edit(saved, ranges={"batch": [0, 3]})
    assert_refused(saved, "manifest.json was edited")
    for data, cause in [(whole[:99], "may be truncated"), (b"\xff\xff", "not valid JSON"), (b"[]", "not the manifest")]:
        path.write_bytes(data)
        assert_refused(saved, cause)
    path.unlink()
    assert_refused(saved, "manifest.json is missing")


def test_a_manifest_may_be_formatted_anew(saved):
    text = json.dumps(contents_of(saved), indent=4, sort_keys=True).replace("\n", "\r\n")
    (saved / "manifest.json").write_text(text, encoding="utf-8-sig")
    assert fxhlo.load(saved)(torch.ones(1, 4)).shape == (1, 3)


def test_what_is_no_folder(tmp_path):
    assert_refused(tmp_path / "saved", "there is no such folder")
    (tmp_path / "saved").touch()
    assert_refused(tmp_path / "saved", "it is not a folder")
    (tmp_path / "saved").unlink()
    (tmp_path / "saved").symlink_to("saved")
    assert_refused(tmp_path / "saved", "(loop|no such folder)")


def test_newer_versions(saved):
    forge(saved, contents_of(saved) | {"stablehlo_version": "99.0.0"})
    assert_refused(saved, "StableHLO 99.0.0, and this jax reads up to")
    edit(saved, format_version=manifest.FORMAT_VERSION + 1)
    assert_refused(saved, "needs a newer fxhlo")
    edit(saved, format_version="1")
    assert_refused(saved, "no valid format_version")


def test_files_outside_the_folder(saved):
    contents, outside = contents_of(saved), saved.parent / "weights.safetensors"
    outside.write_bytes((saved / outside.name).read_bytes())
    for name in ("../weights.safetensors", str(outside), "..\\weights.safetensors"):
        moved = {key: entry | {"file": name} for key, entry in contents["weights"].items()}
        listed = contents["files"] | {name: contents["files"][outside.name]}
        forge(saved, contents | {"weights": moved, "files": listed})
        assert_refused(saved, "names a file outside the folder")
        forge(saved, contents | {"weights": moved})
        assert_refused(saved, "weights.safetensors' is missing or unknown")
    forge(saved, contents)
    (saved / outside.name).unlink()
    (saved / outside.name).symlink_to(outside)
    outside.write_bytes(outside.read_bytes()[:-1] + b"?")
    assert_refused(saved, "does not match its checksum")
    (saved / outside.name).unlink()
    os.mkfifo(saved / outside.name)
    assert_refused(saved, "not a regular file")


def test_every_file_may_be_a_link_as_in_the_hugging_face_cache(saved, tmp_path_factory):
    x, blobs = torch.ones(1, 4), tmp_path_factory.mktemp("blobs")
    expected = fxhlo.load(saved)(x)
    for number, path in enumerate(list(saved.iterdir())):
        path.symlink_to(os.path.relpath(path.rename(blobs / str(number)), saved))
    assert fxhlo.load(saved)(x).equal(expected)


def test_the_limits_on_size_and_nesting(saved):
    path = saved / "manifest.json"
    whole = path.read_bytes()
    path.write_bytes(whole.ljust(manifest.LARGEST_SIZE))
    contents = contents_of(saved)
    fxhlo.load(saved)
    path.write_bytes(whole.ljust(manifest.LARGEST_SIZE + 1))
    assert_refused(saved, "the limit is 32 MiB")
    forge(saved, contents | {"note": json.loads("[" * 99 + "]" * 99)})
    fxhlo.load(saved)
    for depth in (101, 100_000):
        path.write_text("[" * depth + "]" * depth)
        assert_refused(saved, "nests more than 100 levels")


def test_a_program_that_could_not_be_loaded_is_not_saved(tmp_path):
    nest = torch.ones(1)
    for _ in range(60):
        nest = [nest]
    with pytest.raises(fxhlo.ArchiveError, match="nests more than 100 levels"):
        fxhlo.export(lambda nest: nest, (nest,)).save(tmp_path / "saved")
    assert list(tmp_path.iterdir()) == []


def test_text_is_never_code(saved, monkeypatch):
    monkeypatch.chdir(saved.parent)
    contents, code = contents_of(saved), "open('ran', 'w')"
    conditions = {code: "unknown size", ("sympify", code): "not a size expression", ("Pow", 9, 10**9): "4096 terms"}
    for condition, cause in conditions.items():
        forge(saved, contents | {"guards": [{"condition": condition, "reason": ""}]})
        assert_refused(saved, cause)
    forge(
        saved,
        contents | {"outputs": {"type": "collections.namedtuple", "name": "a", "keys": [code], "children": [None]}},
    )
    assert_refused(saved, "not the fields of a named tuple")
    assert list(saved.parent.iterdir()) == [saved]


def test_a_manifest_must_describe_its_module_and_weights(saved):
    contents = contents_of(saved)
    weight, bias, x = contents["arguments"]
    for arguments, cause in [
        ([weight, bias], "does not list the arguments"),
        ([bias, weight, x], "the module has weight where it has bias"),
        ([weight, bias, x | {"dtype": "float64"}], "the module has tensor<\\?x4xf32>"),
        ([weight, bias, x | {"shape": ["batch", 5]}], "the module has tensor<\\?x4xf32>"),
    ]:
        forge(saved, contents | {"arguments": arguments})
        assert_refused(saved, cause)
    (saved / "manifest.json").unlink()
    (saved / "module.mlirbc").write_bytes(b"not bytecode")
    manifest.write(saved, "fxhlo", {key: contents[key] for key in contents.keys() - {"files", "checksum"}})
    assert_refused(saved, "not a StableHLO portable artifact")


def places(nest, path=()):
    items = nest.items() if isinstance(nest, dict) else enumerate(nest) if isinstance(nest, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


def test_any_nonsense_in_a_manifest_is_refused_or_harmless(linear, saved):
    contents, x = contents_of(saved), torch.randn(2, 4)
    expected, refused = linear(x), 0
    for *parents, key in places(contents):
        for nonsense in (None, -1, "x", [], [[]], {}):
            container = changed = copy.deepcopy(contents)
            for parent in parents:
                container = container[parent]
            container[key] = nonsense
            forge(saved, changed)
            try:
                program = fxhlo.load(saved)
                program._runtime.executables = linear._runtime.executables  # compiling each would take a minute
                assert program(x).equal(expected), (parents, key, nonsense)
            except (fxhlo.ArchiveError, fxhlo.InputError):
                refused += 1
    assert refused > 300
