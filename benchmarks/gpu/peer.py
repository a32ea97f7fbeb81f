"""A trial under Transformers' Trainer in bf16 with dynamic padding: `stock`, or `tuned` by an expert."""

import tempfile

import tokenizers
import transformers
from torch._inductor import config as inductor

from benchmarks.gpu.cases import BATCH, DEVICE, Shape, Stopwatch
from benchmarks.plain import PlainCls, PlainMsdf, ThreeRateTrainer, avoid_cudnn_attention


class _Timing(transformers.TrainerCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch

    def on_step_end(self, args, state, control, **_):
        self.stopwatch.after_step(state.global_step)


class Peer:
    """With `graphs`, the tuned peer also replays CUDA graphs, on batches padded to a few lengths."""

    def __init__(self, encoder: str, shape: Shape, train: list, validation: list, tuned: bool, graphs: bool = False):
        self.encoder, self.shape, self.train, self.tuned = encoder, shape, train, tuned
        self.compile_mode, self.multiple = ("reduce-overhead", 8) if graphs else ("default", None)
        self.validation = sorted(validation, key=lambda row: -len(row["input_ids"])) if tuned else validation
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")

    def trial(self, arch: str, params: dict, steps: int) -> dict[str, float]:
        stopwatch, expert = Stopwatch(steps), {}
        given = (self.encoder, self.shape.classes, params)
        model = PlainCls(*given) if arch == "cls" else PlainMsdf(*given, two_grus=self.tuned)
        if self.tuned:
            avoid_cudnn_attention()
            inductor.triton.cudagraph_unexpected_rerecord_limit = 10**6  # each trial's weights lie elsewhere
            # The layers alone: the whole model would be compiled again for each trial's dropout and heads.
            model.encoder.encoder.compile(dynamic=True, mode=self.compile_mode)
            expert = {
                "train_sampling_strategy": "group_by_length",
                "per_device_eval_batch_size": 512,
                "dataloader_num_workers": 2,
                "accelerator_config": {"non_blocking": True},
                "logging_strategy": "no",
                "logging_nan_inf_filter": False,
            }
        with tempfile.TemporaryDirectory() as scratch:
            arguments = transformers.TrainingArguments(
                scratch,
                **{"per_device_eval_batch_size": BATCH} | expert,
                per_device_train_batch_size=BATCH,
                num_train_epochs=1,
                bf16=DEVICE.type == "cuda",
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = ThreeRateTrainer(
                model,
                arguments,
                transformers.DataCollatorWithPadding(self.tokenizer, pad_to_multiple_of=self.multiple),
                self.train[: BATCH * steps],
                callbacks=[_Timing(stopwatch)],
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
            arguments.dataloader_num_workers = 0  # starting them takes longer than the few batches do
            return stopwatch.finish(lambda: trainer.predict(self.validation), len(self.validation))
