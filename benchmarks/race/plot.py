"""The race as a plot: the time that each peer adds to a step, and that we add at its peak."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.race.methods import EVERY_BLOCK, EVERY_SECOND_BLOCK, PLAIN, Ours, Peer
from benchmarks.race.rounds import Results
from benchmarks.race.timing import Timing
from harness import stand_in

_BAR = 0.38
_PEERS = (EVERY_BLOCK, EVERY_SECOND_BLOCK)  # Those that every job has.


def draw(jobs: Mapping[str, Results], path: Path) -> None:
    figure = Figure(figsize=(9, 1.4 + 0.36 * len(jobs)), layout="constrained")
    panels = figure.subplots(1, len(_PEERS), sharex=True, sharey=True)
    for panel, peer in zip(panels, _PEERS, strict=True):
        bars: list[tuple[Peer | Ours, str, str]] = [
            (peer, "torch.utils.checkpoint", "#d55e00"),
            (Ours(peer), "torch-dtr", "#0072b2"),
        ]
        for side, (method, label, color) in zip((-0.5, 0.5), bars, strict=True):
            places = [row + side * _BAR for row in range(len(jobs))]
            added = [_find_added_time(results, method) for results in jobs.values()]
            panel.barh(places, added, _BAR, label=label, color=color)
        panel.set_title(f"At the peak of checkpointing\n{peer.title}", fontsize="medium")
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(jobs)), list(jobs))
    panels[0].invert_yaxis()
    where = " (modelled on the CUDA stand-in, not a GPU)" if stand_in.IN_USE else ""
    figure.supxlabel(f"Time added to a plain step{where}", fontsize="medium")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dtr"}):
        figure.savefig(path, metadata={"Creator": None, "Date": None})


def _find_added_time(results: Results, method: Peer | Ours) -> float:
    """Not a number where a run has failed, which leaves its bar out."""
    timing, plain = results.get(method), results[PLAIN]
    if isinstance(timing, Timing) and isinstance(plain, Timing):
        return timing.step_seconds / plain.step_seconds - 1
    return float("nan")
