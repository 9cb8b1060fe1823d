import warnings

import pytest
import torch
from torch.testing import assert_close

from captioner.data.features import load_batches
from captioner.decoding import DecodeSettings, generate
from captioner.evaluation import evaluate
from extract.store import FeatureStore
from tests.support.models import CPU, build, random_features
from tests.support.tiny import make_data, train_tiny

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")


def test_batches_copied_on_their_own_stream_arrive_whole(tmp_path):
    store = FeatureStore(make_data(tmp_path)[0])
    batches = [list(store)[start::4] for start in range(4)] * 10
    on_cpu, on_gpu = (load_batches(store, batches, ["regions"], where) for where in (CPU, CUDA))
    for expected, found in zip(on_cpu, on_gpu, strict=True):
        assert_close(found["regions"].padded().cpu(), expected["regions"].padded())


@pytest.mark.parametrize("precision", ["float32", "auto", "float16"])
@pytest.mark.parametrize("model", ["bitmulv", "lbpf", "aoanet"])
def test_both_stages_train_and_the_result_runs_on_a_cpu(model, precision, tmp_path):
    changes = {"xe__epochs": 40, "scst__epochs": 1, "runtime__precision": precision}
    train_tiny(*make_data(tmp_path), tmp_path / "run", model, options={"device": "cuda"}, **changes)
    assert evaluate(tmp_path / "run", "val", device="cpu").scores.overall["Bleu_1"] > 0.7


@pytest.mark.parametrize("method", ["beam", "greedy", "sample"])
@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_the_host_does_not_wait_at_every_word(name, method):
    model, features = build(name).to(CUDA), random_features(device=CUDA)
    for decoder in model.decoders:
        for layer in decoder.modules():
            if getattr(layer, "out_features", 0) == 11:
                layer.bias.data[0] = -50  # never the end token, until it is forced

    def waits(words):
        settings = DecodeSettings(method=method, max_words=words, direction="forward")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                generate([model], features, settings)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    assert 0 < waits(48) - waits(8) <= 40 / 4
