"""What a study's trials need, estimated from its first one, and so the size of its worker groups."""

from msdf.environment import gpu_preview
from msdf.runtime.nodes import GroupSize, Nodes, size_group, training_nodes
from msdf.search.plan import Plan

_SMALL_ENCODER = 3e7  # parameters in its layers
_CORE_FLOPS = 3e10  # in the layers, over a whole trial, on a slow core


def size_for(plan: Plan, cluster: list[Nodes]) -> GroupSize:
    resources, training, useful = plan.job.resources, training_nodes(cluster), plan.searcher.useful_groups()
    on_cpus = resources.gpus_per_worker == 0 or not any(nodes.gpus for nodes in training)
    if on_cpus and (minutes := plan.job.search.minutes) and plan.searcher.kind == "tune":
        # Few enough groups that each has time for two trials.
        trials = 60 * minutes * sum(nodes.cpus * nodes.count for nodes in training) * _CORE_FLOPS / _flops(plan)
        useful = max(min(useful, int(trials / 2)), 1)
    # A small model's steps wait for the host, so several fill a GPU (docs/gpu.md).
    trials_a_gpu = 1 if not gpu_preview() else 4 if _layer_parameters(plan) < _SMALL_ENCODER else 2
    return size_group(resources, cluster, useful, _worker_memory(plan), trials_a_gpu)


def _layer_parameters(plan: Plan) -> float:
    model = plan.searcher.first.model
    return 1 if model.from_scratch else plan.tokenized.of(model).encoder.layer_parameters


def _flops(plan: Plan) -> float:
    first = plan.searcher.first
    tokens = int(plan.tokenized.of(first.model).sorted_lengths.clip(max=first.train.max_length or 0).sum())
    return 6.0 * _layer_parameters(plan) * tokens * (first.train.epochs or 1) * ((plan.job.data.folds or 2) - 1)


def _worker_memory(plan: Plan) -> float:
    """In bytes, on a CPU or a GPU: a worker's process, five copies of the weights, and a batch's activations."""
    first = plan.searcher.first
    view, train = plan.tokenized.of(first.model), first.train
    config = view.encoder.config
    tokens = (train.micro_batch_size or train.batch_size) * min(train.max_length or 0, view.length_covering(0.75))
    weights = view.encoder.layer_parameters + len(view.tokens_in_use) * config.hidden_size
    return 1.5e9 + 4 * (5 * weights + 24 * tokens * config.hidden_size * config.num_hidden_layers)
