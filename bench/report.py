"""Turns saved results into the tables and the charts of docs/benchmarks.md."""

import dataclasses
import itertools
import json
import re
from pathlib import Path

import tensorsmith as ts
from timing import US, Result

MARKER, END_MARKER = "<!-- bench/run.py writes from here -->", "<!-- to here. -->"
# Results of other releases stay in the files, and out of the docs.
RELEASE = f"{US} {ts.__version__}"
NUMBER = re.compile(r"(\d+(?:\.\d+)?)")


def _speed(result: Result, name: str) -> str:
    seconds = result.seconds[name]
    if result.payload:
        rate = result.payload / seconds / 1e9
        return f"{rate:.0f} GB/s" if rate >= 100 else f"{rate:.3g} GB/s"
    scale, unit = next(
        pair for pair in ((1, "s"), (1e3, "ms"), (1e6, "µs"), (1e9, "ns")) if seconds * pair[0] >= 1
    )
    return f"{seconds * scale:.3g} {unit}"


def rows(result: Result) -> list[str]:
    lines = []
    for mine, other, target in result.targets:
        ratio = result.seconds[other] / result.seconds[mine]
        verdict = (
            ""
            if target is None
            else f"{target:g}"
            if ratio >= target
            else f"{target:g}, **missed**"
        )
        work = result.work + mine.removeprefix(US)
        lines.append(
            f"| {work} | {_speed(result, mine)} | {other}: {_speed(result, other)} | {ratio:.2f} | "
            f"{verdict} |"
        )
    return lines


def remarks(result: Result) -> list[str]:
    shown = {name for target in result.targets for name in target[:2]}
    others = "; ".join(
        f"{name}: {_speed(result, name)}" for name in result.seconds if name not in shown
    )
    text = " ".join(filter(None, [result.note, others and f"Others: {others}."]))
    return [f"- {result.work}. {text}"] if text else []


def _chosen(results: list[Result], patterns: list[str]) -> list[Result]:
    """Each result that has a row which matches, with only those rows."""
    chosen = []
    for pattern, result in itertools.product(patterns, results):
        targets = [
            target
            for target in result.targets
            if re.fullmatch(pattern, f"{result.work}{target[0].removeprefix(US)} / {target[1]}")
        ]
        if targets:
            chosen.append(dataclasses.replace(result, targets=targets))
    return chosen


def _merged(notes: list[str]) -> str:
    """Notes that differ only in their numbers, as one with ranges."""
    pieces = zip(*(NUMBER.split(note) for note in notes), strict=True)
    return "".join(
        f"{min(it, key=float)} to {max(it, key=float)}" if len(set(it)) > 1 else it[0]
        for it in pieces
    )


def _table(results: list[Result]) -> list[str]:
    lines = ["| Work | tensorsmith | Against | Ratio | Target |", "|---|---|---|---|---|"]
    lines += [*(row for result in results for row in rows(result)), ""]
    alike: dict[str, dict[str, str]] = {}
    for result in results:
        if result.note:
            alike.setdefault(NUMBER.sub("", result.note), {})[result.work] = result.note
    for notes in alike.values():
        subject = f"{'; '.join(notes)}: " if len(notes) < len(results) else ""
        lines += [subject + _merged(list(notes.values())), ""]
    settings = dict.fromkeys(result.setting for result in results)
    return [*lines, *(f"Measured with {it}\n" for it in settings)]


def _draw(bars: dict[str, tuple[float, bool]], title: str, unit: str, path: Path) -> None:
    """Each bar has its length, and whether it is ours."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": US, "font.family": "sans-serif"})
    figure, axis = plt.subplots(figsize=(8, 0.3 * len(bars) + 1), layout="constrained")
    colours = ["tab:blue" if is_ours else "darkgray" for _, is_ours in bars.values()]
    drawn = axis.barh(list(bars), [length for length, _ in bars.values()], color=colours)
    axis.bar_label(drawn, fmt="%.1f", padding=2)
    axis.set(title=title, xlabel=unit)
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_loaders(results: list[Result], path: Path) -> None:
    result = results[0]
    names = [it for it in result.seconds if it == US or not it.startswith(US)]
    names.sort(key=result.seconds.__getitem__)
    bars = {name: (result.payload / result.seconds[name] / 1e9, name == US) for name in names}
    _draw(bars, f"{result.work}, onto {result.setting.split('; ')[1]}", "GB/s", path)


def _draw_programs(results: list[Result], path: Path) -> None:
    bars = {
        it.work.replace("`", ""): (it.seconds[other] / it.seconds[mine], True)
        for it in results
        for mine, other, _ in it.targets
    }
    _draw(bars, "Programs under patch()", "times as fast as without it", path)


# Each section's title, its device, the rows that it shows as "work / against", and its chart.
SECTIONS = [
    (
        "Loading onto a GPU",
        "cuda",
        [r"Load [\d.]+ GB, (file cached|cache dropped) / .*"],
        ("benchmarks.svg", "The speed of each loader", _draw_loaders),
    ),
    (
        "Whole programs",
        "cuda",
        [r"(A Llama|Its `.bin`|`load_state_dict|A mixture|diffusers).*"],
        ("programs.svg", "How much faster each program is under patch()", _draw_programs),
    ),
    ("Quantized models on a GPU", "cuda", ["Decode .*"], None),
    (
        "Saving from a GPU",
        "cuda",
        [r"Save [\d.]+ GB to .*", "Save the Llama .*", "`save_async`'s stall for .* first call .*"],
        None,
    ),
    (
        "On the cpu",
        "cpu",
        [
            r"Load [\d.]+ GB into owned memory / .*",
            "Load and free .* again and again / torch.load",
            "Load 20,000 tiny tensors / .*",
            "Start Python.*",
            "384 columns .*",
            r"Save [\d.]+ GB to a new file / .*",
            "Decode (block FP8|MXFP4|Q4_K) .* original",
            "Decode .* / (bitsandbytes|ggml's decoder)",
            "`convert` .* ZeRO-3 .*",
        ],
        None,
    ),
]


def write_docs(saved: Path, page: Path) -> None:
    lines = [page.read_text().partition(MARKER)[0] + MARKER, ""]
    for title, device, patterns, chart in SECTIONS:
        results = [
            Result(**it) for it in json.loads((saved / f"{device}.json").read_text()).values()
        ]
        current = [it for it in results if it.setting.startswith(f"{RELEASE};")]
        if not (chosen := _chosen(current, patterns)):
            continue
        lines += [f"## {title}", ""]
        if chart is not None:
            name, description, draw = chart
            draw(chosen, page.with_name(name))
            lines += [f"![{description}]({name})", ""]
        lines += _table(chosen)
    method = page.read_text().partition(END_MARKER)[2]
    page.write_text("\n".join([*lines, END_MARKER]) + method)
