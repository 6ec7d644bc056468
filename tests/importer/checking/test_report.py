"""JSON, the reproducer, reprs, and the page in a real browser."""

import html
import json
import re
import runpy
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import fxhlo
from faults import WRONG_SIN, aten
from young_compilers import lacking

HOSTILE = "</script><img src=x onerror=alert(1)>\"'é"


class Wave(torch.nn.Module):
    def forward(self, x):
        doubled = x * 2
        return torch.sin(doubled)  # </script><img src=x> & "quoted"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({"first": torch.nn.Linear(3, 3), "<b>é": Wave()})

    def forward(self, x):
        return {HOSTILE: self.parts["<b>é"](self.parts["first"](x)).exp()}


@pytest.fixture(scope="module")
def report():
    return fxhlo.check(Net(), (torch.randn(2, 3),), **WRONG_SIN)


def test_json_holds_the_findings_and_is_strict(report):
    findings = json.loads(report.to_json())
    culprit = findings["first_divergence"]
    assert (findings["ok"], findings["outputs"][0]["name"]) == (False, f"output.{HOSTILE}")
    assert (culprit["op"], culprit["source"]) == ("aten.sin.default", report.first_divergence.source)
    assert [node["at_fault"] for node in findings["nodes"]] == [False, False, True, False]
    with_nan = fxhlo.check(lambda x: x.sin(), (-torch.ones(1),), decompositions={aten.sin: torch.sqrt})
    worst = json.loads(with_nan.to_json(), parse_constant=pytest.fail)["first_divergence"]["difference"]
    assert (worst["error"], worst["actual"]) == ("inf", "nan")


@pytest.mark.parametrize(
    ("dtype", "target"), [(torch.float32, None), (torch.bfloat16, None), (torch.float64, "narrow")]
)
def test_the_reproducer_fails_until_the_op_is_mended(dtype, target, tmp_path, monkeypatch):
    x = torch.randn(4, 3, dtype=dtype)
    report = fxhlo.check(Wave(), (x,), dynamic_shapes=({0: "batch"},), target=target, **WRONG_SIN)
    report.write_reproducer(tmp_path / "bug")
    module, script = tmp_path / "bug" / "op.mlir", str(tmp_path / "bug" / "reproduce.py")
    assert "cosine" in module.read_text() and "multiply" not in module.read_text()
    if dtype == torch.float32:
        np.testing.assert_array_equal(np.load(tmp_path / "bug" / "expected.npy"), torch.sin(x * 2))
    monkeypatch.setattr("sys.argv", [script])
    with pytest.raises(AssertionError, match="Mismatched elements"):
        runpy.run_path(script)
    module.write_text(module.read_text().replace("cosine", "sine"))
    monkeypatch.setattr("sys.argv", [script, "interpreter"])
    runpy.run_path(script)


def test_a_reproducer_replaces_only_an_earlier_one(report, tmp_path):
    for _ in range(2):
        report.write_reproducer(tmp_path / "bug")
    (tmp_path / "op.mlir").write_text("mine")
    with pytest.raises(fxhlo.Error, match="already holds op.mlir"):
        report.write_reproducer(tmp_path)
    assert (tmp_path / "op.mlir").read_text() == "mine"


def test_reprs(report):
    program = fxhlo.export(torch.nn.Linear(3, 2), (torch.ones(4, 3),), dynamic_shapes=({0: "batch"},))
    assert repr(program).startswith("<fxhlo.Program (input: float32[batch, 3]) -> (output: float32[batch, 2]), ops: ")
    assert repr(program).endswith("weight elements: 8>")
    assert "stablehlo.dot_general: 1" in program._repr_html_()
    assert repr(report).startswith("FAIL") and "aten.sin.default" in repr(report.first_divergence)
    for text in (report._repr_html_(), fxhlo.export(Net(), (torch.ones(2, 3),))._repr_html_()):
        assert "&lt;img" in text and "<img" not in text


def in_browser(page, tmp_path, script):
    """What the script returns, once the page has loaded."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    probe = f"""<script>
        const text = (query) => [...document.querySelectorAll(query)].map((element) => element.textContent);
        document.title = JSON.stringify((() => {{ {script} }})());
    </script></body>"""
    (tmp_path / "page.html").write_text(page.replace("</body>", probe), encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    call = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(call, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


def test_the_page_links_module_source_node_and_stablehlo(report, tmp_path):
    page = report.to_html()
    assert not re.search(r"https?:|<link|<img|url\(|@import", page)
    script = """
        const before = text(".chosen");
        document.querySelector("#fx .row").click();
        return [before, text(".chosen"), text("#tree .first"), text(".verdict b"), text("img, #tree b")];
    """
    before, after, marked, verdict, injected = in_browser(page, tmp_path, script)
    module, source, node, stablehlo = before
    assert (module, source.strip(), node) == ("<b>é", report.first_divergence.code, "sin = aten.sin.default(mul)")
    assert "stablehlo.cosine" in stablehlo
    assert after[0] == "first" and 'self.parts["first"]' in after[1] and "stablehlo.dot_general" in after[3]
    assert (marked, verdict, injected) == (["<b>é"], ["FAIL"], [])


def test_the_page_of_a_large_graph_draws_few_elements(report, tmp_path):
    nodes = [replace(report.nodes[0], node=f"n{index}", module=f"layers.{index // 50}.part") for index in range(5000)]
    page = replace(report, nodes=(*nodes, *report.nodes)).to_html()
    script = """
        const box = plot.getBoundingClientRect();
        plot.dispatchEvent(new MouseEvent("click", { clientX: box.left + box.width / 2 }));
        return [document.querySelectorAll("*").length, text("#detail")[0]];
    """
    elements, detail = in_browser(page, tmp_path, script)
    assert elements < 1000 and re.match(r"n2\d\d\d:", detail)


def test_the_page_shows_every_fault_and_leads_to_it(tmp_path):
    report = fxhlo.check(Net(), (torch.randn(2, 3),), backend=lacking("exponential"), **WRONG_SIN)
    script = """
        document.querySelectorAll(".culprit")[1].click();
        return [text(".culprit caption"), text(".culprit")[1], text("#fx .fault"), text("#fx .chosen")];
    """
    captions, refusal, marked, chosen = in_browser(report.to_html(), tmp_path, script)
    assert [caption.split(":")[0] for caption in captions] == ["Fault 1 of 2", "Fault 2 of 2"]
    assert "no kernel for exponential" in refusal
    assert (marked, chosen) == (["sin = aten.sin.default(mul)", *chosen], ["exp = aten.exp.default(sin)"])
