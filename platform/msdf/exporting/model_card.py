"""The README.md of an exported folder."""

from pathlib import Path
from typing import Any

from msdf.analysis.tables import Table, markdown, markdown_text
from msdf.analysis.wording import count, metric_heading, number, one_line
from msdf.serving.model import Model

_ONNX = """# pip install onnxruntime "tokenizers<1"
import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

texts = {texts}
tokenizer = Tokenizer.from_file("tokenizer.json")  # it cuts and pads
tokenizer.encode_special_tokens = True  # a "[SEP]" typed in a text is text
encodings = tokenizer.encode_batch(texts)
fields = {fields}
inputs = {{name: np.array([getattr(each, field) for each in encodings], np.int64) for name, field in fields.items()}}
session = onnxruntime.InferenceSession("model.onnx", disabled_optimizers=["SkipLayerNormFusion"])  # slow on a CPU
scores = session.run(None, inputs)[0]
with open("labels.json", encoding="utf-8") as file:
    about = json.load(file)
labels, threshold = np.array(about["labels"]), about["threshold"]
{decide}"""
_PIPELINE = """from transformers import pipeline

classify = pipeline("text-classification", "."{trust})
print(classify({texts}, truncation=True, top_k=None))"""


def model_card(model: Model, result: dict[str, Any], scores: dict[str, dict[str, float]]) -> str:
    """`result` is what `export` returns, and `scores` are the study's, by split."""
    job, task = model.card.job, model.task
    arch, encoder = job["model"]["arch"].rpartition(":")[2], job["model"]["encoder"]
    name = Path(encoder).name if Path(encoder).is_absolute() else encoder
    parts = ["# A text classifier", markdown_text(one_line(f"The {arch} head on {name}, for {task.describe()}."))]
    if scores:
        header = ["Split", *map(metric_heading, task.headline_metrics)]
        rows = [
            [split, *(number(name, each.get(name)) for name in task.headline_metrics)] for split, each in scores.items()
        ]
        parts += [
            markdown(Table(header, rows, caption="In float32. Validation chose the model, so it runs high.")).strip()
        ]
    if "change" in result:
        parts += [result["change"]["sentence"]]
    parts += [f"Run this in the model's folder:\n\n```python\n{_example(model, result)}\n```"]
    limits = [f"It reads {count(model.max_length, 'token')} of a text, and takes padding on the right only."]
    if len(model.card.text_columns) > 1 + model.paired:
        limits += ["It was trained on several columns: join them with a space."]
    if model.long_texts != "start":
        limits += [
            f"It was trained with `train.long_texts={model.long_texts}`, which only msdf applies to longer ones."
        ]
    if result["to"] == "transformers" and model.threshold is not None:
        limits += [f"The pipeline does not know its threshold, {model.threshold:.4g}: apply that to the scores."]
    return "\n\n".join([*parts, " ".join(limits)]) + "\n"


def _example(model: Model, result: dict[str, Any]) -> str:
    if result["to"] == "transformers":
        texts = '[{"text": "A text.", "text_pair": "Its second text."}]' if model.paired else '["A text to classify."]'
        return _PIPELINE.format(texts=texts, trust=", trust_remote_code=True" * result["remote_code"])
    fields = (
        '{"input_ids": "ids", "attention_mask": "attention_mask"' + ', "token_type_ids": "type_ids"' * model.segments
    )
    texts = '[("A text.", "Its second text.")]' if model.paired else '["A text to classify.", "Another."]'
    return _ONNX.format(texts=texts, fields=fields + "}", decide=model.task.example_answer)
