"""The figures as Markdown tables and as a chart."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tools.bench.contenders import PEERS
from tools.bench.measuring import Figures

# The title of each measure, and the factor from seconds or MB to its unit.
MEASURES = {
    "import": ("Import, s", 1),
    "dynamic_import": ("Import with dynamic sizes, s", 1),
    "memory": ("Memory added by the import, MB", 1),
    "first": ("Import to first result, s", 1),
    "call": ("One warm call, ms", 1000),
}


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return "–" if value is None else _three_digits(value) if isinstance(value, float) else str(value)  # noqa: RUF001

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (head, ["---"] * len(head), *rows)) + "\n"


def _lead(tools: Figures, measure: str) -> float | None:
    """The better peer's figure over ours."""
    peers = [tools[peer][measure] for peer in PEERS if measure in tools.get(peer, {})]
    return min(peers) / tools["fxhlo"][measure] if peers and tools["fxhlo"].get(measure) else None


def _models(figures: Figures, peak: Figures | None) -> Iterator[str]:
    for measure, (title, unit) in MEASURES.items():
        tools = list(dict.fromkeys(tool for each in figures.values() for tool in each if measure in each[tool]))
        leads = [_lead(each, measure) for each in figures.values()]
        rows = [
            [name, *(each[tool][measure] * unit if measure in each[tool] else None for tool in tools), lead]
            for (name, each), lead in zip(figures.items(), leads)
        ]
        if known := [lead for lead in leads if lead]:
            rows.append(["geometric mean", *[""] * len(tools), statistics.geometric_mean(known)])
        width = None if known else -1
        yield _table([title, *tools, "better peer / fxhlo"][:width], [row[:width] for row in rows])
    if peak:
        limit, ours = peak["operations_per_second"], {name: each["fxhlo"] for name, each in figures.items()}
        rates = {name: each["operations"] / each["call"] for name, each in ours.items() if "call" in each}
        rows = [[name, rate / 1e9, f"{rate / limit:.0%}"] for name, rate in {**rates, "a large product": limit}.items()]
        yield _table(["Arithmetic", "GFLOP/s", "share of the limit"], rows)
    for name, tools_of_model in figures.items():
        for tool, each in tools_of_model.items():
            yield from (f"{name}, {tool}, {key.replace('_', ' ')}: {each[key]}\n" for key in each if "failed" in key)


def tables(figures: Figures) -> Iterator[str]:
    yield f"{figures['machine']}\n"
    if "models" in figures:
        yield from _models(figures["models"], figures.get("peak"))
    if "cache" in figures:
        rows = [
            [name, each["empty"].get("first"), each["filled"].get("first")] for name, each in figures["cache"].items()
        ]
        yield _table(["Import to first result, s", "empty cache", "filled cache"], rows)
    if "bounds" in figures:
        calls, (dynamic, bounded) = figures["bounds"]["calls"], figures["bounds"]["lengths"].values()
        rows = [
            [name, *(1000 * x for x in each.values()), each["bounded"] / each["static"]] for name, each in calls.items()
        ]
        yield _table(["One call at the bound, ms", "static", "bounded", "ratio"], rows)
        row = ["SmolLM2-135M", dynamic, bounded, bounded / dynamic]
        yield _table(["30 lengths, s", "dynamic", "three bounds", "ratio"], [row])
    if "families" in figures:
        times, memory = figures["families"]["times"], figures["families"]["attention_memory"]
        rows = [
            [name, *(1000 * x for x in each.values()), each["fxhlo"] / each["eager"]] for name, each in times.items()
        ]
        yield _table(["One warm call, ms", "fxhlo", "eager", "fxhlo / eager"], rows)
        rows = [[f"{tokens:,} tokens", *each] for tokens, each in memory.items()]
        yield _table(["Memory of causal attention, MB", "forward", "with gradients"], rows)
    if "growth" in figures:
        rows = [
            [name, *each.values(), each["import"] / each["nodes"] * 1e6] for name, each in figures["growth"].items()
        ]
        yield _table(["Llama", "nodes", "import, s", "memory added, MB", "µs a node"], rows)
    if decoding := figures.get("decoding"):
        rates = decoding["tokens_per_second"]
        sizes = [decoding[f"{name}_bytes"] / 2**20 for name in ("state", "updated_in_place", "scratch")]
        head = ["Decoding", "fxhlo", "eager", "ratio", "state, MB", "updated in place, MB", "scratch, MB", "copies"]
        ratio = rates["fxhlo"] / rates["eager"]
        yield _table(head, [["tokens a second", *rates.values(), ratio, *sizes, decoding["copies"]]])
    if overhead := figures.get("overhead"):
        rows = [
            [name, seconds * 1e6, seconds / overhead["jax.jit on a JAX array"]] for name, seconds in overhead.items()
        ]
        yield _table(["Calling `x + 1`", "µs", "this / jax.jit"], rows)
    if "ops" in figures:
        rows = [
            [name, *(" / ".join(f"{ratio:.2f}" for ratio in ratios) for ratios in each.values())]
            for name, each in figures["ops"].items()
        ]
        yield _table(
            [
                "Speed-up at the 20th / 50th / 80th percentile",
                "over eager",
                "XLA's part alone over eager",
                "over the naive lowering",
            ],
            rows,
        )
    if "verdict" in figures:
        rows = [[name, *each.values(), each["release"] / each["fxhlo"]] for name, each in figures["verdict"].items()]
        yield _table(["`fxhlo check` of SmolLM2, s", "fxhlo", "release 0.1.0", "times sooner"], rows)


def draw(models: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    colours = {
        "fxhlo": "#1f6feb",
        "torch-mlir": "#8c959f",
        "torchax": "#c9d1d9",
        "eager": "#d4a72c",
        "torch.compile": "#9a6700",
    }
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 3, sharey=True), ("import", "first", "call")):
        title, unit = MEASURES[measure]
        tools = [tool for tool in colours if any(measure in each.get(tool, {}) for each in models.values())]
        for index, tool in enumerate(tools):
            heights = [each[tool].get(measure, float("nan")) * unit for each in models.values()]
            places = [row + (index - (len(tools) - 1) / 2) * 0.2 for row in range(len(models))]
            bars = axes.barh(places, heights, 0.2, color=colours[tool], label=tool)
            axes.bar_label(bars, fmt=lambda value: f" {_three_digits(value)}", fontsize=7)
        axes.set(title=title, yticks=range(len(models)), yticklabels=list(models), ylim=(len(models) - 0.5, -0.5))
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(colours), frameon=False)
    figure.savefig(path, dpi=110)
