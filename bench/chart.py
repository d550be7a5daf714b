"""Draws the step of each system beside the matmul floor. Needs matplotlib."""

import importlib
from pathlib import Path
from statistics import median

from variants import Variant, find_fastest, find_floor

_SYSTEMS = {
    "dsx": ("dsx, ZeRO-3", "tab:blue"),
    "dsx-mkl": ("dsx with the peers' MKL", "lightsteelblue"),
    "fsdp2": ("FSDP2", "darkgray"),
    "deepspeed": ("DeepSpeed, ZeRO-3", "darkgray"),
}


def draw(results: dict[str, list[Variant]], path: Path) -> None:
    plots = importlib.import_module("matplotlib.pyplot")
    plots.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    size = (2 + 2 * len(results), 2)
    figure, (panels,) = plots.subplots(
        1, len(results), figsize=size, sharey=True, squeeze=False
    )
    for panel, (workload, variants) in zip(panels, results.items(), strict=True):
        for system, (label, colour) in _SYSTEMS.items():
            for fastest in find_fastest(variants, system):
                bars = panel.barh(label, median(fastest.latest_times), color=colour)
                panel.bar_label(bars, fmt="%.3g", padding=3)
        # The floor is at MKL's rate, so it does not cross the first bar.
        panel.axvline(find_floor(variants), ymax=0.73, color="black", linestyle=":")
        panel.set(title=workload, xlabel="Seconds a step")
        panel.margins(x=0.45)
    panels[0].invert_yaxis()
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})
