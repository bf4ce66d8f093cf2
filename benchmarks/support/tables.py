"""Markdown tables from the results."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Results = dict[str, Any]
_SPLIT = "{matmul_ms:.1f} + {attention_ms:.1f} + {glue_ms:.1f} ({launches})"
_STEP_CONTENDERS = ("stock", "compile", "ditfuse")
_FIRSTS = {
    "patch_s": "`patch`",
    "first_cold_s": "Empty cache",
    "first_warm_s": "Warm cache",
    "first_compile_s": "compile",
}


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def cases_of(results: Results, kind: str) -> dict[str, Any]:
    return {name: case for name, case in results["cases"].items() if case["kind"] == kind}


def _timed(contender: dict[str, Any] | None, key: str) -> str:
    return f"{contender[key]:.1f}{' =' * contender['same_bits']}" if contender else ""


def _share(case: dict[str, Any]) -> float:
    return case["copy_us"] / case["contenders"]["ditfuse"]["device_us"]


def _op_tables(ops: dict[str, Any]) -> dict[str, str]:
    device, host, norms = [], [], []
    for name, case in ops.items():
        others = dict(case["contenders"])
        ours, eager, compiled = (others.pop(key) for key in ("ditfuse", "eager", "compile"))
        peers = ", ".join(f"{peer} {_timed(times, 'device_us')}" for peer, times in others.items())
        best = min(other["device_us"] for other in (eager, compiled, *others.values()))
        device.append(
            [
                name,
                f"{case['copy_us']:.1f}",
                _timed(ours, "device_us"),
                f"{_share(case):.0%}",
                f"{eager['device_us']:.1f}",
                _timed(compiled, "device_us"),
                peers,
                f"{ours['device_us'] / best:.2f}",
            ]
        )
        ratio = ours["host_us"] / case["add_host_us"]
        host.append(
            [name, *(f"{c['host_us']:.1f}" for c in (ours, eager, compiled)), f"{ratio:.1f}"]
        )
        if pair := case.get("host_us_with_pytorchs_norm"):
            ratio = pair["ditfuse"] / pair["eager"]
            norms.append([name, f"{pair['ditfuse']:.1f}", f"{pair['eager']:.1f}", f"{ratio:.2f}"])
    shares = [_share(case) for case in ops.values()]
    summary = (
        f"Share of the copy's speed: geometric mean {statistics.geometric_mean(shares):.1%}, "
        f"lowest {min(shares):.1%}. Most memory beyond an op's outputs: "
        f"{max(case['extra_bytes'] for case in ops.values())} bytes."
    )
    header = [
        "Op",
        "Copy",
        "ditfuse",
        "Share of copy",
        "Eager",
        "compile",
        "Peers",
        "ditfuse ÷ best other",
    ]
    return {
        "ops": f"{_table(header, device)}\n\n{summary}",
        "host": _table(["Op", "ditfuse", "Eager", "compile", "ditfuse ÷ `torch.add`"], host),
        "norms": _table(["Op", "ditfuse", "Eager", "Ratio"], norms),
    }


def _passes_table(ops: dict[str, Any]) -> str:
    def passes(contender: dict[str, Any]) -> str:
        return " + ".join(f"{us:.1f}" for us in contender.get("kernels_us", {}).values())

    rows = (
        [name, *(passes(case["contenders"][key]) for key in ("ditfuse", "compile"))]
        for name, case in ops.items()
    )
    return _table(["Op", "ditfuse", "compile"], rows)


def _step_tables(steps: dict[str, Any]) -> dict[str, str]:
    times, splits, memory = [], [], []
    profiled = any("glue_ms" in case["contenders"]["stock"] for case in steps.values())
    compared = {"step_ms": "Time ÷ compile's"} | (
        {"glue_ms": "Glue ÷ compile's"} if profiled else {}
    )
    for name, case in steps.items():
        stock, compiled, ours = (case["contenders"].get(key) for key in _STEP_CONTENDERS)
        against = [
            f"{ours[key] / compiled[key]:.2f}" if key in (compiled or ()) else ""
            for key in compared
        ]
        times.append(
            [
                name,
                f"{stock['step_ms']:.1f}",
                _timed(compiled, "step_ms"),
                _timed(ours, "step_ms"),
                f"{stock['step_ms'] / ours['step_ms']:.2f} ×",
                *against,
                sum(case["fallbacks"].values()),
            ]
        )
        if "glue_ms" not in ours:
            continue
        splits.append([name, *(_SPLIT.format(**c) if c else "" for c in (stock, compiled, ours))])
        weights, peaks = case["weight_bytes"], (stock["peak_bytes"], ours["peak_bytes"])
        memory.append(
            [
                name,
                f"{weights / 2**20:.0f}",
                *(f"{c['peak_bytes'] / 2**20:.0f}" if c else "" for c in (stock, compiled, ours)),
                f"{peaks[1] / peaks[0]:.2f}",
                f"{(weights + peaks[1]) / (weights + peaks[0]):.2f}",
            ]
        )
    three = ["Stock", "compile", "ditfuse"]
    return {
        "steps": _table(
            ["Model", *three, "Speed-up", *compared.values(), "Fallbacks"],
            times,
        ),
        "split": _table(["Model", *three], splits),
        "memory": _table(
            ["Model", "Weights", *three, "ditfuse ÷ stock", "The same with weights"], memory
        ),
    }


def _first_table(cases: dict[str, Any]) -> str:
    keys = [key for key in _FIRSTS if any(key in case for case in cases.values())]
    rows = [
        [name, *(f"{case[key]:.2f}" if key in case else "" for key in keys)]
        for name, case in cases.items()
    ]
    return _table(["Work", *(_FIRSTS[key] for key in keys)], rows)


def _part_tables(parts: dict[str, Any]) -> dict[str, str]:
    times, splits = [], []
    for name, case in parts.items():
        stock, compiled, ours = (case["contenders"].get(key) for key in _STEP_CONTENDERS)
        times.append(
            [
                name,
                f"{stock['ms']:.1f}",
                _timed(compiled, "ms"),
                _timed(ours, "ms"),
                f"{stock['ms'] / ours['ms']:.2f} ×",
                f"{stock['peak_bytes'] / 2**20:.0f}",
                f"{ours['peak_bytes'] / stock['peak_bytes']:.2f}",
                sum(case["fallbacks"].values()),
            ]
        )
        if "glue_ms" in ours:
            splits.append([name, _SPLIT.format(**stock), _SPLIT.format(**ours)])
    header = ["Work", "Stock", "compile", "ditfuse", "Speed-up", "Stock's MiB", "Memory ÷ stock's"]
    return {
        "parts": _table([*header, "Fallbacks"], times),
        "partsplit": _table(["Work", "Stock", "ditfuse"], splits),
    }


def _weights_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        stock, compiled, ours = (case["contenders"].get(key) for key in _STEP_CONTENDERS)
        rows.append(
            [
                name,
                f"{stock['ms']:.1f}",
                _timed(compiled, "ms"),
                _timed(ours, "ms"),
                f"{stock['ms'] / ours['ms']:.2f} ×",
                f"{ours['ms'] / case['contenders']['plain']['ms']:.2f}",
                f"{ours['peak_bytes'] / stock['peak_bytes']:.2f}",
                sum(case["fallbacks"].values()),
            ]
        )
    header = ["Weights", "Stock", "compile", "ditfuse", "Speed-up", "÷ patched plain"]
    return _table([*header, "Memory ÷ stock's", "Fallbacks"], rows)


def _formats_table(cases: dict[str, Any]) -> str:
    times = [f"{case['device_us']:.1f}" for case in cases.values()]
    shares = [f"{case['copy_us'] / case['device_us']:.0%}" for case in cases.values()]
    return _table(["Format", *cases], [["µs", *times], ["Share of copy", *shares]])


def _scale_table(cases: dict[str, Any]) -> str:
    rows = [
        [name, *(f"{ms:.1f}" for ms in case["ms"]), f"{case['ms'][1] / case['ms'][0]:.1f}"]
        for name, case in cases.items()
    ]
    return _table(["Decode", "Once", "Tenfold", "Ratio"], rows)


def _idle_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        stock, ours = case["step_ms"]["stock"], case["step_ms"]["ditfuse"]
        rows.append([name, f"{stock:.2f}", f"{ours:.2f}", f"{ours / stock:.3f}"])
    return _table(["Step", "Stock", "Patched", "Ratio"], rows)


def _replay_table(cases: dict[str, Any]) -> str:
    rows, others = [], ("stock", "compile", "reduce-overhead", "ditfuse", "graphs")
    for name, case in cases.items():
        times = [_timed(case["contenders"].get(key), "ms") for key in others]
        ours = case["contenders"]["graphs"]
        times += [f"{ours[key]:.1f}" if key in ours else "" for key in ("queued_ms", "device_ms")]
        rows.append([name.removesuffix(", replayed"), *times, case["graph_bytes"] >> 20])
    header = ["Work", "Stock", "compile", "reduce-overhead", "ditfuse", "With graphs"]
    return _table([*header, "In a row", "Device time", "Graphs' MiB"], rows)


def _traffic_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        stock, ours, graphs = (case["contenders"][key] for key in ("stock", "ditfuse", "graphs"))
        times = f"{stock['ms']:.1f}", _timed(ours, "ms"), _timed(graphs, "ms")
        ratio = f"{graphs['ms'] / ours['ms']:.2f}"
        rows.append([name, *times, ratio, f"{case['replayed']:.0%}", case["graph_bytes"] >> 20])
    header = ["Requests", "Stock", "ditfuse", "With graphs", "Ratio", "Steps replayed"]
    return _table([*header, "Graphs' MiB"], rows)


def _backend_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        stock, compiled, ours = (case["contenders"][key] for key in _STEP_CONTENDERS)
        times = [_timed(own, "ms") for own in (stock, compiled, ours)]
        glue = f"{ours['glue_ms'] / stock['glue_ms']:.2f}" if "glue_ms" in ours else ""
        firsts = [f"{case['first_s'][key]:.0f}" for key in ("compile", "ditfuse")]
        ratio = f"{ours['ms'] / compiled['ms']:.2f}"
        rows.append([name, *times, ratio, glue, *firsts, sum(case["fallbacks"].values())])
    header = ["Model", "Stock", "compile", "ditfuse", "Time ÷ compile's", "Glue ÷ stock's"]
    return _table([*header, "compile's first step, s", "Ours, s", "Fallbacks"], rows)


def _budget_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        resident, groups = case["resident_ms"], min(own["ms"] for own in case["groups"].values())
        for gib, ours in case["budgets"].items():
            link = 1e3 * ours["uploaded_bytes"] / case["link_bytes_a_second"]
            times = f"{resident:.1f}", f"{link:.1f}", f"{groups:.1f}", _timed(ours, "ms")
            ratios = f"{groups / ours['ms']:.2f} ×", f"{ours['ms'] / max(resident, link):.2f}"
            rows.append([name, gib, f"{ours['reserved_bytes'] / 2**30:.2f}", *times, *ratios])
    header = ["Work", "Budget, GiB", "Reserved, GiB", "Resident", "Link", "Group offload"]
    return _table([*header, "`offload`", "Speed-up", "÷ the larger bound"], rows)


def _whole_table(cases: dict[str, Any]) -> str:
    sizes = ("allocated_bytes", "reserved_bytes", "host_bytes")
    rows = [
        [label, _timed(own, "ms"), *(f"{own[key] / 2**30:.2f}" for key in sizes)]
        for case in cases.values()
        for label, own in case["contenders"].items()
    ]
    return _table(["klein picture", "ms", "Allocated, GiB", "Reserved, GiB", "Host, GiB"], rows)


def _training_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        stock, compiled, ours = (case["contenders"].get(key) for key in _STEP_CONTENDERS)
        times = (
            f"{stock['ms']:.1f}",
            f"{compiled['ms']:.1f}" if compiled else "",
            _timed(ours, "ms"),
        )
        memory = (
            f"{stock['peak_bytes'] / 2**30:.2f}",
            f"{ours['peak_bytes'] / stock['peak_bytes']:.2f}",
        )
        rows.append([name, *times, f"{stock['ms'] / ours['ms']:.2f} ×", *memory])
    header = ["Step", "Stock", "compile", "ditfuse", "Speed-up", "Stock's GiB", "Memory ÷ stock's"]
    return _table(header, rows)


def _strict_table(cases: dict[str, Any]) -> str:
    names = {"compile": "compile", "strict": "compile, strict", "ditfuse": "ditfuse"}
    rows = [
        [name.removesuffix(", beside strict numerics"), f"{case['contenders']['stock']['ms']:.1f}"]
        + ["{ms:.1f} ({equal:.0%})".format(**case["contenders"][key]) for key in names]
        for name, case in cases.items()
    ]
    return _table(["Model", "Stock", *names.values()], rows)


def _backward_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        ours, *others = (
            _timed(case["contenders"].get(key), "device_us")
            for key in ("ditfuse", "eager", "Liger")
        )
        rows.append(
            [
                name.removesuffix(", backward"),
                f"{case['copy_us']:.1f}",
                ours,
                f"{_share(case):.0%}",
                *others,
            ]
        )
    return _table(["Backward pass", "Copy", "ditfuse", "Share of copy", "Eager", "Liger"], rows)


def tables(results: Results) -> dict[str, str]:
    """Markdown by section name."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    ops, steps = cases_of(results, "op"), cases_of(results, "step")
    found = {"machine": f"Measured on an {results['device']}, with {versions}."}
    if maps := cases_of(results, "map op"):
        found["maps"] = _op_tables(maps)["ops"].partition("\n\n")[0]
        found["passes"] = _passes_table(maps)
    if firsts := {name: case for name, case in results["cases"].items() if "first_cold_s" in case}:
        found["first"] = _first_table(firsts)
    if parts := cases_of(results, "part"):
        found |= _part_tables(parts)
    simple = {"idle": _idle_table, "weights": _weights_table, "format": _formats_table}
    simple |= {"scale": _scale_table, "replay": _replay_table, "backend": _backend_table}
    simple |= {"budget": _budget_table, "whole": _whole_table, "traffic": _traffic_table}
    simple |= {"training": _training_table, "backward": _backward_table, "strict": _strict_table}
    for kind, table in simple.items():
        if cases := cases_of(results, kind):
            found[kind] = table(cases)
    return found | (_step_tables(steps) if steps else {}) | (_op_tables(ops) if ops else {})
