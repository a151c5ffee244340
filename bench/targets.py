"""Every benchmark in turn, and then all their targets, each marked as met or missed.

It takes half an hour or more. Run it on an idle machine.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from measure import print_table

HERE = Path(__file__).resolve().parent
SCRIPTS = [
    "peers",
    "higher_orders",
    "parallel",
    "scaling",
    "ties",
    "replay",
    "gpu",
    "compiled",
    "run",
]


def targets_of(name, arguments, log):
    """The script's output goes to the screen and the log. Its targets are read from its tables."""
    command, rows, bound = [sys.executable, "-u", HERE / f"{name}.py", *arguments], [], ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        for line in script.stdout:
            for stream in (sys.stdout, log):
                print(line, end="", file=stream, flush=True)
            match [cell.strip() for cell in line.split("|")[1:-1]]:
                case ["ratio", "measured", bound, ""]:
                    pass
                case [ratio, measured, limit, "met" | "MISSED" as verdict]:
                    rows.append([name, ratio, measured, f"{bound} {limit}", verdict])
    return rows + [[name, "the script itself", "-", "-", "FAILED"]] * bool(script.returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=SCRIPTS)
    parser.add_argument("--prefix", help="where the C++ peers are installed")
    parser.add_argument("--out", type=Path, default=HERE / "out", help="for tables and plots")
    options, rows = parser.parse_args(), []
    options.out.mkdir(parents=True, exist_ok=True)
    arguments = {"peers": ["--out", options.out], "run": ["--out", options.out]}
    arguments["peers"] += ["--prefix", options.prefix] if options.prefix else []
    for name in options.only:
        with open(options.out / f"{name}.md", "w", encoding="utf-8") as log:
            rows += targets_of(name, arguments.get(name, []), log)
    print_table("All targets", ["script", "ratio", "measured", "target", ""], rows)
    return any(row[-1] == "FAILED" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
