"""The relay between a Unix socket and a Dask comm, on a loopback connection."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager

import pytest

pytest.importorskip("distributed")

from distributed.comm import connect, listen

from runtime.cluster.comm_broker import relay_comm

MB = 1 << 20


@asynccontextmanager
async def open_relayed_sockets():
    """Yield two non-blocking sockets that are connected through a comm."""
    accepted_comms = asyncio.Queue()
    async with listen("tcp://127.0.0.1:0", accepted_comms.put) as listener:
        comms = [await connect(listener.contact_address), await accepted_comms.get()]
        (first, first_relay_end), (second, second_relay_end) = socket.socketpair(), socket.socketpair()
        relays = asyncio.gather(*map(relay_comm, comms, [first_relay_end, second_relay_end], strict=True))
        with first, second:
            first.setblocking(False)
            second.setblocking(False)
            yield first, second
        await relays


def test_sender_is_throttled_by_a_slow_reader_and_its_last_bytes_survive_its_close():
    async def transfer():
        loop, data, received = asyncio.get_running_loop(), os.urandom(40 * MB), bytearray()
        async with open_relayed_sockets() as (sender, reader):

            async def send_and_close():
                await loop.sock_sendall(sender, data)
                sender.close()

            sending = asyncio.create_task(send_and_close())
            await asyncio.wait([sending], timeout=0.5)
            assert not sending.done()
            while chunk := await loop.sock_recv(reader, MB):
                received += chunk
        assert received == data

    asyncio.run(transfer())
