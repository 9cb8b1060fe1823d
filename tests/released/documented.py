"""The Python names that the manual shows: README, docs, examples and the model cards.

`write_release.py` reads this. Bring it up to a release's manual before pinning that release.
"""

import inspect
import re
from functools import cache

import captioner
from tests.released import surface
from tests.released.observations import HERE

# With the types that a documented method must return, such as a decoder's `Step`.
MODULES = {
    "captioner": " ".join(captioner.__all__),
    "captioner.checks": "check_model",
    "captioner.data.features": "Features View",
    "captioner.data.packing": "Packing Vectors",
    "captioner.metrics.cider": "CiderD",
    "captioner.metrics.significance": "bootstrap_intervals paired_test",
    "captioner.models.att2in": "Model Settings",
    "captioner.models.interface": "CaptionModel Count Decoder Examples ModelSettings OwnLoss"
    " Prediction Rate Sizes State Step StepOptions",
    "captioner.models.layers.attention": "AdditiveAttention AdditiveSource MultiHeadAttention",
    "captioner.models.layers.embedding": "WordEmbedding WordScores",
    "captioner.models.layers.features": "projection",
    "captioner.models.layers.recurrent_decoder": "Recurrence RecurrentDecoder",
    "captioner.runs": "Run RunFolder",
    "captioner.text.tokenizer": "tokenize",
    "extract.interface": "Description Grid Regions",
    "extract.store": "FeatureStore StoreWriter ViewInfo ViewRecord",
    "pipelines.server": "Limits create_app",
}
MEMBERS = {
    "captioner:Attention": "boxes shape view weights",
    "captioner:BundleResult": "path",
    "captioner:Candidate": "direction logprob score text",
    "captioner:Caption": "attention candidates confidence direction logprob probabilities score"
    " text words",
    "captioner:Captioner": "caption caption_all load",
    "captioner:CaptioningResult": "captioned flagged skipped unchanged",
    "captioner:Compaction": "bytes_freed",
    "captioner:Compared": "differences failures members name record scores",
    "captioner:Diagnosis": "findings healthy",
    "captioner:Evaluation": "candidates captions keys record references scores",
    "captioner:ExtractionResult": "extracted skipped",
    "captioner:ImportResult": "imported skipped",
    "captioner:ReportResult": "failures images path scores seen shown split without_picture",
    "captioner:ScoredResults": "captions record references scores",
    "captioner:Scores": "failures overall per_image statistics summary",
    "captioner:TrainingEvent": "captions epoch kind run settings stage step values",
    "captioner:TrainingResult": "best_stage stages",
    "captioner:Verification": "damage",
    "captioner.data.features:View": "attribute_ids attribute_scores boxes class_ids image_sizes"
    " mean packing pooled relations rows scores with_rows",
    "captioner.metrics.cider:CiderD": "score score_batch",
    "captioner.models.interface:CaptionModel": "attention_note compile_blocks encode own_loss"
    " own_losses set_feature_means set_word_counts set_word_prior set_word_vectors",
    "captioner.models.interface:Decoder": "can_join forward join prepare reserve start step",
    "captioner.models.interface:Examples": "features graphs sentences",
    "captioner.models.interface:ModelSettings": "most_views predicate_count",
    "captioner.models.interface:Sizes": "features views vocabulary",
    "extract.store:ViewInfo": "kind pooled shape width",
}
# Besides the functions of `captioner`, a program calls these by their keywords.
CALLED = {
    *("captioner:Chair", "captioner:Diversity", "captioner:Siglip"),
    *(f"captioner:Captioner.{method}" for method in ("caption", "caption_all", "load")),
    *(f"extract.interface:{name}" for name in ("Description", "Grid", "Regions")),
}
# The keywords that neither a page nor a command's option shows.
UNDOCUMENTED = {
    "captioner:Diversity": {"training_captions"},
    "captioner:check_extractor": {"settings", "device"},
    "captioner:check_model": {"views"},
    "captioner:draw_attention": {"title"},
    "captioner:score_captions": {"runners_up"},
    "extract.interface:Description": {"gflop"},
}


@cache
def code_words():
    """Every word that the manual sets as code."""
    root = HERE.parents[1]
    pages = [
        root / "README.md",
        *root.glob("docs/**/*.md"),
        *root.glob("captioner/*/MODEL_CARD.md"),
    ]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    return {*re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)))}


def shown_keys(paths):
    """Those paths into a JSON value of which the manual shows every key."""
    return {path: 1 for path in paths if {*re.findall(r"\w+", path)} <= code_words()}


def names():
    """Each name, with the parameters of those that are pinned with them."""
    found = [f"{module}:{name}" for module, listed in MODULES.items() for name in listed.split()]
    found += [f"{owner}.{name}" for owner, listed in MEMBERS.items() for name in listed.split()]
    return {name: _parameters(name) for name in sorted(found)}


def _parameters(name):
    thing = surface.find(name)
    if not (name in CALLED or (name.startswith("captioner:") and inspect.isfunction(thing))):
        return []
    found, has_gap = [], False
    for parameter, kind, default in surface.parameters(thing):
        if parameter in UNDOCUMENTED.get(name, ()):
            has_gap = True  # so those after it can only have been given by keyword
        else:
            found.append([parameter, "KEYWORD_ONLY" if has_gap else kind, default])
    return found
