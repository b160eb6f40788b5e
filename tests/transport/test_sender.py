"""The outgoing half of a connection, with libnghttp2 on both sides and no socket between them."""

import asyncio
from types import SimpleNamespace

import ngh2

from pannier_sidecar.rpc.transport.budget import Account, Budget
from pannier_sidecar.rpc.transport.scheduler import Scheduler
from pannier_sidecar.rpc.transport.sender import Sender
from pannier_sidecar.rpc.transport.wire import RESPONSE_HEADERS

REQUEST = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"x"), (b":path", b"/a")]


async def test_a_streams_write_returns_when_a_large_reply_beside_it_is_cancelled():
    server, client = ngh2.Connection(ngh2.Role.SERVER), ngh2.Connection(ngh2.Role.CLIENT)
    server.initiate_connection()
    client.initiate_connection()
    client.set_local_window_size(1 << 30)
    account = Account(Budget(), lambda: None, None)
    account.budget.accounts.add(account)
    sender = Sender(server, account, Scheduler())
    sender.transport = SimpleNamespace(write=client.receive_data, is_closing=lambda: False)
    unary, stream = client.send_request(REQUEST, end_stream=True), client.send_request(REQUEST)
    server.receive_data(client.data_to_send())
    sender.begin(stream, RESPONSE_HEADERS)
    sender.finish(unary, bytes(200_000))
    sender.flush()  # The reply stops at its stream's window.
    writing = asyncio.ensure_future(sender.write(stream, bytes(100)))
    await asyncio.sleep(0)
    client.reset_stream(unary, ngh2.ErrorCode.CANCEL)
    server.receive_data(client.data_to_send())
    sender.release(unary)
    sender.flush()
    await asyncio.wait_for(writing, 5)
    assert not server.queued_body_size()
