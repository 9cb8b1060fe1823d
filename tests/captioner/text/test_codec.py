"""Text to ids and back."""

import random

import pytest
import regex
from tokenizers import Tokenizer, implementations, models

from captioner.text.codec import WordCodec
from captioner.text.subwords import SubwordCodec
from captioner.text.tokenizer import tokenize
from extract.base.errors import CaptionerError

TEXTS = [
    "Jacket (size XL), 100% nylon: 149,99\xa0€ or £120!",
    "Große Übergangsjacke  für „draußen“.\nZweite Zeile",
    "一只狗在草地上跑，旁边有iPhone 12。",
    "犬がボールを追いかけている",
    "หมาวิ่งบนสนามหญ้า",
    "कुत्ता घास पर दौड़ रहा है ₹500",
    "كلب يجري على العشب",
    "cafe\u0301 👨‍👩‍👧 🇩🇪🇫🇷 <unk> <end> [SEP] ▁Ġ ##ing",
]


def fitted(codec, texts):
    return codec.with_tokens(sorted({t for x in texts for t in codec.split(x)}))


@pytest.fixture(scope="module", params=["learned", "bytes", "uncased", "sentencepiece"])
def subwords(request, tmp_path_factory):
    if request.param == "learned":
        return SubwordCodec.learn(TEXTS * 2, 200, 2)
    theirs = {
        "bytes": implementations.ByteLevelBPETokenizer(trim_offsets=True, dropout=0.5),
        "uncased": implementations.BertWordPieceTokenizer(lowercase=True),
        "sentencepiece": implementations.SentencePieceBPETokenizer(),
    }[request.param]
    theirs.train_from_iterator(TEXTS[:3] * 2, vocab_size=300, show_progress=False)
    theirs.enable_truncation(2)
    theirs.save(str(path := tmp_path_factory.mktemp("theirs") / "tokenizer.json"))
    return SubwordCodec.read(path)


def test_any_text_comes_back_as_it_went_in(subwords):
    draw = random.Random(0)
    texts = TEXTS + ["".join(draw.choices("".join(TEXTS), k=30)).strip() for _ in range(200)]
    codec = fitted(subwords, texts)
    assert [codec.decode(codec.encode(text)) for text in texts] == texts
    assert all(piece.strip() for piece in codec.vocabulary.words)
    assert len(codec.split("Jacketnylon")) > 1


def test_no_piece_holds_part_of_a_character(subwords):
    for text in TEXTS:
        by_piece = [
            found for piece in subwords.split(text) for found in regex.findall(r"\X", piece)
        ]
        assert by_piece == regex.findall(r"\X", f" {text}")


def test_saved_subwords_cut_as_before(subwords, tmp_path):
    (tmp_path / "saved.json").write_text(subwords.to_json(), "utf-8")
    again = SubwordCodec.read(tmp_path / "saved.json")
    assert [*map(again.split, TEXTS)] == [*map(subwords.split, TEXTS)]


def test_learning_merges_what_is_common_and_spares_known_words():
    texts = ["The dog runs."] * 3 + ["The cat naps."]
    assert SubwordCodec.learn(texts, 100, 3).split("The dog, cat") == [
        *(" The", " dog", ",", " c", "a", "t")
    ]
    assert SubwordCodec.learn(texts, 100, 3, [" cat"]).split("cat") == [" cat"]
    assert SubwordCodec.learn(texts, 1, 3).split("dog") == [" d", "o", "g"]
    assert len({SubwordCodec.learn(TEXTS, 200, 1).to_json() for _ in range(3)}) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Jacke (Größe XL), 149,99 €.", ["Jacke", "(Größe", "XL),", "149,99", "€."]),
        ("狗跑，有iPhone 12。", ["狗", "跑，", "有", "iPhone", "12。"]),
    ],
)
def test_pieces_are_gathered_into_words(text, words):
    codec = fitted(SubwordCodec.learn([text], 1, 1), [text])
    ids = codec.encode(text)
    found = codec.words(ids)
    assert [word.text for word in found] == [codec.decode(ids[w.tokens]) for w in found] == words
    assert [token for word in found for token in ids[word.tokens]] == ids


def test_a_file_that_is_no_tokenizer_is_refused_by_name(tmp_path):
    (path := tmp_path / "tokenizer.json").write_text('{"dog": 1}')
    with pytest.raises(CaptionerError, match=r"tokenizer\.json: not a tokenizer\.json"):
        SubwordCodec.read(path)
    Tokenizer(models.WordLevel({"dog": 0}, "[UNK]")).save(str(path))
    with pytest.raises(CaptionerError, match=r"tokenizer\.json: cannot cut ' cat'"):
        SubwordCodec.read(path).split("cat")


def test_words_keep_brackets_and_currency_and_score_as_the_scorers_own():
    text = "Jacket (size XL) [new], 149,99 € or £120, $5, 50¢, ₹900 {100%}"
    new, old = (fitted(WordCodec(keeps_currency=keeps), [text]) for keeps in (True, False))
    shown = new.decode(new.encode(text))
    assert shown == "jacket ( size xl ) [ new ] 149,99 € or £ 120 $ 5 50 ¢ ₹ 900 { 100 % }"
    assert [word.text for word in new.words(new.encode(text))] == shown.split(" ")
    assert old.split(text) == tokenize(text)
    assert tokenize(shown) == tokenize(old.decode(old.encode(text))) == tokenize(text)


def test_words_follow_the_language():
    chinese, german = fitted(WordCodec("zh"), ["一只狗。"]), fitted(WordCodec("de"), ["Größe: 5 €"])
    assert chinese.decode(chinese.encode("一只狗。")) == "一只狗"
    assert [word.text for word in chinese.words(chinese.encode("一只狗"))] == [*"一只狗"]
    assert german.decode(german.encode("Größe: 5 €")) == "größe 5 €"
