"""Charts from the results."""

from pathlib import Path
from typing import Any

from benchmarks.support.tables import Results, cases_of

_COLOURS = {"stock": "#9aa0a6", "compile": "#e8a33d", "ditfuse": "#2563c9"}
_BEST_KNOWN = (
    "FLUX.2 klein 4B, a whole picture, 4 steps, 1024²",
    "SDXL, a whole picture, 1024²",
    "FLUX.2's VAE, decode 1024²",
    "LTX-2's VAE, decode 512p, 121 frames",
    "MiniMax-H3's video VAE, decode 544p, 124 frames",
    "Qwen-Image's VAE, decode 1024²",
    "Wan 2.1's VAE, decode 480p, 81 frames",
)


def charted(results: Results, kind: str) -> dict[str, Any]:
    """The contenders of the steps that were compiled too, or of the best known parts."""
    cases = {name: case["contenders"] for name, case in cases_of(results, kind).items()}
    if kind == "step":
        return {name: own for name, own in cases.items() if "compile" in own}
    return {name: own for name, own in cases.items() if name in _BEST_KNOWN}


def chart(results: Results, kind: str, path: Path) -> None:
    """Speed relative to stock, of each contender that all its cases have."""
    from matplotlib.figure import Figure

    of_steps, timed = kind == "step", charted(results, kind)
    names, label = list(timed), f"Speed{' of one step,' * of_steps} relative to stock"
    time = "step_ms" if of_steps else "ms"
    keys = [key for key in _COLOURS if all(key in own for own in timed.values())]
    bars = {key: [c["stock"][time] / c[key][time] for c in timed.values()] for key in keys}
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(names) * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (key, values) in enumerate(bars.items()):
        rows = [row + (place + 0.5 - len(bars) / 2) * 0.27 for row in range(len(names))]
        legend = {"compile": "compile_repeated_blocks" if of_steps else "torch.compile"}.get(
            key, key
        )
        axes.bar_label(
            axes.barh(rows, values, 0.27, color=_COLOURS[key], label=legend),
            fmt="%.2f",
            padding=2,
            fontsize=8,
        )
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    figure.supxlabel(f"{label} ({results['device']}, random weights)", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    _save(figure, path)


def budget_chart(results: Results, path: Path) -> None:
    """Time against budget, for each case that has several."""
    from matplotlib.figure import Figure

    cases = {name: c for name, c in cases_of(results, "budget").items() if len(c["budgets"]) > 1}
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, (name, case) in zip(figure.subplots(1, len(cases), squeeze=False)[0], cases.items()):
        points = sorted((float(gib), own["ms"]) for gib, own in case["budgets"].items())
        groups = min(own["ms"] for own in case["groups"].values())
        axes.axhline(groups, color=_COLOURS["stock"], label="group offload")
        axes.plot(*zip(*points), "o-", color=_COLOURS["ditfuse"], label="ditfuse.offload")
        axes.axhline(case["resident_ms"], color="black", linestyle=":", label="resident, patched")
        axes.set(xlabel="Budget, GiB", ylabel="ms", ylim=(0, None))
        axes.set_title(name, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.supxlabel(f"{results['device']}, random weights", fontsize=10)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    import matplotlib as mpl

    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ditfuse"}):
        figure.savefig(path, metadata={"Date": None})
