"""Verification of a sample scene's caption against its ground truth."""

import re
from random import Random

from ..vision.pixel_encoder import BACKGROUNDS, COLORS, SHAPES
from .synthetic import RARE_WORDS, SIZE_WORDS, SceneObject, describe_position, sample_scene

SIZE_BY_WORD = {word: size for size, words in SIZE_WORDS.items() for word in words}
COUNT_BY_WORD = {"two": 2, "three": 3}
# By relation: the coordinate to compare, and the expected sign of the first object's value minus the second's.
RELATIONS = {
    "above": ("row", -1),
    "below": ("row", 1),
    "to the left of": ("column", -1),
    "to the right of": ("column", 1),
}
NOUN_PHRASE = (
    rf"an? (?:(?:{'|'.join(RARE_WORDS)}) )?(?:(?P<size>{'|'.join(SIZE_BY_WORD)}) )?"
    rf"(?:(?P<colour>{'|'.join(COLORS)}) )?(?P<shape>{'|'.join(SHAPES)})"
)
CLAUSE = re.compile(
    rf"(?:(?:is )?(?P<relation>{'|'.join(RELATIONS)}) |there is |a picture of |and |with )?{NOUN_PHRASE} "
    rf"|(?:on )?a (?P<background>{'|'.join(BACKGROUNDS)}) (?:background|picture) "
    r"|(?P<position>in the middle|at the (?:top|bottom) (?:left|right)) (?:of the picture )?"
    rf"|(?P<count>{'|'.join(COUNT_BY_WORD)}) shapes "
)


def get_ground_truth(image_id: str | int) -> tuple[str, list[SceneObject]]:
    """Return the background and the objects of the scene `image_id`, whose number is its random seed."""
    return sample_scene(Random(int(re.sub(r"\D", "", str(image_id)))))


def find_caption_errors(caption: str, background: str, objects: list[SceneObject]) -> list[str]:
    """Return the kind of each false statement in `caption`. Text outside the scenes' grammar is a "grammar" error."""
    text = "".join(f"{word} " for word in re.findall(r"\w+", caption.lower()))
    errors = ["grammar"] if not text or CLAUSE.sub("", text) else []
    unmentioned = {item.shape: item for item in objects}  # a scene has each shape at most once
    subject: SceneObject | None = None
    for clause in CLAUSE.finditer(text):
        facts = {
            "background": clause["background"] in (None, background),
            "count": not clause["count"] or COUNT_BY_WORD[clause["count"]] == len(objects),
            "position": not clause["position"]
            or (subject is not None and clause["position"] == describe_position(subject)),
        }
        if clause["shape"]:
            previous, subject = subject, unmentioned.pop(clause["shape"], None)
            facts["shape"] = subject is not None
            if subject:
                facts["colour"] = clause["colour"] in (None, subject.color)
                facts["size"] = not clause["size"] or SIZE_BY_WORD[clause["size"]] == subject.size
                facts["relation"] = not clause["relation"] or _is_related(previous, clause["relation"], subject)
        errors += [kind for kind, is_true in facts.items() if not is_true]
    return errors


def count_named_colours(caption: str) -> int:
    """Return the number of objects that `caption` mentions with a colour."""
    return sum(bool(mention["colour"]) for mention in re.finditer(NOUN_PHRASE, caption.lower()))


def _is_related(item: SceneObject | None, relation: str, other: SceneObject) -> bool:
    coordinate, sign = RELATIONS[relation]
    return item is not None and sign * (getattr(item, coordinate) - getattr(other, coordinate)) > 0
