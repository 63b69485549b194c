"""The tokenizer against pycocoevalcap's jar."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from duelcap.metrics.tokenizer import detokenize, tokenize

requires_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
EDGE_CASE_CAPTIONS = r"""He can't, won't and cannot go; they're gonna.
A sign for AT&T, b&w and M&M's at 5:30 p.m. on 3/4/2012
Bus No. 5 near no. one and fig.3 by a 'No Parking' sign
A 3.5-inch disk costs $4.99, £3, €2 or 50% (really!) [x] {y}
Rock 'n' roll, rock'n'roll, o'clock, O'Brien's, ma'am, y'all, the '90s, 1990's, '57 chevy
the dogs' bowls, "quoted" “curly” ‘single’ it’s don’t — dash – en… wait...what?!
a dog.A cat., and a bird.; e.g. U.S.A. vs. Mr. Smith etc. St. John, Ill. and ill. mass. Mass. wash. Wash.
black/white and/or w/ a t-shirt/hat x--y a - b -5 +3 #1 #tag @home a@example.com www.example.com
Ein Mädchen läuft über die Straße, «oui» l'eau d'un café naïve-é
smile :) :-( ;) =D <b> <3 a+b a=b *star* ** __ x_y ~ ^ | \ ½ 5° ™ © • × ² 1,000 10x10 2-3
'tis 'twas 'til 'em 'cause it 's is n't ca n't 'n rock -LRB- &amp; &quot;x&quot; 5'10" 6' IT'S DON'T
a ft. mt. sq. sat. sun. mon. jan. may. mar. co. inc. bldg. approx. dept. lb. oz. in. hwy. jr. tel.
man,woman man:woman cat's. cats'. 'stop' 'skate' 'm' 'd' a'b 's. hello!world hi?there 😀 x😀y
-----  ---- . .. .... !! ?? `` '' ` it`s don`t I. The end of John F. Kennedy
A sign with the letter K.
A last line""".splitlines()
NON_ENGLISH_CAPTIONS = [
    "C'est l’oiseau d’un ami, j’ai vu qu’un o’clock ’em ’90s rock ’n’ roll y’all O‘zbek ’tis c’mon",
    "İzmir’de Işık'ta s’ouvre dell’uomo un po’ ‘quoted’ isn’t it’s",
    "₹20 ₺30 ₩40 ¥50 ฿60 ₤70 ❤️ 1️⃣ Ⅳ ⅐ ⅞ № 7 ٣٫٥",
    "خانه\u200cهای کوچک क्\u200dष",
]


def tokenize_with_jar(captions):
    return PTBTokenizer().tokenize({0: [{"caption": caption} for caption in captions]})[0]


@requires_java
def test_tokenize_equals_jar_on_edge_cases():
    captions = NON_ENGLISH_CAPTIONS + EDGE_CASE_CAPTIONS
    assert [" ".join(tokenize(caption)) for caption in captions] == tokenize_with_jar(captions)


@requires_java
@pytest.mark.skipif("DUELCAP_DATA" not in os.environ, reason="set DUELCAP_DATA to test on real captions")
def test_tokenize_equals_jar_on_real_captions():
    data = Path(os.environ["DUELCAP_DATA"])
    coco = [row["caption"] for row in json.loads((data / "coco/captions_val2017.json").read_bytes())["annotations"]]
    flickr = [line.split("\t")[1] for line in (data / "flickr8k/Flickr8k.token.txt").read_text().splitlines()]
    for captions in coco, flickr:
        match_count = sum(
            " ".join(tokenize(text)) == line for text, line in zip(captions, tokenize_with_jar(captions), strict=True)
        )
        assert match_count / len(captions) >= 0.9995


@pytest.mark.parametrize(
    ("text", "tokens", "detokenized"),
    [
        ("一只狗，有2个DVD。", "一 只 狗 有 2 个 dvd", "一只狗有2个dvd"),
        ("สุนัข", "สุ นั ข", "สุนัข"),
        ("कुत्ता दौड़ रहा है।", "कुत्ता दौड़ रहा है", "कुत्ता दौड़ रहा है"),
        ("„Ma\u0308dchen“ auf der Stra\xadße", "mädchen auf der straße", "mädchen auf der straße"),
        (
            "A dog's toy (red) isn't $5.",
            "a dog 's toy -lrb- red -rrb- is n't $ 5",
            "a dog's toy (red) isn't $5",
        ),
        ("\ufeffa\rb\x0cc\u2028d\x00\x1b", "a b c d", "a b c d"),
        (" . ", "", ""),
    ],
)
def test_tokenizer_converts_text_in_both_directions(text, tokens, detokenized):
    assert tokenize(text) == tokens.split()
    assert detokenize(tokens.split()) == detokenized


def test_tokenize_inverts_detokenize():
    for caption in EDGE_CASE_CAPTIONS:
        assert tokenize(detokenize(tokenize(caption))) == tokenize(caption)
    # A model may generate tokens in any order. "y'" and "'t" are tokens only before the rest of their word.
    words = sorted({*tokenize(" ".join(EDGE_CASE_CAPTIONS)), "狗", "猫"} - {"y'", "'t"})
    rng = random.Random(0)
    for _ in range(3000):
        tokens = rng.choices(words, k=rng.randrange(6))
        assert tokenize(detokenize(tokens)) == tokens
