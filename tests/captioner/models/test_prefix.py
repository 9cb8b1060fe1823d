"""An image as the prefix of a pretrained language model."""

import json
import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

from captioner import Captioner, CaptionerError, check_model, evaluate, write_bundle
from captioner.data.packing import Sentences
from captioner.models import Sizes, prefix
from captioner.runs import Run
from captioner.runs.tensors import read_tensors
from extract.base.errors import Error
from tests.support.models import VIEWS, random_features
from tests.support.pretrained import save_pretrained
from tests.support.processes import CLI, Process
from tests.support.tiny import as_options, make_data, make_image_run, tiny_settings, train_tiny

TINY = {"model__prefix_length": 2, "model__lora_rank": 4, "xe__warmup_steps": 2}


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return save_pretrained("language", tmp_path_factory.mktemp("language"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


def train(data, out, language, **changes):
    return train_tiny(*data, out, "prefix", model__language_model=str(language), **TINY | changes)


def of_another_kind(language, folder, config):
    shutil.copytree(language, folder)
    config.vocab_size = json.loads((language / "config.json").read_text())["vocab_size"]
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("adapt", ["frozen", "lora", "whole"])
def test_it_keeps_the_contract(language, adapt):
    settings = {"language_model": str(language), "adapt": adapt, "width": 16}
    check_model("prefix", settings={"model": settings})


def test_gpt2_keeps_it_too_and_a_model_without_positions_is_refused(language, tmp_path):
    shape = {"n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    gpt2 = of_another_kind(language, tmp_path / "a", transformers.GPT2Config(n_embd=16, **shape))
    check_model("prefix", settings={"model.language_model": str(gpt2), "model.width": 16})
    bloom = of_another_kind(language, tmp_path / "b", transformers.BloomConfig(**shape))
    with pytest.raises(CaptionerError, match="a bloom model cannot take a prefix"):
        prefix.Model(prefix.Settings(language_model=str(bloom)), Sizes(2, VIEWS))


@torch.no_grad()
def test_one_pass_over_a_prefix_gives_the_language_models_own_scores(language):
    tokenizer = transformers.AutoTokenizer.from_pretrained(language)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(language)
    sizes = Sizes(6, VIEWS, spellings={2: " a", 3: " dog", 4: " runs", 5: "."})
    model = prefix.Model(prefix.Settings(language_model=str(language), width=16), sizes).eval()
    memory, [decoder], shapes = model(random_features((3, 2))), model.decoders, []
    decoder.body.register_forward_hook(lambda _, __, out: shapes.append(out[0].shape[:2]))
    captions = [[(2, 3, 4), (3, 5)], [(4,)]]
    found = decoder(decoder.prepare(memory), Sentences.of(captions, sizes.special)).logits
    assert shapes == [(2, 8), (2, 7)]

    scored = [tokenizer.eos_token_id, *tokenizer.encode(" a dog runs.")]
    expected = []
    for vectors, image in zip(memory, captions, strict=True):
        for ids in image:
            text = ":" + "".join(sizes.spellings[token] for token in ids)
            read = theirs.get_input_embeddings()(torch.tensor(tokenizer.encode(text)))
            expected.append(theirs(inputs_embeds=torch.cat([vectors, read])[None]).logits[0, 8:])
    assert_close(found[:, [0, 2, 3, 4, 5]], torch.cat(expected)[:, scored], atol=1e-4, rtol=0)


def test_it_learns_in_both_stages_and_saves_only_what_it_trained(data, language, tmp_path):
    (text := tmp_path / "text.txt").write_text("a red dog sits.\n\nÉté, a blue cat\n", "utf-8")
    changes = {"xe__epochs": 20, "scst__epochs": 1, "model__dropout": 0, "xe__batch_size": 12}
    result = train(data, tmp_path / "run", language, options={"text": text}, **changes)
    assert result.stages["xe"]["scores"]["CIDEr"] > 3 and "scst" in result.stages
    run = Run(result.run)
    assert run.codec.split("a red dog sits.") == [" a", " red", " dog", " sits", "."]
    assert run.codec.decode(run.codec.encode("Été, a cat")) == "Été, a cat"
    saved = [name for name in read_tensors(run.weights_path("xe"))[0] if "decoders" in name]
    assert saved and all("lora_" in name for name in saved)


def test_it_resumes_exactly_and_only_on_the_same_language_model(data, language, tmp_path):
    copy, steady = shutil.copytree(language, tmp_path / "copy"), {"xe__schedule": "step"}
    train(data, tmp_path / "whole", copy, **steady)
    for epochs in (1, 2):
        train(data, tmp_path / "parts", copy, xe__epochs=epochs, **steady)
    whole, parts = (read_tensors(Run(tmp_path / n).state_path("xe"))[0] for n in ("whole", "parts"))
    assert_close(parts, whole, rtol=0, atol=0)
    train(data, tmp_path / "child", copy, options={"init": tmp_path / "whole"}, xe__epochs=0)
    assert evaluate(tmp_path / "child").captions == evaluate(tmp_path / "whole").captions
    save_pretrained("language", copy, seed=1)
    with pytest.raises(Error, match="copy: has changed since the run began"):
        evaluate(tmp_path / "whole")


def test_it_trains_and_decodes_on_a_card(data, language, tmp_path, cuda):
    changes = {"xe__epochs": 1, "scst__epochs": 1, "xe__batch_size": 24, "scst__batch_size": 24}
    changes |= {"decode__max_words": 3, "runtime__precision": "auto"}
    run = train(data, tmp_path / "run", language, options={"device": "cuda"}, **changes).run
    assert evaluate(run, device="cuda").captions == evaluate(run, device="cpu").captions


def test_a_bundle_holds_the_language_model(language, tmp_path):
    copy = shutil.copytree(language, tmp_path / "copy")
    run = make_image_run(tmp_path, "prefix", model__language_model=str(copy), **TINY)
    expected = Captioner.load(run, device="cpu").caption(photo := tmp_path / "images/000.png")
    with pytest.raises(CaptionerError, match="its language model cannot go to ONNX"):
        write_bundle(run, tmp_path / "onnx", format="onnx")
    bundle = write_bundle(run, tmp_path / "bundle").path
    shutil.rmtree(copy)
    assert Captioner.load(bundle, device="cpu").caption(photo) == expected
    assert str(tmp_path) not in (bundle / "run.json").read_text()
    assert "`copy`" in (bundle / "TERMS.md").read_text()


@pytest.mark.slow
def test_two_processes_match_one(data, language, tmp_path):
    changes = TINY | {"model__language_model": language, "model__dropout": 0, "xe__epochs": 1}
    options = as_options(tiny_settings("prefix", runtime__log_steps=1, **changes))
    line = ["train", "--features", data[0], "--captions", data[1], "--out", tmp_path / "two"]
    line += ["--model=prefix", "--processes=2", "--device=cpu", *options]
    with Process([*CLI, *line], tmp_path) as process:
        process.finish()
    train(data, tmp_path / "one", language, model__dropout=0, xe__epochs=1, runtime__log_steps=1)
    one, two = ([e["loss"] for e in Run(tmp_path / n).log() if "loss" in e] for n in ("one", "two"))
    assert len(one) == 3 and two == pytest.approx(one, rel=1e-3)
