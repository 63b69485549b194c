"""The training tokenizer preserves symbols and spelling, and agrees with the scoring tokenizer on plain English."""

import json
import os
import random
from pathlib import Path

import pytest

from duelcap.metrics import spelling, tokenizer

# Each caption has no sentence punctuation, so its round trip is its lower case.
CAPTIONS = r"""Socks for €7 or 9 € or 11€ or € 13 or 15 € 2 pairs
£1.50 ¥300 ₩900 ₽ 40 25₺'ye 99¢ ¤5 5$ 6 $ each $8 $ 9 ฿20 ₿1 5€-Schein
½ melon 1½ cups 2 ¾ miles ⅓ ⅞ 3/4 40m² H₂O 21°C −4° 30% 30 % %30 5‰ ±2 3×4 § 12 № 7 ٥٠٪ ٣٫٥
A 27" monitor by a 6'2" man with 5′ poles and 1'000 pens at 5:30pm from 10–15
A dog 🐕 and a family 👨‍👩‍👧 wave👋🏽 at 🇧🇷🇯🇵 ❤️ 1️⃣ #️⃣ 🏴󠁧󠁢󠁳󠁣󠁴󠁿 ★★☆ → ♪ Acme™ ©2020
Un chien s'approche jusqu'à l'arbre aujourd'hui et c'est fini
L’oiseau s’éloigne d’un po’ and the girl’s cat doesn’t
Dov'è quell'uomo con un po' di pane
S'asseu al col·legi i se'n va porta-te'n
's Avonds staan de auto's bij 't huis 's nachts in 's-Hertogenbosch met z'n hond
Хлопець п'є біля м’яча і подвірʼя
O‘zbek tog‘ bog‘ida Hawaiʻi
The boys' ball and a rock 'n' roll band of the '80s
Obst- und Gemüse in schwarz/weiß für Lehrer*innen
EU:n lippu i wanna cannot gotta b&w
خانه‌های کوچک دیده نمی‌شوند
ශ්‍රී ලංකා क्‍ष र्‌य അവന്‍ ಕಾರ್‌
ΕΝΑΣ ΣΚΥΛΟΣ σ' ένα πάρκο απ' το σπίτι
ג׳ירפה ליד בית־ספר של צה"ל וצה״ל
ジョン・スミスのT-シャツは¥500
བོད་ཡིག་
A cat (black) by some dog(s)""".splitlines()


def apply_round_trip(text, **options):
    return spelling.detokenize(spelling.tokenize(text, **options))


@pytest.mark.parametrize("caption", CAPTIONS)
def test_round_trip_preserves_spelling(caption):
    assert apply_round_trip(caption) == caption.lower()
    assert tokenizer.detokenize(tokenizer.tokenize(caption)) == caption.lower()


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A 'No Entry' sign, ‘open’ and \"Route 66\" — “Gate 5”.", "a no entry sign open and route 66 gate 5"),
        ("« L'été », dit-elle… ¿Qué? „Ja“ ‚nein‘", "l'été dit-elle qué ja nein"),
        ("Pens at 3€, 4€; R$ 5, US$6 and M&M's.", "pens at 3€ 4€ R$ 5 US$6 and M&M's"),
        ("A man 's dog ( wet ) is n't here .", "a man's dog (wet) isn't here"),
        ("\u200fکتاب\u200c، خوب؟ Cafe\u0301 Stra\xadße a￭b▁c Ⓜ️", "کتاب خوب café straße abc Ⓜ️"),
        ("Ice cream In İzmir and Kadıköy", "ice cream in izmir and kadıköy"),
        ("Ilık suda İNCİ var", "ılık suda inci var"),
        ("I\u0307NCI\u0307 SARI", "inci sarı"),
    ],
)
def test_round_trip_returns_normalized_caption(caption, expected):
    assert apply_round_trip(caption) == expected


def test_turkic_option_lower_cases_ascii_capital_i():
    assert (apply_round_trip("Isparta", turkic=True), apply_round_trip("Isparta")) == ("ısparta", "isparta")


def test_tokenize_marks_only_non_default_symbol_spacing():
    expected = ["€", "7", "or", "9", "€", "or", "11", "￭€", "or", "€▁", "13"]
    assert spelling.tokenize("€7 or 9 € or 11€ or € 13") == expected


def test_detokenize_ignores_source_of_modified_tokens():
    tokens = tokenizer.tokenize("A €5 note")
    tokens[-1] = "coin"
    assert tokenizer.detokenize(tokens) == "a $5 coin"


def test_round_trip_preserves_random_spacing():
    parts = [
        "dog",
        "été",
        "кіт",
        "7",
        "25",
        "€",
        "£",
        "₹",
        "%",
        "°",
        "½",
        "²",
        "×",
        "™",
        "🙂",
        "👍🏿",
        "+",
        "=",
        "&",
        "§",
    ]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(part + rng.choice(["", " "]) for part in rng.choices(parts, k=6)).strip()
        assert apply_round_trip(text) == text


def test_training_tokens_equal_scoring_tokens_for_plain_english():
    caption = "Mr. Lee's T-shirt (No. 5) isn't $4.99, it's 50% off at AT&T; \"wow\" - a black/white 'sale' at 5 p.m."
    assert spelling.tokenize(caption) == tokenizer.tokenize(caption)


@pytest.mark.skipif("DUELCAP_DATA" not in os.environ, reason="set DUELCAP_DATA to test on real captions")
def test_training_tokens_equal_scoring_tokens_for_coco():
    path = Path(os.environ["DUELCAP_DATA"]) / "coco/captions_val2017.json"
    captions = [row["caption"] for row in json.loads(path.read_bytes())["annotations"]]
    assert sum(spelling.tokenize(text) == tokenizer.tokenize(text) for text in captions) >= 0.997 * len(captions)
