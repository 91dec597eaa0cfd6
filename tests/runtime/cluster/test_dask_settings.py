"""TLS, and adaptive clusters."""

import os
import time
from contextlib import closing
from unittest import mock

import pytest
from isolated_cluster import IsolatedCluster, capture_packets

import runtime as ray
from runtime.util import get_node_ip_address as get_ip


@pytest.fixture(autouse=True)
def _restore_environment():
    """A LocalCluster's nannies set their workers' thread limits in this process too."""
    with mock.patch.dict(os.environ):
        yield


def test_tls_encrypts_messages_and_objects(network, tmp_path):
    import dask.config
    from distributed import Security

    pytest.importorskip("cryptography")

    @ray.remote(num_cpus=1)
    class CpuHolder:
        def reverse(self, data):
            return get_ip(), data[::-1]

    def configure_tls(security, connect_timeout):
        certificate = {"cert": security.tls_client_cert, "key": security.tls_client_key}
        tls = {
            "distributed.comm.tls.client": certificate,
            "distributed.comm.tls.ca-file": security.tls_ca_file,
        }
        return dask.config.set({**tls, "distributed.comm.timeouts.connect": connect_timeout})

    with closing(IsolatedCluster(tmp_path, tls=True, machine_count=2)) as cluster:
        with (
            configure_tls(Security.temporary(), "0.3s"),
            pytest.raises(ConnectionError, match="TLS settings"),
        ):
            ray.init(cluster.scheduler_address)
        with (
            configure_tls(cluster.security, "30s"),
            ray.init(cluster.scheduler_address),
            capture_packets() as packets,
        ):
            first, second, data = CpuHolder.remote(), CpuHolder.remote(), b"top secret" * 300_000
            first_refs = first.reverse.options(num_returns=2).remote(data)
            second_result = ray.get(second.reverse.remote(first_refs[1]))
            assert second_result[1] == data and second_result[0] != ray.get(first_refs[0])
        assert len(packets) > len(data) and b"top secret" not in packets and b"terces pot" not in packets


def test_broken_tls_connection_does_not_affect_another(run_script):
    pytest.importorskip("distributed")
    pytest.importorskip("cryptography")
    run_script("""
        import socket, ssl, threading, pytest
        from distributed import Security
        from runtime.cluster.tls_errors import isolate_tls_errors

        def connect_sockets():
            near, far = socket.socketpair()
            server_context = security.get_listen_args("scheduler")["ssl_context"]
            client_context = security.get_connection_args("client")["ssl_context"]
            near = server_context.wrap_socket(near, server_side=True, do_handshake_on_connect=False)
            handshake = threading.Thread(target=near.do_handshake)
            handshake.start()
            far = client_context.wrap_socket(far)
            handshake.join()
            near.setblocking(False)
            return near, far

        security = Security.temporary()
        (broken, closed_peer), (healthy, open_peer) = connect_sockets(), connect_sockets()
        isolate_tls_errors("tls://127.0.0.1:8786")
        closed_peer.close()
        with pytest.raises(OSError):
            broken.send(b"x")
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
    """)


def test_adaptive_cluster_scales_with_the_queue_and_keeps_busy_machines(network, tmp_path, wait_until):
    from distributed import LocalCluster

    @ray.remote(max_retries=0)
    def run_task(name):
        (tmp_path / f"began-{name}").touch()
        while not (tmp_path / f"end-{name}").exists():
            time.sleep(0.01)
        return ray.get_runtime_context().attempt_number

    def count_alive_machines():
        return sum(node["Alive"] for node in ray.nodes())

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=0, **local) as cluster, ray.init(cluster):
        short, long = run_task.remote("short"), run_task.remote("long")
        assert "waits for the cluster's first machine" in ray.explain(long)
        cluster.adapt(minimum=0, maximum=2, interval="100ms")
        wait_until(lambda: len(list(tmp_path.glob("began-*"))) == 2, 60)
        (tmp_path / "end-short").touch()
        wait_until(lambda: count_alive_machines() == 1)
        time.sleep(1)  # Ten more chances to retire the other.
        (tmp_path / "end-long").touch()
        assert ray.get([short, long]) == [0, 0]
        wait_until(lambda: not cluster.workers)
        assert ray.get(run_task.remote("long")) == 0
        with pytest.raises(ray.exceptions.InfeasibleError, match="needs 2 CPUs"):
            ray.get(run_task.options(num_cpus=2).remote("long"))
