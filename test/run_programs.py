"""Checks random programs beside the oracle, and prints a reproducer for each failure.

python test/run_programs.py 0 1000 --shrink
python test/run_programs.py --case "{'seed': 7, ...}"
"""

import argparse
import ast
import collections
import os
import sys
import tempfile

from programs.drawing import draw_case
from programs.judging import judge
from programs.shrinking import shrink

SEEDS_AT_ONCE = 30


def _fails(case):
    return all(outcome.verdict == "failed" for _, outcome in judge([case]))


def _list_rounds(arguments):
    if arguments.case:
        return [arguments.case]
    seeds = range(arguments.first, arguments.end)
    return (
        [draw_case(seed, arguments.ranks) for seed in seeds[at : at + SEEDS_AT_ONCE]]
        for at in range(0, len(seeds), SEEDS_AT_ONCE)
    )


def _run(arguments):
    counts = collections.Counter()
    for cases in _list_rounds(arguments):
        for case, (verdict, detail) in judge(cases):
            counts[verdict] += 1
            if verdict != "passed":
                print(f"seed {case['seed']} {verdict}: {detail}", flush=True)
            if verdict == "failed":
                small = shrink(case, _fails) if arguments.shrink else case
                print(f'{sys.executable} {sys.argv[0]} --case "{small}"', flush=True)
        print(", ".join(f"{n} {each}" for each, n in counts.items()), flush=True)
    return 1 if counts["failed"] else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", default=100, help="the last plus 1")
    parser.add_argument("--ranks", type=int, help="for all cases; by default 1 to 4")
    parser.add_argument(
        "--case", type=ast.literal_eval, action="append", help="in place of seeds"
    )
    parser.add_argument("--shrink", action="store_true", help="shrink what fails")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("DSX_CACHE_DIR", cache)
        return _run(parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
