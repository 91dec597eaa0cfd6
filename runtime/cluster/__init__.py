"""Several machines, hosted by Dask. A run on one machine imports none of this.

The driver's node keeps the scheduler, and has a `ClusterManager` instead of a worker pool. On each Dask worker
a plugin starts a `RemoteNode`, which runs the tasks. Nodes never import Dask: each has a `CommBroker` in another
process, which relays between Dask's comms and the node's Unix sockets.
"""
