"""Times hotrow beside its peers, and prints the ratios."""

import argparse
import dataclasses
import gc
import importlib
import json
import os
import pkgutil
import re
from pathlib import Path

from bench import suites

# What each library reads when it is loaded. ONNX Runtime has no such setting, and MKL obeys only on Intel's CPUs.
CAPS = {
    "avx2": {
        "HOTROW_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",  # Inductor follows it too
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    }
}


def parse_options() -> argparse.Namespace:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases where 'title: label' matches")
    parser.add_argument("--threads", type=int, help="for every contender (default: torch's count)")
    parser.add_argument("--isa", choices=CAPS, help="caps the instruction set of every contender")
    parser.add_argument("--seconds", type=float, default=0.25, help="spent timing each contender in each case")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result there, in seconds")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    options.suites = options.suites or names
    return options


def main() -> None:
    options = parse_options()
    os.environ.update(CAPS.get(options.isa, {}))
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "20"  # 2**20 cycles, or its idle threads spin through the next contender
    if options.threads:
        os.environ["OPENBLAS_NUM_THREADS"] = str(options.threads)
    # Only now, so that the libraries see those settings.
    import torch

    import hotrow.__main__
    from bench import harness

    torch.set_num_threads(options.threads or torch.get_num_threads())
    hotrow.__main__.describe_installation()
    harness.wait_for_threads_to_spread(1.0)
    records, ranked = [], []
    for name in options.suites:
        comparisons = importlib.import_module(f"bench.suites.{name}").COMPARISONS
        gc.freeze()  # or the collection before each case would walk all of torch
        for comparison in comparisons:
            if labels := [label for label in comparison.cases if re.search(options.k, f"{comparison.title}: {label}")]:
                results = harness.run(comparison, labels, options.seconds)
                ranked += results if comparison.ranked else []
                records += [{"suite": name, **dataclasses.asdict(result)} for result in results]
                if options.json:  # as they come, so that an interrupted run keeps what it has
                    options.json.write_text(json.dumps(records, indent=1))
    print("\nThe ten worst ratios")
    for result in sorted(ranked, key=lambda result: result.ratio)[:10]:
        print(f"  {result.ratio:5.2f}x  {result.title}: {result.label}")


if __name__ == "__main__":
    main()
