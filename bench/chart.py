"""Draws the README's chart of headline ratios from the results that `python -m bench --json FILE` wrote."""

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring


class Headline(NamedTuple):
    work: str
    against: str
    suite: str
    title: str  # matches the start of a comparison's title


# Whole models are as published, against the faster of eager and compiled torch. The tables' shapes are drawn at random.
HEADLINES = [
    Headline("Embedding lookup and update", "FBGEMM", "random_tables", "Lookup and row-wise Adagrad"),
    Headline("Embedding lookup", "FBGEMM or torch", "random_tables", "Lookup, random shapes"),
    Headline("Lookup and update on disk, 10% cached", "RocksDB", "disk", "Lookup and update, cache 10%"),
    *(
        Headline(f"Training {work}, {dtype}", against, suite, f"{title}, hotrow eager, {dtype}")
        for work, against, suite, title in (
            ("DLRM", "FBGEMM with eager or compiled torch", "dlrm", "DLRM as published, training step"),
            ("sequence models", "padded torch, eager or compiled", "sequence_models", "A sequence model's step"),
        )
        for dtype in ("float32", "bfloat16")
    ),
    Headline("DLRM scoring latency", "torch, Inductor or ONNX Runtime", "serving", "DLRM as published, scoring"),
]

WIDTH, ROW, BARS_START, BARS_END = 750, 42, 330, 690
# Each has a contrast of 4 or more with white and with black, so the chart needs no background.
INK, BAR = "#747c86", "#2f7ddb"
TIMES = "\N{MULTIPLICATION SIGN}"


def mean_ratio(headline: Headline, records: list[dict]) -> float:
    """The geometric mean over the cases, each against its fastest peer."""
    ratios = [
        min(record["peers"].values()) / record["ours"]
        for record in records
        if record["suite"] == headline.suite and record["title"].startswith(headline.title) and record["peers"]
    ]
    if not ratios:
        raise SystemExit(f"error: the results lack {headline.title!r}; run the suite {headline.suite}")
    return statistics.geometric_mean(ratios)


def draw(ratios: dict[Headline, float]) -> str:
    unit, bottom = (BARS_END - BARS_START) / max(1, *ratios.values()), ROW * len(ratios)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(WIDTH), viewBox=f"0 0 {WIDTH} {bottom + 24}")
    svg.attrib |= {"height": str(bottom + 24), "font-family": "Helvetica, Arial, sans-serif", "fill": INK}

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        SubElement(svg, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}).text = text

    for number, (headline, ratio) in enumerate(ratios.items()):
        top, length = ROW * number, round(ratio * unit)
        add("text", headline.work, x=BARS_START - 12, y=top + 18, text_anchor="end", font_size=13, font_weight="bold")
        add("text", f"against {headline.against}", x=BARS_START - 12, y=top + 33, text_anchor="end", font_size=12)
        add("rect", x=BARS_START, y=top + 10, width=length, height=22, rx=2, fill=BAR)
        add(
            "text",
            f"{ratio:.{int(ratio < 10)}f}{TIMES}",
            x=BARS_START + length + 8,
            y=top + 26,
            font_size=15,
            font_weight="bold",
        )
    peer = BARS_START + round(unit)
    add("path", d=f"M{peer} 4V{bottom + 2}", stroke=INK, stroke_dasharray="3 3")
    add("text", f"1{TIMES}: the fastest peer's speed", x=peer - 6, y=bottom + 17, font_size=12)
    indent(svg)
    return tostring(svg, "unicode") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "speed.svg")
    options = parser.parse_args()
    records = [record for path in options.results for record in json.loads(path.read_text())]
    ratios = {headline: mean_ratio(headline, records) for headline in HEADLINES}
    options.out.write_text(draw(ratios))
    for headline, ratio in ratios.items():
        print(f"{ratio:5.1f}x  {headline.work}, against {headline.against}")


if __name__ == "__main__":
    main()
