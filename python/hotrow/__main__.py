"""`python -m hotrow` prints what this installation runs on."""

import hotrow
from hotrow.cpu.runtime import machine
from hotrow.launch import cuda_library


def main() -> None:
    l1, l2 = machine.cache_sizes()
    print(f"hotrow {hotrow.__version__}")
    print(f"instruction set: {machine.instruction_sets[-1]}")
    print(f"caches per core: L1 {l1 >> 10} KiB, L2 {l2 >> 10} KiB")
    print(f"threads: {hotrow.get_num_threads()}")
    print(f"CUDA architectures: {', '.join(cuda_library.architectures()) or 'none'}")


if __name__ == "__main__":
    main()
