"""`check_model` notices each fault that it is there for."""

from pathlib import Path

import pytest

from captioner.checks import ModelCheckError, check_model
from tests.support.models import build

EXAMPLE = Path(__file__).parents[3] / "examples" / "outside_model" / "glimpse.py"
SETTINGS = {"model.views": "regions,siglip", "model.width": 16, "model.standardise": False}

ROWS = "rows = self.projection(views[0].rows)"
CELL = 'hidden = self.cell(torch.cat([inputs, attended], 1), state["hidden"])'
FAULTS = {
    "a mean over padding": (
        "images_are_independent",
        "view.mean() if view.pooled is None else view.pooled",
        "view.pooled + view.padded().mean(1)[:, :1]",
    ),
    "statistics of the batch": (
        "images_are_independent",
        ROWS,
        f"{ROWS}; rows = rows - rows.mean(0)",
    ),
    "memory outside the state": (
        "steps_equal_teacher_forcing",
        CELL,
        f"{CELL}; hidden = hidden + (hidden.roll(1, 0) if rows.slots == 6 else 0)",
    ),
    "reading the targets": (
        "no_later_word_is_seen",
        "self.embedding(tokens) +",
        "self.embedding(tokens) + self.embedding(tokens.roll(-1)) +",
    ),
    "a view left out": ("every_view_counts", "torch.stack(summaries).mean(0)", "summaries[0]"),
    "a detached branch": (
        "every_parameter_learns",
        "relative_boxes(views[0]))",
        "relative_boxes(views[0])).detach()",
    ),
    "a write into the batch": (
        "features_are_left_alone",
        ROWS,
        ROWS.replace(".rows)", ".rows.relu_())"),
    ),
    "a random tensor that is not saved": (
        "the_state_dict_is_the_model",
        "self.decoders.append(",
        "self.geometry.register_forward_hook(lambda m, i, out, shift=torch.randn(16): out + shift)"
        "; self.decoders.append(",
    ),
    "a trained layer that is not saved": (
        "the_state_dict_is_the_model",
        "    def encode(",
        "    def saved_weights(self):\n"
        "        return {k: v for k, v in self.state_dict().items() if 'geometry' not in k}\n"
        "    def encode(",
    ),
    "attention that is not a distribution": (
        "attention_covers_the_first_view",
        "hidden, weights)",
        "hidden, 2 * weights)",
    ),
    "a fixed precision": (
        "reduced_precision_works",
        ROWS,
        f"{ROWS}; self.geometry(views[0].boxes).detach().numpy()",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(tmp_path, fault):
    check, good, bad = FAULTS[fault]
    source = EXAMPLE.read_text()
    assert source.count(good) == 1
    (tmp_path / "faulty.py").write_text(source.replace(good, bad))
    with pytest.raises(ModelCheckError, match=f"{check}: ") as caught:
        check_model(tmp_path / "faulty.py", settings=SETTINGS)
    assert len(caught.value.failures) <= 4, caught.value  # not a model that merely crashes


def test_the_model_without_them_passes():
    check_model(EXAMPLE, settings=SETTINGS)


def test_exactly_the_saved_weights_are_loaded():
    model, everything = build("att2in"), build("att2in", seed=1).state_dict()
    saved = {name: w for name, w in everything.items() if name.startswith("decoders.")}
    before = {name: w.clone() for name, w in model.state_dict().items()}
    model.saved_weights = lambda: {name: model.state_dict()[name] for name in saved}
    with pytest.raises(RuntimeError, match="Unexpected: "):
        model.load_saved_weights(everything)
    with pytest.raises(RuntimeError, match="Missing: decoders"):
        model.load_saved_weights({})
    model.load_saved_weights(saved)
    assert all(w.equal((before | saved)[name]) for name, w in model.state_dict().items())


def test_a_model_may_have_no_attention_if_it_says_so(tmp_path):
    source, file = (
        EXAMPLE.read_text().replace("hidden, weights)", "hidden, None)"),
        tmp_path / "a.py",
    )
    file.write_text(source)
    with pytest.raises(ModelCheckError, match="has_attention") as caught:
        check_model(file, settings=SETTINGS)
    assert [*caught.value.failures] == ["attention_covers_the_first_view"]
    (file := tmp_path / "b.py").write_text(f"{source}\nModel.has_attention = False\n")
    check_model(file, settings=SETTINGS)
