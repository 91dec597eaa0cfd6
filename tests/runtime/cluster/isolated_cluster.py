"""A real Dask cluster on one computer: each worker has a network namespace and a private directory of its own.

The namespaces have no names and no route out, and end with their last process.
"""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count

import psutil

BRIDGE_IP = "10.77.0.1"
_SO_RCVBUFFORCE = 33


def can_create_namespaces():
    probe = "ip link add hub type bridge && ip link add near type veth peer name far"
    has_tools = all(map(shutil.which, ["ip", "unshare", "nsenter", "mount"]))
    return (
        has_tools
        and not subprocess.run(["unshare", "-nm", "sh", "-c", probe], capture_output=True).returncode
    )


def run_shell(commands, namespace_pid=None):
    prefix = ["nsenter", "-n", "-t", str(namespace_pid)] if namespace_pid else []
    subprocess.run([*prefix, "sh", "-ec", commands], check=True)


@contextmanager
def enter_private_network():
    """Move this thread, and the processes that it starts, to a new network namespace."""
    with open("/proc/thread-self/ns/net") as original_namespace:
        os.unshare(os.CLONE_NEWNET)
        try:
            # Otherwise the bridge takes a port's address, and that port gets its packets even when disconnected.
            run_shell("ip link set lo up; ip link add hub address 02:00:00:00:00:01 type bridge")
            run_shell(f"ip addr add {BRIDGE_IP}/24 dev hub; ip link set hub up")
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


@contextmanager
def capture_packets():
    """Yield the bytes that cross the private network's bridge meanwhile."""
    packets, stop_event = bytearray(), threading.Event()

    def read_packets():
        while True:
            is_stopping = stop_event.is_set()
            try:
                packets.extend(tap.recv(1 << 17))
            except TimeoutError:
                if is_stopping:  # Only now is nothing left unread.
                    return

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(socket.ETH_P_ALL)) as tap:
        tap.settimeout(0.05)
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 26)
        thread = threading.Thread(target=read_packets)
        thread.start()
        try:
            yield packets
        finally:
            stop_event.set()
            thread.join()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Machine:
    _numbers = count(2)

    def __init__(self, cluster, options, env):
        number = next(self._numbers)
        self.ip, self._port, self._cluster = f"10.77.0.{number}", f"port{number}", cluster
        script = f"mount -t tmpfs tmpfs {cluster.private_directory}; "
        script += 'mkdir "$TMPDIR"; cd "$TMPDIR"; echo; read go; exec "$@"'
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--host",
            self.ip,
        ]
        self.process = subprocess.Popen(
            [
                "unshare",
                "-nm",
                "sh",
                "-ec",
                script,
                "sh",
                *command,
                "--no-dashboard",
                "--nthreads=1",
                *cluster.tls_options,
                *options,
            ],
            env=os.environ | {"TMPDIR": f"{cluster.private_directory}/tmp", **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=cluster.log,
        )
        with self.process.stdin, self.process.stdout:
            self.process.stdout.readline()
            run_shell(f"ip link add {self._port} type veth peer name eth0 netns {self.process.pid}")
            run_shell(
                f"ip link set lo up; ip addr add {self.ip}/24 dev eth0; ip link set eth0 up", self.process.pid
            )
            self.connect()
            self.process.stdin.write(b"\n")

    def connect(self):
        run_shell(f"ip link set {self._port} master hub up")

    def disconnect(self):
        """Drop packets in both directions, silently. A detached port would otherwise answer ARP for the bridge."""
        run_shell(f"ip link set {self._port} arp off nomaster")

    def kill(self):
        kill_process_tree(self.process)

    def get_run_processes(self):
        processes = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                processes += [process] * ("from runtime." in " ".join(process.cmdline()))
        return processes

    def get_run_directories(self):
        names = os.listdir(f"/proc/{self.process.pid}/root{self._cluster.private_directory}/tmp")
        return [name for name in names if name.startswith("nestune")]

    def get_received_bytes(self):
        return self._read_interface_counter(0)

    def get_sent_bytes(self):
        return self._read_interface_counter(8)

    def _read_interface_counter(self, column):
        with open(f"/proc/{self.process.pid}/net/dev") as file:
            return next(int(line.partition(":")[2].split()[column]) for line in file if "eth0:" in line)


class IsolatedCluster:
    """Use it inside `enter_private_network`. As a cluster object, it plans for no more workers than it has."""

    _ports = count(8700)
    security = None

    def __init__(self, directory, tls=False, machine_count=0):
        from distributed import Client, Security

        self.private_directory = directory / "private"  # Each machine has another directory under this name.
        self.private_directory.mkdir()
        self.log = open(directory / "dask.log", "w")  # noqa: SIM115
        self.tls_options = []
        if tls:
            security = Security.temporary()
            cert, key = directory / "cert.pem", directory / "key.pem"
            cert.write_text(security.tls_ca_file)
            key.write_text(security.tls_client_key)
            self.tls_options = ["--tls-ca-file", str(cert), "--tls-cert", str(cert), "--tls-key", str(key)]
            self.security = security
        self.scheduler_address = f"{'tls' if tls else 'tcp'}://{BRIDGE_IP}:{next(self._ports)}"
        command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", self.scheduler_address]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *self.tls_options]
        self.scheduler = subprocess.Popen(command, stderr=self.log)
        self.machines = [Machine(self, ["--no-nanny"], {}) for _ in range(machine_count)]
        self.client = Client(self.scheduler_address, security=self.security, set_as_default=False, timeout=60)
        wait_until(lambda: len(self.client.nthreads()) == machine_count)

    @property
    def plan(self):
        return [machine for machine in self.machines if machine.process.poll() is None]

    def add_machines(self, *options, count=1, env=None):
        """Return the last new machine, once Dask has them all."""
        options = options or ("--no-nanny",)
        new_machines = [Machine(self, options, env or {}) for _ in range(count)]
        self.machines += new_machines
        wait_until(
            lambda: all(
                any(f"/{machine.ip}:" in name for name in self.client.nthreads()) for machine in new_machines
            )
        )
        return new_machines[-1]

    def reset_machines(self):
        """Go back to two machines, whatever the last test did. Return whether that changed anything."""
        if len(self.machines) == len(self.plan) == 2:
            return False
        for machine in self.plan[2:]:
            machine.kill()
        self.machines = self.plan
        wait_until(lambda: len(self.client.nthreads()) == len(self.machines))
        if len(self.machines) < 2:
            self.add_machines(count=2 - len(self.machines))
        return True

    def get_machine(self, ip):
        return next(machine for machine in self.machines if machine.ip == ip)

    def close(self):
        self.client.close()
        for process in [*(machine.process for machine in self.plan), self.scheduler]:
            kill_process_tree(process)
        self.log.close()
