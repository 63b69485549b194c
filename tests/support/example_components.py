"""The overrides that select each component in examples/, and the protocol-only test generator."""

import shlex
from itertools import pairwise
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
LENGTH_TERM, BAG_OF_WORDS = "length_reward:compute_length_reward", "bag_of_words_discriminator:BagOfWords"
CHARACTER_POLICY = "generator={kind: 'character_policy:CharacterPolicy', guidance: 0, copying: false}"


def read_example_overrides(file_name):
    """Return the --set values of the command in an example's docstring."""
    docstring = (EXAMPLES_DIRECTORY / file_name).read_text().split('"""')[1]
    arguments = shlex.split(docstring.partition("PYTHONPATH")[2].replace("\\\n", " "))
    return [value for option, value in pairwise(arguments) if option == "--set"]
