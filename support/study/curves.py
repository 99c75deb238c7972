"""Reads a run's curves from its event files.

TensorBoard's own reader computes each record's checksum in Python, which makes it several times as slow.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

Points = dict[int, float]  # values by their step


def read(folder: Path) -> dict[str, Points]:
    """By its tag, each curve. Where a resumed run began again, the points that it had lost are left out."""
    curves: dict[str, Points] = defaultdict(dict)
    for path in sorted(folder.glob("*tfevents*")):  # their names hold their times
        for event in _events(path):
            if event.session_log.status == SessionLog.START:
                for tag, points in curves.items():
                    curves[tag] = {step: value for step, value in points.items() if step < event.step}
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves[value.tag][event.step] = value.simple_value
    return {tag: points for tag, points in curves.items() if points}


def _events(path: Path) -> Iterator[Event]:
    """A record is its length in 8 bytes, a checksum in 4, the event, and another checksum. The last may be cut off."""
    content = path.read_bytes()
    start = 0
    while start + 12 < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 8], "little")
        if end + 4 > len(content):
            return
        yield Event.FromString(content[start + 12 : end])
        start = end + 4
