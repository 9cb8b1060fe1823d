import random

import pytest

from benchmarks.tokenizer_agreement import coco_captions, disagreements, official_tokens
from captioner.data.caption_files.cells import MAX_CAPTION_CHARACTERS
from captioner.data.caption_files.reader import read_captions
from captioner.text.tokenizer import tokenize
from tests.support.java import needs_java

AS_THE_JAR = {
    "A dog, running.": "a dog running",
    "": "",
    " ... ": "",
    "The man's dogs' bowl isn't full": "the man 's dogs bowl is n't full",
    "I can't, cannot, gonna": "i ca n't can not gon na",
    "He cannot fly.": "he can not fly",
    "It’s five o'clock": "it 's five o'clock",
    "a 'stop' sign and a “No” sign": "a stop sign and a no sign",
    "rock 'n' roll in the '90s": "rock 'n' roll in the '90s",
    "black-and-white - or not -- at all": "black-and-white or not at all",
    "a (red) [blue] {green}": "a -lrb- red -rrb- -lsb- blue -rsb- -lcb- green -rcb-",
    "wow!!! what?! ok!": "wow !!! what ?! ok",
    "and/or 24/7 w/ milk": "and/or 24/7 w / milk",
    "dog.cat a,b": "dog.cat a b",
    "3.5 1,000 10:30 2nd $5 50%": "3.5 1,000 10:30 2nd $ 5 50 %",
    "2 1/2 cups": "2\xa01/2 cups",
    "call (555) 123-4567": "call -lrb-555-rrb-\xa0123-4567",
    "Mr. Li of St. Louis, U.S., etc.": "mr. li of st. louis u.s. etc.",
    "A sign on Main St.": "a sign on main st.",
    "a car wash.": "a car wash",
    "Seattle, Wash.": "seattle wash.",
    "no. 5 says no.": "no. 5 says no",
    "John F. Kennedy": "john f. kennedy",
    "plan B. The end": "plan b the end",
    "Washington D.C.": "washington d.c.",
    "AT&T &amp; b&w": "at&t & b & w",
    "see www.example.com/a_b or me@example.com": "see www.example.com/a_b or me@example.com",
    "<b>bold</b> :)": "<b> bold </b> :-rrb-",
    "£5 €6 ½": "# 5 $ 6 1/2",
    "Café 🐕 Собака бежит. 狗在跑。": "café собака бежит 狗在跑 。",
    "कुत्ता दौड़ रहा है": "कुत्ता दौड़ रहा है",
}


@pytest.mark.parametrize(("text", "expected"), AS_THE_JAR.items())
def test_known_captions(text, expected):
    assert " ".join(tokenize(text)) == expected


@pytest.mark.parametrize("separator", "\r\n\v\f\x85\u2028\u2029\t\0")
def test_line_breaks_inside_a_caption_are_spaces(separator):
    assert tokenize(f"A dog{separator}runs.") == ["a", "dog", "runs"]


@pytest.mark.parametrize("word", ["ನಾಯಿ", "ခွေး", "ឆ្កែ", "𠮷野家"])
def test_letters_that_the_jar_drops_are_kept(word):
    assert tokenize(f"a {word}.") == ["a", word]


def test_decomposed_accents_give_the_same_word():
    assert tokenize("cafe\u0301") == ["caf\xe9"]


def test_the_longest_allowed_caption_loses_no_word():
    repeats = MAX_CAPTION_CHARACTERS // 10
    assert tokenize("dog's cat " * repeats) == ["dog", "'s", "cat"] * repeats


@needs_java
def test_the_jar_agrees_on_known_and_random_captions():
    words = "a A dog Dog The s t n re ll d o O y I x St Mr etc no inc Wash U cannot is 1 12 90"
    words += " 555 1234 2nd com www jpg café em http:// &amp; anti"
    marks = [*" " * 20, *".,'-\"/()!?:;&#$%*+=@_`[]<>\\’“”‘—…½€", ". ", ", ", "n't", "'s"]
    rng = random.Random(0)
    captions = [*AS_THE_JAR] + [
        "".join(
            rng.choice(words.split()) + "".join(rng.choices(marks, k=rng.randint(0, 2)))
            for _ in range(rng.randint(1, 4))
        )
        for _ in range(3000)
    ]
    # The jar looks into the next line, so give it the same one every time.
    official = official_tokens([line for caption in captions for line in (caption, "A dog")])[::2]
    assert dict(zip(captions, official, strict=True)) == {c: tokenize(c) for c in captions}


@pytest.mark.slow
@needs_java
def test_agreement_on_coco():
    captions = coco_captions("train") + coco_captions("val")
    assert len(captions) > 600_000
    assert len(disagreements(captions)) <= len(captions) / 10_000


@pytest.mark.slow
@needs_java
def test_agreement_on_flickr8k(shared_data):
    images = read_captions(shared_data / "flickr8k" / "Flickr8k.token.txt").images
    assert disagreements([caption for image in images for caption in image.captions]) == []
