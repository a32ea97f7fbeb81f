"""Makes and saves a study's model: the winner's weights, or their average with other trials' and with a refit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from msdf.config.schema import Job, make_job
from msdf.config.secrets import public, redact
from msdf.errors import first_line
from msdf.models.saved import Card, read_card, whole_card
from msdf.runtime.process import heed
from msdf.search.folder import StudyFolder
from msdf.search.plan import Plan
from msdf.search.view import Trial, prediction_path
from msdf.search.weights import save_trained, trial_weights
from msdf.tasks.task import Scores
from msdf.training.distributed import device_for, keeping_random_state
from msdf.training.finishing import Finisher, Weights, mean_of
from msdf.training.folds import train_alone


def save_winner(
    plan: Plan,
    folder: StudyFolder,
    winner: Trial,
    trials: list[Trial],
    refits: bool,
    say: Callable[[str], None],
    stop: threading.Event,
) -> Card:
    """A model that is there already stays, unless the search or its settings now call for another."""
    searcher, leaders = plan.searcher, plan.searcher.to_average(trials)
    if (
        (card := whole_card(folder.model))
        and card.trial == winner.number
        and _stands(card, plan, folder, leaders, refits)
    ):
        return card
    job = _job_of(plan, winner)
    device = device_for(job)
    finisher = Finisher(job, plan.tokenized.of(job.model).inputs(), device, partial(heed, stop))
    if (weights := trial_weights(folder, searcher, winner)) is None:
        say(f"Training trial {winner.number} again, as its own weights are gone.")
        weights = train_alone(job, finisher.inputs, device, finisher.heartbeat)
    others = {trial.number: trial_weights(folder, searcher, trial) for trial in leaders[1:]}
    alike = {winner.number: weights} | {
        n: each for n, each in others.items() if each and _shapes(each) == _shapes(weights)
    }
    tried, average, refit = {"average": list(alike) if len(alike) > 1 else [], "refit": refits}, None, False

    def holds_up(scores: Scores | None) -> bool:
        """The winner's score is the luckiest of several, so another model need only come close to it."""
        corpus, metric = plan.tokenized.corpus, job.metric
        least = winner.merit(metric) - corpus.task.noise_margin(metric, len(corpus.validation))
        return scores is not None and corpus.task.merit(metric, scores[metric]) > least

    @contextmanager
    def trying(step: str) -> Iterator[None]:
        try:
            with keeping_random_state(device):
                yield
        except Exception as error:  # such as a lack of memory, which must not cost the study its model
            say(f"The {step} is left out, as it failed: {type(error).__name__}: {redact(first_line(error))}")

    if len(alike) > 1:
        with trying("average"):
            mean, scores = finisher.calibrated(mean_of(alike.values()))
            if holds_up(scores):
                weights, average = mean, {"trials": list(alike), "validation": scores}
    if refits:
        say(f"Training trial {winner.number} again, with the validation rows.")
        with trying("refit"):
            refitted = finisher.refitted(weights, winner.best_epoch or 0)
            if refit := holds_up(finisher.calibrated(refitted)[1]):  # on rows that it has seen, so only a check
                weights = refitted
    if plan.searcher.kind == "tune":
        prediction_path(folder.out, winner.number, "test").unlink(missing_ok=True)  # an earlier model's
    save_trained(plan, folder.model, job, weights, trial=winner.number, average=average, refit=refit, tried=tried)
    return read_card(folder.model)


def _stands(card: Card, plan: Plan, folder: StudyFolder, leaders: list[Trial], refits: bool) -> bool:
    """Whether the winner's saved model can stay. A new runner-up does not replace an average whose parts are gone."""
    search = plan.job.search
    same_refit = search.refit is None or card.tried.get("refit", False) == refits
    may_average = not card.average or len(card.average["trials"]) <= search.average
    new = [
        t for t in leaders[1:] if t.number not in card.tried.get("average", []) and folder.weights(t.number).exists()
    ]
    can_join = card.is_plain or folder.weights(card.trial).exists() or (refits and not card.average)
    return same_refit and may_average and not (new and can_join)


def _job_of(plan: Plan, winner: Trial) -> Job:
    shared = {key: value for key, value in public(plan.job.settings()).items() if not key.startswith("model.")}
    return make_job(shared | plan.searcher.present_settings(winner))


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in weights.items()}
