"""Draws docs/performance.svg from the table under "One rank" in docs/performance.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).parents[2] / "docs/performance.md"
COLOURS = {"ggufrun": "#1f6fb4", "ik_llama.cpp": "#e69f00", "llama.cpp": "#999999"}


def main() -> None:
    section = PAGE.read_text("utf-8").split("## One rank\n")[1].split("\n#")[0]
    lines = [[cell.strip(" `") for cell in line.split("|")] for line in section.splitlines() if line.startswith("|")]
    rows = [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]
    files = list(dict.fromkeys(row["File"] for row in rows))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ggufrun", "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, len(files), figsize=(13, 3.2), sharey=True, layout="constrained")
    for file, panel in zip(files, panels, strict=True):
        own = [row for row in rows if row["File"] == file]
        rates = np.array([[float(row[name] or "nan") for row in own] for name in COLOURS])
        for place, (name, colour) in enumerate(COLOURS.items()):
            ratios = rates[place] / np.nanmax(rates[1:], 0)
            bars = panel.bar(np.arange(len(own)) + 0.28 * (place - 1), ratios, 0.26, color=colour, label=name)
            if name == "ggufrun":
                panel.bar_label(bars, [row["Ratio"] for row in own])
        panel.set(title=file, xticks=range(len(own)), xticklabels=[row["Work"] for row in own])
        panel.margins(y=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Speed; the better peer is 1")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
