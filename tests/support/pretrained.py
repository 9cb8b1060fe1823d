"""Tiny seeded models of the transformers library, saved as a hub's repository is."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.tiny import ANIMALS, COLOURS

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>"]
PAD, START, END, _, IMAGE = range(5)
WORDS = ["a", "photo", "of", "runs", "sits.", "then,", *COLOURS, *ANIMALS]
IDS = {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2, "initializer_range": 0.5}
VISION = LAYERS | {"image_size": 32, "patch_size": 16}
TEXT = LAYERS | IDS | {"vocab_size": len(SPECIAL) + len(WORDS)}
TEMPLATE = (
    "<s> {% for part in messages[0]['content'] %}{{ part['text'] or '<image>' }} {% endfor %}of"
)


def word_tokenizer(template="<s> $A </s>"):
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = [("<s>", START), ("</s>", END)]
    words.post_processor = processors.TemplateProcessing(template, special_tokens=ends)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words,
        **dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], SPECIAL, strict=False)),
        cls_token="<s>",
        sep_token="</s>",
        extra_special_tokens={"image_token": "<image>"},
    )


def _pictures(**more):
    square = {"height": 32, "width": 32}
    return hf.CLIPImageProcessor(size=square, crop_size=square, **more)


def _blip():
    text = TEXT | {"sep_token_id": END, "encoder_hidden_size": 16}
    config = hf.BlipConfig(text_config=text, vision_config=VISION, initializer_range=0.5)
    return hf.BlipForConditionalGeneration(config), hf.BlipProcessor(_pictures(), word_tokenizer())


def _git():
    model = hf.GitForCausalLM(hf.GitConfig(vision_config=VISION, **TEXT))
    return model, hf.GitProcessor(_pictures(), word_tokenizer())


def _florence():
    text = {"model_type": "bart", "vocab_size": TEXT["vocab_size"], "d_model": 16, "init_std": 0.5}
    for half in ("encoder", "decoder"):
        text |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
    text |= IDS | {"decoder_start_token_id": END}
    vision = {"depths": [1], "embed_dim": [16], "num_heads": [2], "num_groups": [2]}
    vision |= {"patch_size": [16], "patch_stride": [16], "patch_padding": [0], "window_size": 2}
    vision |= {"patch_prenorm": [False], "projection_dim": 16}
    config = hf.Florence2Config(text_config=text, vision_config=vision, image_token_id=IMAGE)
    model = hf.Florence2ForConditionalGeneration(config)
    model.generation_config.update(forced_bos_token_id=START, forced_eos_token_id=END)
    return model, hf.Florence2Processor(_pictures(image_seq_length=5), word_tokenizer())


def _encoder_decoder():
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**VISION), hf.BertConfig(**TEXT), decoder_start_token_id=START, **IDS
    )
    return hf.VisionEncoderDecoderModel(config), _pictures(), word_tokenizer()


def _chat():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    processor = hf.LlavaProcessor(
        _pictures(), word_tokenizer("<s> $A"), patch_size=16, chat_template=TEMPLATE
    )
    return hf.LlavaForConditionalGeneration(config), processor


def _language():
    """It writes bytes, merged where the tiny captions allow it."""
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL[:3], initial_alphabet=alphabet, show_progress=False
    )
    pieces.train_from_iterator([" " + " ".join(WORDS)], trainer)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=pieces, bos_token="<s>", eos_token="</s>"
    )
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**TEXT | sizes | {"initializer_range": 0.2}, tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config), tokenizer


KINDS = {
    "blip": _blip,
    "git": _git,
    "florence": _florence,
    "encoder-decoder": _encoder_decoder,
    "chat": _chat,
    "language": _language,
}


def save_pretrained(kind, folder, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for part in KINDS[kind]():
            part.save_pretrained(folder)
    return folder
