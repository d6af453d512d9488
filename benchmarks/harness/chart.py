"""One chart of a run: for each workload, how many times longer than ours each peer takes."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

WIN, LOSS = "#9ecae1", "#f4978e"
MARKERS = "osD^v"


def draw(path, ratios, machine):
    """`ratios` maps each workload's label to each peer's time over ours."""
    figure = Figure(figsize=(9, 1.6 + 0.26 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    margins = [min(each.values()) for each in ratios.values()]
    colours = [WIN if margin >= 1 else LOSS for margin in margins]
    axes.barh(range(len(ratios)), [margin - 1 for margin in margins], 0.7, 1, color=colours)
    peers = dict.fromkeys(name for each in ratios.values() for name in each)
    for name, marker in zip(peers, MARKERS):
        points = [(each[name], row) for row, each in enumerate(ratios.values()) if name in each]
        axes.plot(*zip(*points), marker, markersize=4.5, label=name)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set(
        major_locator=LogLocator(2, numticks=20),
        minor_locator=NullLocator(),
        major_formatter=FuncFormatter(lambda ratio, _: f"{ratio:g}x"),
    )
    axes.set_xlim(left=min(0.5, 0.9 * min(margins)))
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set_ylim(len(ratios) - 0.5, -0.5)
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(range(len(ratios)), [f"{margin:.2f}x" for margin in margins])
    axes.set_xlabel(
        f"a peer's time over ours; bars end at the fastest peer, red is a loss\n{machine}"
    )
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(path, dpi=120)
