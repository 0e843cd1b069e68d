def plan_rows(
    rows: int,
    cols: int,
    itemsize: int,
    aligned: bool,
    backward: bool,
    sums_columns: bool,
    multiprocessors: int,
    warp: int,
    block_limit: int,
    register_file: int,
    cluster_limit: int,
) -> tuple[int, int, int, int, int, int, int]: ...
def plan_strips(
    total: int, cols: int, sequences: int, itemsize: int, aligned: bool, warp: int
) -> tuple[int, int, int, int]: ...
