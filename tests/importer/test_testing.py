"""`assert_golden`, and the text that it stores."""

import re

import pytest
import torch
from torch import nn

import fxhlo
from fxhlo.testing import assert_golden
from fxhlo.transforms import modules, serializing

X = (torch.linspace(-1, 1, 8).view(2, 4),)
WRONG_SINE = {"decompositions": {torch.ops.aten.sin: torch.tanh}}


def before(x):
    return x.sin() * 2


def after(x):
    return x.sin().tanh() * 2


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("FXHLO_UPDATE_GOLDEN", raising=False)
    return tmp_path / "golden" / "net.mlir"


def test_it_writes_only_when_told_to(path, monkeypatch):
    monkeypatch.setenv("FXHLO_UPDATE_GOLDEN", "0")
    with pytest.raises(AssertionError, match="there is no golden file"):
        assert_golden(path, before, X)
    assert not path.parent.exists()

    text = assert_golden(path, before, X, update=True).text()
    with pytest.raises(AssertionError, match=r"(?s)test_testing.py:\d+.*\+ \S+ = stablehlo.tanh.*numbers are right"):
        assert_golden(path, after, X)
    assert path.read_text() == text

    monkeypatch.setenv("FXHLO_UPDATE_GOLDEN", "1")
    assert_golden(path, after, X)
    assert "tanh" in path.read_text()


def test_comments_and_numbering_do_not_count(path):
    assert_golden(path, before, X, update=True)
    path.write_text("// reviewed\n" + re.sub(r"%(\d)", r"%value\1", path.read_text()))
    assert_golden(path, before, X)


def test_wrong_numbers_fail_and_are_never_stored(path):
    with pytest.raises(AssertionError, match="FAIL"):
        assert_golden(path, before, X, update=True, **WRONG_SINE)
    assert not path.exists()
    path.parent.mkdir()
    path.write_text(fxhlo.export(before, X, **WRONG_SINE).text())
    with pytest.raises(AssertionError, match="FAIL"):
        assert_golden(path, before, X, **WRONG_SINE)


def test_a_damaged_file_fails_and_another_file_is_not_replaced(path, tmp_path):
    path.parent.mkdir()
    path.write_text("<<<<<<< HEAD")
    with pytest.raises(AssertionError, match="is not a module"):
        assert_golden(path, before, X)
    (other := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        assert_golden(other, before, X, update=True)
    assert other.read_text() == "mine"


def test_it_takes_an_exported_program_and_one_layer(path):
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    assert_golden(path, torch.export.export(model, X), X, update=True)
    assert_golden(path, model, X)
    assert assert_golden(path, model, X, module="1", update=True).op_counts() == {"stablehlo.tanh": 1}


@pytest.mark.parametrize("locations", [False, True])
def test_each_argument_has_a_line_and_the_text_parses(locations):
    def many(named):
        return [x + 1 for x in named.values()]

    named = {f'{index}) -> (", <{{\\': torch.ones(2) for index in range(40)}
    program = fxhlo.export(many, (named,))
    text = program.text(locations=locations)
    assert sum(bool(re.match(r" +%arg\d+: ", line)) for line in text.splitlines()) == 40
    assert max(len(line) for line in text.splitlines() if not line.startswith("#")) < 200
    assert serializing.text(modules.parse(text)) == program.text()


def test_the_source_line_of_a_check_does_not_count(path):
    def first(x, index):
        return x[index]

    def moved(x, index):
        return x[index]  # on another line

    assert_golden(path, first, (*X, torch.tensor([1])), checks=True, update=True)
    assert_golden(path, moved, (*X, torch.tensor([1])), checks=True)
