"""The network on stock detectron2 0.6: what it lacks is added through its registries."""

import warnings
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    PROPOSAL_GENERATOR_REGISTRY,
    ROI_HEADS_REGISTRY,
    RPN_HEAD_REGISTRY,
    build_model,
    build_resnet_backbone,
)
from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock, ResNet
from detectron2.modeling.proposal_generator.rpn import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn
from torch.nn.functional import max_pool2d

from extract.regions.visual_genome import layouts
from extract.regions.visual_genome.checkpoint import Checkpoint
from extract.regions.visual_genome.proposals import (
    CAFFE_MIN_SIDE,
    CANDIDATES,
    PROPOSAL_IOU,
    caffe_proposals,
    foreground_probability,
)


class Detectron2Network:
    def __init__(self, checkpoint: Checkpoint, proposals: int, device: torch.device) -> None:
        model = build_model(_configuration(checkpoint.layout, proposals, device)).eval()
        del model.roi_heads.box_predictor  # `LabelHeads` does its work, for both back ends.
        # Not through DetectionCheckpointer, which drops the anchors and only warns of bad shapes.
        model.load_state_dict(
            {
                key: tensor
                for key, tensor in checkpoint.tensors.items()
                if key != layouts.ANCHORS_KEY and not key.startswith(layouts.PREDICTOR)
            }
        )
        (cell_anchors,) = model.proposal_generator.anchor_generator.cell_anchors
        cell_anchors.copy_(checkpoint.anchors)
        self._model = model
        self._caffe_rules = checkpoint.layout.caffe_rules

    def feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._model.backbone(pixels.contiguous())["res4"]

    def propose(
        self, feature_map: torch.Tensor, size: tuple[int, int], scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        generator = self._model.proposal_generator
        generator.min_box_size = CAFFE_MIN_SIDE * scale if self._caffe_rules else 0
        sizes_only = ImageList(torch.empty(0), [size])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid")  # detectron2's own, and harmless
            (found,), _ = generator(sizes_only, {"res4": feature_map})
        return found.proposal_boxes.tensor, found.objectness_logits

    def describe(self, feature_map: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        heads = self._model.roi_heads
        return heads.res5(heads.pooler([feature_map], [Boxes(boxes)])).mean(dim=(2, 3))


def _configuration(layout: layouts.Layout, proposals: int, device: torch.device) -> CfgNode:
    cfg = get_cfg()
    model = cfg.MODEL
    model.DEVICE = str(device)
    model.BACKBONE.NAME = build_caffe_resnet_backbone.__name__
    model.RESNETS.DEPTH = 101
    model.ANCHOR_GENERATOR.SIZES = [[64, 128, 256, 512]]  # Only their number counts.
    model.RPN.CONV_DIMS = [layouts.RPN_WIDTH]
    model.RPN.PRE_NMS_TOPK_TEST = CANDIDATES
    model.RPN.POST_NMS_TOPK_TEST = proposals
    model.RPN.NMS_THRESH = PROPOSAL_IOU
    model.ROI_HEADS.NAME = DilatedRes5ROIHeads.__name__
    model.ROI_BOX_HEAD.POOLER_TYPE = "ROIPool"
    model.ROI_BOX_HEAD.POOLER_RESOLUTION = layouts.POOLED_SIDE
    if layout.caffe_rules:
        model.PROPOSAL_GENERATOR.NAME = CaffeRPN.__name__
        model.RPN.HEAD_NAME = CaffeRPNHead.__name__
    return cfg


class CaffeStem(BasicStem):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return max_pool2d(self.conv1(pixels).relu_(), 3, stride=2, ceil_mode=True)


@BACKBONE_REGISTRY.register()
def build_caffe_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    backbone = build_resnet_backbone(cfg, input_shape)
    backbone.stem = CaffeStem(norm=cfg.MODEL.RESNETS.NORM)
    return backbone


@ROI_HEADS_REGISTRY.register()
class DilatedRes5ROIHeads(Res5ROIHeads):
    @classmethod
    def _build_res5_block(cls, cfg: CfgNode) -> tuple[nn.Module, int]:
        _, blocks, inputs, outputs = layouts.STAGES[-1]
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


@RPN_HEAD_REGISTRY.register()
class CaffeRPNHead(StandardRPNHead):
    def __init__(self, cfg: CfgNode, input_shape: list[ShapeSpec]) -> None:
        super().__init__(cfg, input_shape)
        self.objectness_logits = nn.Conv2d(layouts.RPN_WIDTH, layouts.MILVLG.objectness_channels, 1)

    def forward(self, features: list[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        logits, deltas = super().forward(features)
        return [foreground_probability(level) for level in logits], deltas


@PROPOSAL_GENERATOR_REGISTRY.register()
class CaffeRPN(RPN):
    def predict_proposals(
        self,
        anchors: list[Boxes],  # Each list has one entry, for res4.
        scores: list[torch.Tensor],
        deltas: list[torch.Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        found = []
        limit = self.post_nms_topk[self.training]
        for image_scores, image_deltas, size in zip(scores[0], deltas[0], image_sizes, strict=True):
            boxes, objectness = caffe_proposals(
                anchors[0].tensor, image_scores, image_deltas, size, self.min_box_size, limit
            )
            found.append(Instances(size, proposal_boxes=Boxes(boxes), objectness_logits=objectness))
        return found
