"""What every CPU driver stands on: the machine, threads, the memory pool and array access."""
