"""The peers' side of the benchmarks: our models in ordinary PyTorch, and a Trainer with our learning rates."""

import torch
import transformers
from torch import nn

from msdf.models.heads.msdf import Vcdm
from msdf.models.heads.options import MsdfOptions


def avoid_cudnn_attention() -> None:
    """It builds a plan for each new shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


class PlainCls(nn.Module):
    def __init__(self, encoder: str, classes: int, params: dict) -> None:
        super().__init__()
        self.params = params
        self.encoder = transformers.AutoModel.from_pretrained(encoder, add_pooling_layer=False)
        self.classify = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, input_ids, attention_mask, labels):
        if input_ids.shape[1] > (limit := self.params["train.max_length"]):
            last = attention_mask.sum(1, keepdim=True) - 1
            input_ids = input_ids[:, :limit].scatter(1, last.clamp(max=limit - 1), input_ids.gather(1, last))
            attention_mask = attention_mask[:, :limit]
        logits = self.logits(self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask)
        return {"loss": nn.functional.cross_entropy(logits.float(), labels), "logits": logits}

    def logits(self, hidden, attention_mask):
        return self.classify(nn.functional.dropout(hidden[:, 0], self.params["model.dropout"], self.training))


class PlainMsdf(PlainCls):
    """With `two_grus`, two one-way GRUs read the padded batch. On a CPU that beats one over a packed sequence."""

    def __init__(self, encoder: str, classes: int, params: dict, two_grus: bool) -> None:
        super().__init__(encoder, classes, params)
        width, dropout = self.encoder.config.hidden_size, params["model.dropout"]
        self.vcdm = Vcdm(width, classes, MsdfOptions(dropout=dropout))
        self.attention = nn.MultiheadAttention(width, params["model.num_heads"], batch_first=True)
        self.narrow = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, width // 2))
        self.grus = nn.ModuleList(
            nn.GRU(width // 2, width // 2, batch_first=True, bidirectional=not two_grus) for _ in range(1 + two_grus)
        )
        self.fusion_logit = nn.Parameter(torch.tensor(params["model.fusion_init"]).logit())

    def logits(self, hidden, attention_mask):
        rest, real = hidden[:, 1:], attention_mask[:, 1:]
        rest = self.narrow(self.attention(rest, rest, rest, real == 0, need_weights=False)[0])
        with torch.autocast("cpu", enabled=False):
            final = self.final_states(rest.float(), real.sum(1))
        weight = self.fusion_logit.sigmoid()
        return weight * self.vcdm(hidden[:, 0]) + (1 - weight) * self.classify(final)

    def final_states(self, rest, lengths):
        if len(self.grus) == 1:
            packed = nn.utils.rnn.pack_padded_sequence(rest, lengths.cpu(), batch_first=True, enforce_sorted=False)
            return torch.cat(list(self.grus[0](packed)[1]), 1)
        texts, places = (torch.arange(count, device=rest.device) for count in rest.shape[:2])
        mirrored = (lengths[:, None] - 1 - places).clamp(min=0)
        sides = zip(self.grus, (rest, rest[texts[:, None], mirrored]), strict=True)
        return torch.cat([gru(side)[0][texts, lengths - 1] for gru, side in sides], 1)


class ThreeRateTrainer(transformers.Trainer):
    def create_optimizer(self, model=None):
        groups = {}
        for name, parameter in self.model.named_parameters():
            part = "lr" if name.startswith("encoder.") else "fusion_lr" if name == "fusion_logit" else "head_lr"
            decay = 0.01 * (parameter.dim() > 1 and "word_embeddings" not in name)
            groups.setdefault((self.model.params[f"train.{part}"], decay), []).append(parameter)
        settings = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
        self.optimizer = torch.optim.AdamW(settings, fused=True)  # as the Trainer's own default is
        return self.optimizer
