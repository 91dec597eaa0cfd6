"""The lower bound for a grid with a fresh process per trial: import everything once, then fork two at a time.

The arguments are a directory in `grids/`, and the modules that its trials would otherwise import themselves.
"""

import gc
import itertools
import os
import sys
from importlib import import_module

grid_name, *lazy_imports = sys.argv[1:]
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "grids", grid_name))
os.environ.update(
    OMP_NUM_THREADS="1",
    PJRT_NPROC="1",
    JAX_COMPILATION_CACHE_DIR=os.path.join(os.environ["STORAGE"], "jax-cache"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
)
gc.disable()
script = import_module("train")
for module_name in lazy_imports:
    import_module(module_name)
gc.freeze()
gc.enable()

for index, values in enumerate(itertools.product(*script.GRID.values())):
    assert index < 2 or os.wait()[1] == 0
    if not os.fork():
        script.train(dict(zip(script.GRID, values, strict=True)))
        os._exit(0)
assert os.wait()[1] == os.wait()[1] == 0
os._exit(0)
