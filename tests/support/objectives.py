"""Self-critical training on bare ids."""

from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.text.codec import Lexicon, WordCodec
from captioner.training.objectives.self_critical import SelfCritical
from captioner.training.rewards import CiderReward


def cider_reward(words, references):
    lexicon = Lexicon(WordCodec().with_tokens(words))
    return CiderReward(lexicon, references, CiderD.from_corpus(references.values()))


def self_critical_on(words, references, settings, max_words, reward=None):
    lexicon, decode = Lexicon(WordCodec().with_tokens(words)), DecodeSettings(max_words=max_words)
    return SelfCritical(settings, decode, reward or cider_reward(words, references), lexicon, {})
