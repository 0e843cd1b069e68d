"""Times hotrow beside its peers, and prints the ratios."""

import argparse
import importlib
import pkgutil
import re

import torch

import hotrow.__main__
from bench import harness, suites


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases where 'title: label' matches")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for every contender")
    parser.add_argument("--seconds", type=float, default=0.25, help="spent timing each contender in each case")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")

    torch.set_num_threads(options.threads)
    hotrow.__main__.main()
    harness.wait_for_threads_to_spread(1.0)
    results = []
    for name in options.suites or names:
        for comparison in importlib.import_module(f"bench.suites.{name}").COMPARISONS:
            if labels := [label for label in comparison.cases if re.search(options.k, f"{comparison.title}: {label}")]:
                results += harness.run(comparison, labels, options.seconds)
    if len(options.suites) != 1:
        print("\nThe ten worst ratios")
        for result in sorted(results, key=lambda result: result.ratio)[:10]:
            print(f"  {result.ratio:5.2f}x  {result.title}: {result.label}")


if __name__ == "__main__":
    main()
