"""Kernel modules, each built once per instruction set as `<family>_<set>`. Only `load_kernels` may import them."""
