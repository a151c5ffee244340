"""The tables and the plot. `figures[workload][tool]` has the seconds, first seconds and bytes."""

from statistics import geometric_mean

from measure import figure, peer, print_table
from rivals.problems import SIX
from rivals.tools import TOOLS

# Tools of one kind share a colour.
MARKS = {
    "stan": ("#d55e00", "o"),
    "cppad": ("#d55e00", "s"),
    "adolc": ("#d55e00", "^"),
    "cppad-replay": ("#e69f00", "s"),
    "adolc-replay": ("#e69f00", "^"),
    "casadi": ("#e69f00", "D"),
    "jax": ("#0072b2", "o"),
    "torch": ("#56b4e9", "s"),
    "autograd": ("#56b4e9", "^"),
    "closures": ("#999999", "D"),
    "hand": ("#009e73", "*"),
}


def ratios(figures, key, names=None):
    """The tool's time over flattape's, on each workload."""
    rows = [figures[name] for name in names or figures]
    return [row[key]["seconds"] / row["flattape"]["seconds"] for row in rows]


def print_tables(figures, operations, keys, missing):
    columns = [key for key in keys if not TOOLS[key].only]
    header = ["workload", *(TOOLS[key].title for key in columns)]

    def rows(field, scale):
        def cell(name, key):
            number = figures[name].get(key, {}).get(field)
            return "skipped" if key in missing else number and number * scale(name)

        return [[name, *(cell(name, key) for key in columns)] for name in figures]

    print_table("Value and gradient, microseconds", header, rows("seconds", lambda _: 1e6))
    relative = rows("seconds", lambda name: 1 / figures[name]["flattape"]["seconds"])
    for title, names in (("the six", SIX), ("all above", list(figures))):
        if set(names) <= set(figures):
            means = [
                "skipped" if key in missing else geometric_mean(ratios(figures, key, names))
                for key in columns
            ]
            relative.append([f"geometric mean, {title}", *means])
    print_table("Time over flattape's: below 1, flattape loses", header, relative)
    print_table("Set-up and first call, milliseconds", header, rows("first", lambda _: 1e3))
    print_table("Peak memory, MB", header, rows("bytes", lambda _: 1e-6))
    sizes = rows("bytes", lambda name: 1 / operations[name])
    sizes = [[name, f"{operations[name]:,}", *cells] for name, *cells in sizes]
    print_table("Peak bytes per operation", [header[0], "operations", *header[1:]], sizes)


def print_notes(figures, libraries, missing):
    print()
    for name, row in figures.items():
        for key in (key for key in row if TOOLS[key].only):
            time, first = figure(1e6 * row[key]["seconds"]), figure(1e3 * row[key]["first"])
            print(f"{name} with {TOOLS[key].title}: {time} microseconds, and {first} ms at first.")
    for name, (_, seconds) in libraries.items():
        print(f"{TOOLS[name].title}: {figure(seconds)} s to compile, not in its first calls.")
    for key, remedy in missing.items():
        print(f"{TOOLS[key].title} was skipped: {remedy}.")


def draw(figures, path):
    if not (module := peer("matplotlib.figure")):
        print("The plot was skipped: pip install matplotlib.")
        return
    plot = module.Figure(figsize=(10, 1.8 + 0.42 * len(figures)), layout="constrained")
    axes = plot.subplots()
    keys = [key for key in MARKS if key in next(iter(figures.values()))]
    for i, key in enumerate(keys):
        colour, marker = MARKS[key]
        heights = [row + 0.6 * ((i + 0.5) / len(keys) - 0.5) for row in range(len(figures))]
        size = 90 if marker == "*" else 36
        axes.scatter(ratios(figures, key), heights, size, colour, marker, label=TOOLS[key].title)
    for row in range(0, len(figures), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.axvline(1.0, color="black", linewidth=1.5, label="flattape")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,g}\N{MULTIPLICATION SIGN}")
    axes.grid(axis="x", color="0.85")
    axes.set_axisbelow(True)
    times = [figure(1e3 * row["flattape"]["seconds"]) for row in figures.values()]
    labels = [f"{name} ({time} ms)" for name, time in zip(figures, times, strict=True)]
    axes.set_yticks(range(len(figures)), labels)
    axes.set_ylim(len(figures) - 0.5, -0.5)
    axes.set_title("Time for a value and gradient, as a multiple of flattape's")
    axes.set_xlabel("Left of the line, the peer is faster; right of it, flattape is")
    axes.legend(loc="center left", bbox_to_anchor=(1.0, 0.5), frameon=False)
    plot.savefig(path, dpi=100)
    print(f"The plot is in {path}.")
