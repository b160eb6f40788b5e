"""gRPC's interop list from @grpc/grpc-js, against our transport and against grpc.aio."""

import json
import subprocess
from pathlib import Path

OK, CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED = 0, 1, 2, 4, 12

EXPECTED = {
    "empty_unary": [OK, [0]],
    "large_unary": [[OK, [271_828]], [OK, [314_159]]],
    "client_streaming": [OK, [74_922]],
    "server_streaming": [OK, [31415, 9, 2653, 58979]],
    "ping_pong": [OK, [31415, 9, 2653, 58979]],
    "empty_stream": [OK, []],
    "status_code_and_message": [[UNKNOWN, "test status message"]] * 2,
    "special_status_message": [[UNKNOWN, "\t\n100% \r\n☺ 😈\t\n"]] * 2,
    "unimplemented_method": UNIMPLEMENTED,
    "unimplemented_service": UNIMPLEMENTED,
    "cancel_after_begin": CANCELLED,
    "cancel_after_first_response": [CANCELLED, 1],
    "timeout_on_sleeping_server": DEADLINE_EXCEEDED,
    "client_compressed_unary": [OK, [271_828]],
    "client_compressed_streaming": [OK, [73_086]],
    "rpc_soak": 5_000_000,
    "channel_soak": 20_000,
}


def test_the_interop_list(address, kind):
    client = Path(__file__).with_name("interop_client.js")
    run = subprocess.run(["node", client, address], capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == {**EXPECTED, "shortcut": kind == "nghttp2"}
