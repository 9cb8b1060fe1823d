"""The object and attribute heads. The box head is not built: features belong to the proposals."""

import torch
from torch.nn.functional import linear

from extract.regions.visual_genome.checkpoint import Checkpoint
from extract.regions.visual_genome.layouts import PREDICTOR


class LabelHeads:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._layout = checkpoint.layout
        self._has_attributes = checkpoint.has_attributes
        self._tensors = {
            key.removeprefix(PREDICTOR): tensor.to(device)
            for key, tensor in checkpoint.tensors.items()
            if key.startswith(PREDICTOR) and ".bbox_pred." not in key
        }

    def objects(self, features: torch.Tensor) -> torch.Tensor:
        """[P, 2048] to probabilities [P, 1600]; the background holds the remainder."""
        return self._linear("cls_score", features).softmax(dim=1)[:, self._layout.foreground]

    def attribute_ids(self, features: torch.Tensor) -> torch.Tensor | None:
        """[N, 2048] to the likeliest of the 400 attributes [N], if the checkpoint has that head."""
        if not self._has_attributes:
            return None
        embedding, hidden, output = self._layout.attribute_layers
        classes = self._linear("cls_score", features).argmax(dim=1)  # The background counts here.
        joined = torch.cat([features, self._tensors[f"{embedding}.weight"][classes]], dim=1)
        logits = self._linear(output, self._linear(hidden, joined).relu())
        return logits[:, self._layout.foreground].argmax(dim=1)

    def _linear(self, layer: str, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self._tensors[f"{layer}.weight"], self._tensors[f"{layer}.bias"])
