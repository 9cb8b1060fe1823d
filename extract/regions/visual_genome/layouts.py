"""The two published forms of the network: their keys, shapes and conventions."""

from dataclasses import dataclass

WIDTH = 2048
STRIDE = 16
POOLED_SIDE = 14
RPN_WIDTH = 512
NUM_ANCHORS = 12
NUM_OBJECTS = 1600
NUM_ATTRIBUTES = 400

ANCHORS_KEY = "proposal_generator.anchor_generator.cell_anchors.0"
RPN_HEAD = "proposal_generator.rpn_head."
PREDICTOR = "roi_heads.box_predictor."

# Name, blocks, input width, output width. A block's inner width is a quarter of its output.
STAGES = (
    ("backbone.res2", 3, 64, 256),
    ("backbone.res3", 4, 256, 512),
    ("backbone.res4", 23, 512, 1024),
    ("roi_heads.res5", 3, 1024, WIDTH),
)

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    name: str
    # Caffe's conventions: objectness as pairs of logits, box sides that count both end pixels,
    # the background first. Otherwise detectron2's: one logit, plain sides, the background last.
    caffe_rules: bool
    attribute_layers: tuple[str, str, str]  # class embedding, hidden layer, output layer

    @property
    def objectness_channels(self) -> int:
        return 2 * NUM_ANCHORS if self.caffe_rules else NUM_ANCHORS

    @property
    def foreground(self) -> slice:
        """The class or attribute columns without the background."""
        return slice(1, None) if self.caffe_rules else slice(None, -1)

    def shapes(self) -> Shapes:
        """Every key of a complete checkpoint."""
        box_rows = 4 * (NUM_OBJECTS + self.caffe_rules)
        return {
            **_resnet_shapes(),
            ANCHORS_KEY: (NUM_ANCHORS, 4),
            **_with_bias(RPN_HEAD + "conv", RPN_WIDTH, 1024, 3, 3),
            **_with_bias(RPN_HEAD + "objectness_logits", self.objectness_channels, RPN_WIDTH, 1, 1),
            **_with_bias(RPN_HEAD + "anchor_deltas", 4 * NUM_ANCHORS, RPN_WIDTH, 1, 1),
            **_with_bias(PREDICTOR + "cls_score", NUM_OBJECTS + 1, WIDTH),
            **_with_bias(PREDICTOR + "bbox_pred", box_rows, WIDTH),
            **self.attribute_shapes(),
        }

    def attribute_shapes(self) -> Shapes:
        embedding, hidden, output = (PREDICTOR + name for name in self.attribute_layers)
        return {
            f"{embedding}.weight": (NUM_OBJECTS + 1, 256),
            **_with_bias(hidden, 512, WIDTH + 256),
            **_with_bias(output, NUM_ATTRIBUTES + 1, 512),
        }


MILVLG = Layout("milvlg", True, ("cls_embed", "attr_linear1", "attr_linear2"))
AIRSPLAY = Layout("airsplay", False, ("cls_embedding", "fc_attr", "attr_score"))
LAYOUTS = (MILVLG, AIRSPLAY)


def _resnet_shapes() -> Shapes:
    shapes = _with_norm("backbone.stem.conv1", 64, 3, 7)
    for stage, blocks, stage_input, output in STAGES:
        inner = output // 4
        shapes |= _with_norm(f"{stage}.0.shortcut", output, stage_input, 1)
        for block in range(blocks):
            shapes |= _with_norm(
                f"{stage}.{block}.conv1", inner, output if block else stage_input, 1
            )
            shapes |= _with_norm(f"{stage}.{block}.conv2", inner, inner, 3)
            shapes |= _with_norm(f"{stage}.{block}.conv3", output, inner, 1)
    return shapes


def _with_norm(name: str, outputs: int, inputs: int, kernel: int) -> Shapes:
    statistics = ("weight", "bias", "running_mean", "running_var")
    return {
        f"{name}.weight": (outputs, inputs, kernel, kernel),
        **{f"{name}.norm.{statistic}": (outputs,) for statistic in statistics},
    }


def _with_bias(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
