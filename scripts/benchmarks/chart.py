"""The chart in the README."""

import statistics
from pathlib import Path

PANELS = ("Durable save", "Eager load, warm", "Restore into a model, warm")


def draw(results: dict[str, dict[str, list[float]]], machine: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.7), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        shown = (name for name in results[title] if name == "h5ckpt" or not name.startswith(("h5ckpt", "raw")))
        medians = {name: statistics.median(results[title][name]) for name in shown}
        colours = ["#1f6feb" if name == "h5ckpt" else "#9aa4b2" for name in medians]
        axes.bar_label(axes.barh(list(medians), list(medians.values()), color=colours), fmt="%.2f s", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.3 * max(medians.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"GPT-2 with AdamW; shorter is better. {machine}", fontsize=9)
    figure.savefig(file, dpi=110)
