import sys
import time

from peer import ray, start_runtime

start_runtime()
assert ray.get(ray.remote(lambda: 1).remote()) == 1
time.sleep(float(sys.argv[1]))
