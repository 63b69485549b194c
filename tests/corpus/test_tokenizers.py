"""A vocabulary encodes and decodes with the tokenizer that its corpus or model names."""

import pytest
from click.testing import CliRunner
from PIL import Image

from duelcap.commands import cli
from duelcap.corpus.store import Corpus
from duelcap.corpus.tokenizers import select_tokenizer
from duelcap.corpus.vocabulary import SPECIAL_TOKENS, Vocabulary
from duelcap.errors import UserError


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("duelcap-ptb-1", "ispanak $5 s ouvre"),
        ("duelcap-spelling-1", "ispanak €5 s'ouvre"),
        ("duelcap-spelling-turkic-1", "ıspanak €5 s'ouvre"),
    ],
)
def test_stored_name_selects_the_tokenizer(name, expected):
    words = [*SPECIAL_TOKENS, "ispanak", "ıspanak", "$", "€", "5", "s", "ouvre", "s'ouvre"]
    vocabulary = Vocabulary.from_json({"words": words, "frequent": len(words)}, name)
    assert vocabulary.decode(vocabulary.encode("Ispanak €5 s'ouvre")) == expected


def test_vocabulary_rejects_unknown_tokenizer_name():
    with pytest.raises(UserError, match=r"duelcap-spelling-9.*Upgrade"):
        Vocabulary.from_json({"words": SPECIAL_TOKENS, "frequent": 4}, "duelcap-spelling-9")


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        (["Kırmızı bir araba", "Bir kedi", "Ağaçta kuş"], "ı"),
        (["Küçədə pişik", "İt və top"], "ı"),
        (["A tram in Kadıköy", "A dog", "A cat"], "i"),
        (["O maşină roşie", "Un oraş"], "i"),
    ],
)
def test_select_tokenizer_detects_turkic_casing(captions, expected):
    assert select_tokenizer(iter(captions)).tokenize("I") == [expected]


def test_resized_vocabulary_preserves_output_word_ids():
    vocabulary = Vocabulary([*SPECIAL_TOKENS, "a", "emu", "yak"], 5, select_tokenizer([]))
    extended = vocabulary.extend(["yak", "a", "€", "yak"])
    assert (extended.words[4:], extended.output_vocab_size) == (["a", "yak", "€", "emu"], 7)
    truncated = extended.truncate(7)
    assert (truncated.words[4:], truncated.encode("a € emu")) == (["a", "yak", "€"], [4, 6, 2])


def test_prepared_corpus_decodes_to_the_spelling_of_its_captions(tmp_path):
    expected = {
        "Izmir'de çay 5₺": "ızmir'de çay 5₺",
        "İnce dalda ½ elma ve kuş 🐦": "ince dalda ½ elma ve kuş 🐦",
        "Sarı etiket €9": "sarı etiket €9",
        "Kapıda خانه\u200cها yazıyor": "kapıda خانه\u200cها yazıyor",
        "Ağaçta bir kedi": "ağaçta bir kedi",
    }
    for index in range(len(expected)):
        Image.new("RGB", (32, 32), (50 * index, 0, 0)).save(tmp_path / f"{index}.png")
    rows = "".join(f"{index}.png,{caption}\n" for index, caption in enumerate(expected))
    (tmp_path / "captions.csv").write_text(f"image,caption\n{rows}", encoding="utf-8")
    options = [f"--images={tmp_path}", "--encoder=pixels", f"--out={tmp_path / 'corpus'}"]
    result = CliRunner().invoke(cli, ["prepare", str(tmp_path / "captions.csv"), *options])
    assert result.exit_code == 0, result.output
    corpus = Corpus(tmp_path / "corpus")
    references = corpus.load_references(range(len(corpus)), 20)[:, 0]
    assert {corpus.texts(image)[0]: corpus.vocabulary.decode(row) for image, row in enumerate(references)} == expected
