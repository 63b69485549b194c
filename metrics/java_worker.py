"""The subprocess script of `java.py`: one call to pycocoevalcap. It imports nothing from this package."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

TextsByImage = dict[int, list[str]]


def compute_meteor(references: TextsByImage, captions: TextsByImage) -> dict[str, Any]:
    from pycocoevalcap.meteor.meteor import Meteor

    statistics = []

    class RecordingMeteor(Meteor):
        def _stat(self, caption: str, references: list[str]) -> str:
            line = super()._stat(caption, references)
            statistics.append([float(count) for count in line.split()])
            return line

    return {"score": RecordingMeteor().compute_score(references, captions)[0], "statistics": statistics}


def compute_spice(references: TextsByImage, captions: TextsByImage) -> dict[str, Any]:
    from pycocoevalcap.spice.spice import Spice

    score, image_scores = Spice().compute_score(references, captions)
    return {"score": float(score), "statistics": [scores["All"]["f"] for scores in image_scores]}


if __name__ == "__main__":
    try:
        request = json.loads(Path(sys.argv[1]).read_text())
        response = {"METEOR": compute_meteor, "SPICE": compute_spice}[request["name"]](
            dict(enumerate(request["references"])), {index: [text] for index, text in enumerate(request["captions"])}
        )
        Path(sys.argv[2]).write_text(json.dumps(response))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # after an error, Meteor.__del__ deadlocks on its own lock
