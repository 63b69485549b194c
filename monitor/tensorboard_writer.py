"""TensorBoard events, written with TensorBoard's own classes so that the watcher does not import torch."""

import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from ..errors import sanitize_line
from .log import Row


class TensorBoardWriter:
    """The file has no `file_version` event, so TensorBoard replaces the earlier value of a repeated step, per tag."""

    def __init__(self, run_path: Path) -> None:
        self.path = run_path / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"

    def write_event(self, row: Row, values: Mapping[str, float]) -> None:
        event = Event(wall_time=row["time"], step=row["step"])
        for key, value in values.items():
            event.summary.value.add(tag=key, simple_value=value)
        if samples := row.get("samples"):
            lines = "\n".join(sanitize_line(f"{sample['image_id']}: {sample['caption']}") for sample in samples)
            # TensorBoard renders Markdown, where only a code block is displayed verbatim.
            text = make_tensor_proto(textwrap.indent(lines, "    "))
            event.summary.value.add(tag="samples", tensor=text, metadata=create_summary_metadata("", ""))
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
