"""Runs a Ray cluster of a head and two worker nodes on loopback, until stdin closes.

It prints the cluster's addresses. Each line on stdin is `add`, or the id of a worker node to kill.
"""

import json
import os
import sys
from pathlib import Path

from duelcap.runtime import head_process, ray_compat
from duelcap.runtime.ports import find_free_port

os.environ.update(ray_compat.LOCAL_ENVIRONMENT)
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # duelcap and the user's modules must be staged
os.environ["NUMBA_CACHE_LOCATOR_CLASSES"] = "shared_numba_cache.CloneCacheLocator"

from ray.cluster_utils import Cluster

NODE_RESOURCES = {"num_cpus": 2, "num_gpus": 1}  # Ray's GPUs are logical, so no device has to exist

# Another test may run a cluster on the default ports at the same time.
ports = {"dashboard_port": find_free_port(), "dashboard_agent_listen_port": find_free_port()}
try:
    with ray_compat.isolate_dashboard_home(Path(sys.argv[1], "home")):
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": True, **ports})
    for _ in range(2):
        cluster.add_node(**NODE_RESOURCES)
    print(json.dumps([cluster.address, f"http://{cluster.webui_url}"]), flush=True)
    for line in map(str.strip, sys.stdin):
        if line == "add":
            cluster.add_node(wait=False, **NODE_RESOURCES)
        else:
            next(node for node in cluster.worker_nodes if node.node_id == line).kill_raylet()
finally:
    head_process.kill_descendants()
    os._exit(0)
