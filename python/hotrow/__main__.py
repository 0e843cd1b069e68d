"""Without a command, prints what this installation runs on."""

import argparse
import sys

import hotrow
from hotrow.cpu.runtime import machine
from hotrow.launch import cuda_library
from hotrow.store import local_path
from hotrow.tables.io import inspection


def describe_installation() -> None:
    l1, l2 = machine.cache_sizes()
    print(f"hotrow {hotrow.__version__}")
    print(f"instruction set: {machine.instruction_sets[-1]}")
    print(f"caches per core: L1 {l1 >> 10} KiB, L2 {l2 >> 10} KiB")
    print(f"threads: {hotrow.get_num_threads()}")
    print(f"CUDA architectures: {', '.join(cuda_library.architectures()) or 'none'}")


def inspect(path: str) -> None:
    """Shows a directory's tables, rows, space and checkpoints."""
    print(*inspection.describe(path), sep="\n")


def verify(path: str) -> None:
    """Reads every record of a directory, and exits with 1 if any is damaged."""
    files, errors = inspection.find_damage(path)
    for error in errors:
        print(f"{error.filename}: {error.strerror}")
    print(f"read {files:,} files; {len(errors) or 'none'} damaged")
    sys.exit(bool(errors))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hotrow", description=__doc__)
    commands = parser.add_subparsers(metavar="COMMAND")
    for command in inspect, verify:
        subparser = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        subparser.add_argument("directory", metavar="DIR")
        subparser.set_defaults(command=command)
    if "command" not in (options := parser.parse_args()):
        return describe_installation()
    try:
        options.command(local_path(options.directory))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
