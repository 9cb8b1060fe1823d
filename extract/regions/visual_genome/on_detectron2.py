"""The network on stock detectron2 0.6: what it lacks is added through its registries."""

import warnings

import torch
from detectron2 import modeling
from detectron2.config import CfgNode, get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock, ResNet
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from extract.regions.visual_genome import proposals
from extract.regions.visual_genome.checkpoint import ANCHORS_KEY, RPN_WIDTH, STAGES, Checkpoint


class Detectron2Network:
    """It has the methods of `NativeNetwork`."""

    def __init__(self, checkpoint: Checkpoint, limit: int, device: torch.device) -> None:
        model = modeling.build_model(_configuration(limit, device))
        self._rpn, self._limit = model.proposal_generator, limit
        self._caffe_rules = checkpoint.layout.caffe_rules
        if self._caffe_rules:
            pairs = nn.Conv2d(RPN_WIDTH, 2 * proposals.NUM_ANCHORS, 1, device=device)
            self._rpn.rpn_head.objectness_logits = pairs
        del model.roi_heads.box_predictor  # The detector does its work, for both back ends.
        # Not through DetectionCheckpointer, which drops the anchors and only warns of bad shapes.
        model.load_state_dict({key: checkpoint.tensors[key] for key in model.state_dict()})
        (self._anchors,) = self._rpn.anchor_generator.cell_anchors
        self._anchors.copy_(checkpoint.tensors[ANCHORS_KEY])
        self._model = model.eval()

    def feature_map(self, pixels: Tensor) -> Tensor:
        return self._model.backbone(pixels.contiguous())["res4"]

    def propose(self, res4: Tensor, size: proposals.Size, scale: float) -> tuple[Tensor, Tensor]:
        if self._caffe_rules:
            (logits,), (deltas,) = self._rpn.rpn_head([res4])
            outputs = proposals.by_anchor(self._anchors, logits, deltas)
            return proposals.caffe_proposals(*outputs, size, scale, self._limit)
        sizes_only = ImageList(torch.empty(0), [size])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid")  # detectron2's own, and harmless
            (found,), _ = self._rpn(sizes_only, {"res4": res4})
        return found.proposal_boxes.tensor, found.objectness_logits

    def describe(self, res4: Tensor, boxes: Tensor) -> Tensor:
        heads = self._model.roi_heads
        return heads.res5(heads.pooler([res4], [Boxes(boxes)])).mean(dim=(2, 3))


def _configuration(limit: int, device: torch.device) -> CfgNode:
    cfg = get_cfg()
    model = cfg.MODEL
    model.DEVICE = str(device)
    model.BACKBONE.NAME = build_caffe_resnet_backbone.__name__
    model.RESNETS.DEPTH = 101
    model.ANCHOR_GENERATOR.SIZES = [[64, 128, 256, 512]]  # Only their number counts.
    model.RPN.CONV_DIMS = [RPN_WIDTH]
    model.RPN.PRE_NMS_TOPK_TEST = proposals.CANDIDATES
    model.RPN.POST_NMS_TOPK_TEST = limit
    model.RPN.NMS_THRESH = proposals.PROPOSAL_IOU
    model.ROI_HEADS.NAME = DilatedRes5ROIHeads.__name__
    model.ROI_BOX_HEAD.POOLER_TYPE = "ROIPool"
    return cfg


class CaffeStem(BasicStem):
    def forward(self, pixels: Tensor) -> Tensor:
        return max_pool2d(self.conv1(pixels).relu_(), 3, stride=2, ceil_mode=True)


@modeling.BACKBONE_REGISTRY.register()
def build_caffe_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    backbone = modeling.build_resnet_backbone(cfg, input_shape)
    backbone.stem = CaffeStem(norm=cfg.MODEL.RESNETS.NORM)
    return backbone


@modeling.ROI_HEADS_REGISTRY.register()
class DilatedRes5ROIHeads(Res5ROIHeads):
    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Module, int]:
        _, blocks, inputs, outputs = STAGES[-1]
        stage = ResNet.make_stage(
            BottleneckBlock,
            blocks,
            in_channels=inputs,
            bottleneck_channels=outputs // 4,
            out_channels=outputs,
            dilation=2,
            norm=cfg.MODEL.RESNETS.NORM,
        )
        return nn.Sequential(*stage), outputs
