"""Native gradients beside C++ tapes and Python's tools: tables, a plot, and the speed targets.

Every peer is checked to give the same value and derivative, and one that is missing is shown as
skipped. Run it on an idle machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from measure import print_targets
from rivals import report, tools
from rivals.problems import NAMES, SIX
from rivals.tools import RETAPING, TOOLS

HERE = Path(__file__).resolve().parent
SMOKE = ["logistic", "bundle_adjustment"]
# The libraries load first: they may need a newer libstdc++ than the one that NumPy would bring in.
WORKER = """
import ctypes, sys
here, plan, *libraries = sys.argv[1:]
for library in libraries:
    ctypes.CDLL(library)
sys.path[0] = here
from rivals import trials
trials.run(plan)
"""


def measure(keys, names, libraries, is_small):
    paths = {name: str(path.resolve()) for name, (path, _) in libraries.items()}
    with tempfile.TemporaryDirectory() as scratch:
        plan = Path(scratch, "plan.json")
        plan.write_text(json.dumps([keys, names, paths, is_small]))
        if subprocess.call([sys.executable, "-c", WORKER, HERE, plan, *paths.values()]):
            sys.exit("A measurement failed.")
        return json.loads(Path(scratch, "figures.json").read_text())


def targets(figures):
    """The lower bounds and the upper ones, for `print_targets`, of those that were measured."""
    keys, least, most = next(iter(figures.values())), [], []
    has_six = set(SIX) <= set(figures)
    if has_six and "stan" in keys:
        mean = geometric_mean(report.ratios(figures, "stan", SIX))
        least.append(("the six: Stan Math / flattape", mean, 9))
    if tapes := [report.ratios(figures, key) for key in RETAPING if key in keys]:
        for name, *ratios in zip(figures, *tapes, strict=True):
            least.append((f"{name}: fastest C++ tape / flattape", min(ratios), 1))
    if has_six and "jax" in keys:
        ratios = report.ratios(figures, "jax", SIX)
        least.append(("the six: jax.jit / flattape", geometric_mean(ratios), 1.4))
        most.append(("the six: flattape / jax.jit, at worst", 1 / min(ratios), 3))
    return least, most


def main(arguments=None):
    """Returns `targets`."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--smoke", action="store_true", help="small sizes; two workloads and no C++, unless named")
    add("--workloads", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    add("--peers", nargs="+", choices=TOOLS, metavar="NAME", help=", ".join(TOOLS))
    add("--prefix", help="where C++ peers are installed, besides CONDA_PREFIX and the system")
    add("--out", type=Path, default=HERE / "out", help="the folder for the plot and the figures")
    options = parser.parse_args(arguments)
    if options.prefix and not Path(options.prefix).is_dir():
        parser.error(f"--prefix: there is no folder {options.prefix}")
    options.out.mkdir(parents=True, exist_ok=True)
    names = [n for n in NAMES if n in (options.workloads or (SMOKE if options.smoke else NAMES))]
    chosen = options.peers or [k for k in TOOLS if not (options.smoke and TOOLS[k].library)]
    keys = [key for key in TOOLS if key == "flattape" or key in chosen]

    libraries, missing = tools.make_ready(keys, options.prefix)
    present = [key for key in keys if key not in missing]
    figures, operations = measure(present, names, libraries, options.smoke)
    record = {"figures": figures, "operations": operations}
    (options.out / "peers.json").write_text(json.dumps(record, indent=1))
    report.print_tables(figures, operations, keys, missing)
    report.print_notes(figures, libraries, missing)
    report.draw(figures, options.out / "peers.png")
    least, most = targets(figures)
    for rows, bound in ((least, "at least"), (most, "at most")):
        if rows:
            print_targets(rows, bound)
    return least, most


if __name__ == "__main__":
    main()
