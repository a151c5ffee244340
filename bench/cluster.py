"""A Dask cluster on loopback, and a count of the bytes that its client sends and receives."""

import logging
from contextlib import ExitStack, contextmanager
from unittest import mock

from distributed import Client, LocalCluster
from distributed.comm import tcp


@contextmanager
def local_client(n_workers=2):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    cluster = LocalCluster(n_workers=n_workers, threads_per_worker=1, **options)
    with cluster, Client(cluster) as client:
        yield client


class Traffic(ExitStack):
    """The scheduler lives in this process too, so this counts all that reaches or leaves either.

    Heartbeats, which come with the clock, are left out.
    """

    n_bytes = largest = 0

    def __enter__(self):
        to_frames, from_frames = tcp.to_frames, tcp.from_frames

        async def sent(message, *args, **kwargs):
            frames = await to_frames(message, *args, **kwargs)
            self._count(message, frames)
            return frames

        async def received(frames, *args, **kwargs):
            message = await from_frames(frames, *args, **kwargs)
            self._count(message, frames)
            return message

        self.enter_context(mock.patch.multiple(tcp, to_frames=sent, from_frames=received))
        return self

    def _count(self, message, frames):
        if not (isinstance(message, dict) and message.get("op") == "heartbeat_worker"):
            size = sum(memoryview(frame).nbytes for frame in frames)
            self.n_bytes, self.largest = self.n_bytes + size, max(self.largest, size)
