"""A classifier for Transformers that runs the folder's model.onnx. Needs onnxruntime."""

from typing import Any

import onnxruntime
import torch
import transformers
from transformers.modeling_outputs import SequenceClassifierOutput


class OnnxClassifierConfig(transformers.PretrainedConfig):
    model_type = "onnx_classifier"


class OnnxClassifier(transformers.PreTrainedModel):
    config_class = OnnxClassifierConfig

    def __init__(self, config: OnnxClassifierConfig, graph: str) -> None:
        super().__init__(config)
        slow = ["SkipLayerNormFusion"]  # it takes five times as long as the sum and the norm apart
        self.session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"], disabled_optimizers=slow)
        self.anchor = torch.nn.Parameter(torch.zeros(()))  # a pipeline asks a model's weights for their device

    @classmethod
    def from_pretrained(cls, name: Any, *_: Any, config: Any = None, **options: Any) -> Any:
        where = {key: options[key] for key in ("revision", "token", "cache_dir") if key in options}
        graph = str(transformers.utils.cached_file(name, "model.onnx", **where))
        return cls(config or OnnxClassifierConfig.from_pretrained(name, **where), graph).eval()

    def forward(self, **inputs: torch.Tensor) -> SequenceClassifierOutput:
        given = {each.name: inputs[each.name].cpu().numpy() for each in self.session.get_inputs()}
        logits: Any = torch.from_numpy(self.session.run(["logits"], given)[0])
        return SequenceClassifierOutput(logits=logits)
