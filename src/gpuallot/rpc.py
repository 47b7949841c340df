"""One gRPC call over a Unix socket."""

from pathlib import Path
from typing import Any, Final

import grpc

_OPTIONS: Final = (
    # Without its own pool a new channel would inherit the old one's reconnection back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.default_authority", "localhost"),
    # A runtime's list of containers can pass the default of 4 MiB.
    ("grpc.max_receive_message_length", 16 * 2**20),
)


class RpcError(Exception):
    def __init__(self, code: str, details: str | None) -> None:
        super().__init__(details)
        self.code = code


async def call(socket: Path, method: str, request: bytes, seconds: float) -> bytes:
    """A channel for each call, since a kept one would back off after its peer restarts."""
    try:
        async with grpc.aio.insecure_channel(f"unix://{socket}", _OPTIONS) as channel:
            unary: Any = channel.unary_unary(method)
            return bytes(await unary(request, timeout=seconds))
    except grpc.aio.AioRpcError as error:
        raise RpcError(error.code().name, error.details()) from error
