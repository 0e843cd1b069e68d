#!/bin/sh
# Runs a Python command on a copy of the built package whose store is compiled with AddressSanitizer and UBSan:
#   tests/store/sanitize.sh -m tests.store.fuzz --seconds 60
set -eu
python=${PYTHON:-python}
copy=build/sanitized
rm -rf $copy && mkdir -p $copy && cp -RL python/hotrow $copy/
includes=$($python -c 'import numpy, sysconfig; print("-I", numpy.get_include(), "-I", sysconfig.get_path("include"))')
suffix=$($python -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
for source in pyx/hotrow/cpu/store/*.pyx pyx/hotrow/cpu/runtime/pool.pyx; do
    module=${source#pyx/} && module=${module%.pyx}
    gcc -c -fPIC -O1 -g -w -fno-strict-aliasing -fsanitize=address,undefined -fno-sanitize-recover=all \
        -I pyx $includes "build/cython/pyx/$module.c" -o $copy/module.o
    gcc -shared -fsanitize=address,undefined $copy/module.o -o "$copy/$module$suffix"
done
# Python itself keeps memory until it exits, which the leak checker would report.
LD_PRELOAD=$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    PYTHONMALLOC=malloc PYTHONPATH=$copy exec "$python" "$@"
