"""`python -m tests` puts this folder on the path of every interpreter that it starts, and that its tests start."""

import gc

# Full collections free next to nothing while torch is imported or compiles, and take a fifth of that time.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
