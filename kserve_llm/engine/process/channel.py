"""The messages between the two processes: pickles of plain data, each after its length."""

import pickle
import struct
from typing import Any, NamedTuple

HEADER = struct.Struct("<Q")
HEARTBEAT = 0.5  # seconds: an idle engine reports this often, so that silence means a hang


class LogLine(NamedTuple):
    logger: str
    level: int
    message: str


def frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
