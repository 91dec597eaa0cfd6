"""Draws docs/images/speed.svg from the table of ratios in docs/performance.md."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def read_rows():
    table = (DOCS_DIRECTORY / "performance.md").read_text().partition("| Ratio |\n")[2].partition("\n\n")[0]
    for line in table.splitlines()[1:]:
        workload, _, peer, _, ratio = (cell.strip().replace("`", "") for cell in line.strip("|").split("|"))
        yield f"{workload} ({peer})", parse_ratio(ratio)


def parse_ratio(cell):
    return float(cell.removesuffix("\N{MULTIPLICATION SIGN}"))


names, ratios = zip(*read_rows(), strict=True)
figure = Figure(figsize=(9, 0.3 * len(names) + 1), layout="constrained")
axes = figure.subplots()
colors = ["#2a7ab9" if ratio >= 1 else "#b9552a" for ratio in ratios]
axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colors)
for name, ratio in zip(names, ratios, strict=True):
    axes.annotate(f"{ratio:g}", (max(ratio, 1), name), (6, -3), textcoords="offset points")
axes.set(xscale="log", xlabel="nestune against the peer: above 1, nestune is ahead")
axes.xaxis.set_major_formatter("{x:g}")
axes.margins(x=0.08, y=0.02)
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nestune"}):
    figure.savefig(DOCS_DIRECTORY / "images/speed.svg", metadata={"Date": None, "Creator": None})
