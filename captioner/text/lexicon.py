"""The words that rewards count, whatever pieces a model writes them in."""

from collections.abc import Sequence

from captioner.text.codec import Codec
from captioner.text.directions import TokenIds
from captioner.text.languages import ENGLISH, tokenizer_for
from captioner.text.vocabulary import Vocabulary


class Lexicon:
    def __init__(self, codec: Codec, words: Sequence[str] = (), language: str = ENGLISH) -> None:
        """`words` are needed only where the codec's own tokens are not words."""
        self.codec, self._language = codec, language
        self.vocabulary = Vocabulary(words) if codec.verbatim else codec.vocabulary

    def as_words(self, sentences: Sequence[TokenIds]) -> Sequence[TokenIds]:
        """From the codec's ids to those of the words that a metric would find in their text."""
        if self.vocabulary is self.codec.vocabulary:
            return sentences
        texts = map(self.codec.decode, sentences)
        return self.vocabulary.encode_apart(map(tokenizer_for(self._language), texts))
