"""Draw results of compare_servers.py as an SVG bar chart, with a group of bars for each workload.

    python benchmark/chart.py results.jsonl --output speed.svg \\
        --title "One H100, DeepSeek-V2-Lite's shape"

A results file has a JSON object on each line: a "label", and tokens per second under each
workload's name. Lines with one label are merged, and later figures win. Ratios are to the first
server, or to --baseline.
"""

import argparse
import json
from html import escape
from pathlib import Path

Results = dict[str, dict[str, float]]  # tokens per second, by server and workload

CAPTIONS = {
    "gsm8k": "64 at a time",
    "single": "1 request",
    "rollout": "256 at once",
    "prefill": "8 long prompts",
    "long": "16k context",
    "serve": "uneven lengths",
    "groups": "RL groups of 8",
    "score": "prompt log-probs",
    "agents": "16 long contexts",
    "one-4k": "4k context",
    "book": "30k prompts",
    "three": "3 requests",
    "shared-8k": "2 shared contexts",
    "sessions": "16 agents' turns",
    "one-session": "1 agent's turns",
    "repository": "100k prompts",
}
# In tables only, since shorter is better.
LATENCIES = [f"chat-{kind}-p{percent}-ms" for kind in ("first", "later") for percent in (50, 99)]
# The baseline is grey.
COLORS = ("#8c959f", "#2f81f7", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
WIDTH = 680
MARGIN = 16
BARS_LEFT = 124
LONGEST_BAR = 410
ROW = 19
# The chart has a background of its own, since a page's theme need not be the browser's.
STYLE = (
    "text{fill:#1f2328}.faint{fill:#59636e}.card{fill:#fff;stroke:#d1d9e0}@media(prefers-color-scheme:dark)"
    "{text{fill:#f0f6fc}.faint{fill:#9198a1}.card{fill:#0d1117;stroke:#3d444d}}"
)


def _parse(line: bytes) -> tuple[str, dict[str, float]]:
    row = json.loads(line)
    if (
        not isinstance(row, dict)
        or not isinstance(label := row.get("label"), str)
        or not label.isprintable()
    ):
        raise ValueError('expected a JSON object with a printable "label"')
    speeds = {name: row[name] for name in (*CAPTIONS, *LATENCIES) if name in row}
    for name, speed in speeds.items():
        if type(speed) not in (int, float) or not 1e-9 < speed < 1e12:
            raise ValueError(f"{name} is {speed!r}, not a number of tokens per second")
    return label or "unnamed", speeds


def read_results(paths: list[Path]) -> Results:
    results: Results = {}
    for path in paths:
        try:
            lines = path.read_bytes().splitlines()
        except OSError as error:
            raise SystemExit(f"cannot read {path}: {error.strerror}") from error
        for number, line in enumerate(lines, 1):
            try:
                label, speeds = _parse(line) if line.strip() else ("", {})
            except (ValueError, RecursionError) as error:
                raise SystemExit(f"{path}, line {number}: {error}") from error
            if speeds:
                results.setdefault(label, {}).update(speeds)
    return results


def baseline_first(results: Results, baseline: str | None) -> Results:
    if not results:
        raise SystemExit("there are no results to show")
    if baseline is not None and baseline not in results:
        raise SystemExit(f"--baseline {baseline}: choose from {', '.join(results)}")
    return results if baseline is None else {baseline: results[baseline]} | results


def figures_of(results: Results) -> list[str]:
    names = (*CAPTIONS, *LATENCIES)
    return [name for name in names if any(name in speeds for speeds in results.values())]


def workloads_of(results: Results) -> list[str]:
    return [name for name in figures_of(results) if name in CAPTIONS]


def describe(results: Results, label: str, workload: str) -> str:
    """A speed, and its ratio to the first server's."""
    first = next(iter(results))
    speed = results[label].get(workload)
    base = results[first].get(workload)
    if speed is None:
        return "not run"
    return f"{speed:,.{0 if speed >= 100 else 1}f}" + (
        f" ({speed / base:.2f}×)" if base and label != first else ""
    )


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def _bar(x: float, y: float, width: float, color: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{ROW - 4}" rx="2" '
        f'fill="{color}"/>'
    )


def draw(results: Results, title: str) -> str:
    if len(results) > len(COLORS):
        raise SystemExit(
            f"a chart has colors for {len(COLORS)} servers, and these results have {len(results)}"
        )
    colors = dict(zip(results, COLORS, strict=False))
    parts = [
        _text(MARGIN, 28, title, 'font-size="16" font-weight="bold"'),
        _text(
            MARGIN,
            47,
            "Tokens per second; longer is better. Each workload has its own scale.",
            'class="faint"',
        ),
    ]
    x = MARGIN
    y = 60
    for label, color in colors.items():
        width = 36 + 7 * len(label)
        if x > MARGIN and x + width > WIDTH:
            x = MARGIN
            y = y + ROW + 2
        parts += [_bar(x, y, ROW - 4, color), _text(x + ROW + 1, y + 12, label)]
        x += width
    y += 2 * ROW
    for workload in workloads_of(results):
        parts.append(_text(MARGIN, y + 12, workload, 'font-weight="bold"'))
        parts.append(_text(MARGIN, y + 28, CAPTIONS[workload], 'class="faint" font-size="12"'))
        fastest = max(speeds.get(workload, 0) for speeds in results.values())
        for row, (label, color) in enumerate(colors.items()):
            top = y + row * ROW
            length = LONGEST_BAR * results[label].get(workload, 0) / fastest
            parts.append(_bar(BARS_LEFT, top, length, color))
            parts.append(
                _text(BARS_LEFT + length + 6, top + 12, describe(results, label, workload))
            )
        y += max(len(results), 2) * ROW + 14
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 '
        f'{WIDTH} {y}" role="img" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{y - 1}" rx="6"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True, help="the SVG file to write")
    parser.add_argument("--title", default="Throughput")
    parser.add_argument("--baseline", help="the label that the others are compared with")
    options = parser.parse_args()
    chart = draw(baseline_first(read_results(options.results), options.baseline), options.title)
    try:
        options.output.write_text(chart, encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"cannot write {options.output}: {error.strerror}") from error


if __name__ == "__main__":
    main()
