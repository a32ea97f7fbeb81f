"""Ray Tune over the study's record: a searcher that takes the controller's orders, and a scheduler that asks it."""

import pickle
from contextlib import suppress
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from msdf.environment import variables
from msdf.errors import first_line
from msdf.runtime.fleet import Fleet
from msdf.runtime.stand_in import StandIn
from msdf.search.controller import Controller

# The record is the study's memory, so Tune need keep none, and stopping is the runner's business.
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _Link:
    """What the searcher and the scheduler share. Tune pickles both, and must not take the study along."""

    def __init__(self, controller: Controller | None = None, fleet: Fleet | None = None) -> None:
        self.controller: Any = controller
        self.fleet: Any = fleet
        self.error: Exception | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Link, ()

    def is_over(self) -> bool:
        return self.fleet.closing.is_set() or self.fleet.stop.is_set() or not self.controller.wanted

    def fail(self, error: Exception) -> None:
        """Tune would log the driver's own error, such as a full disk, and carry on."""
        self.error = self.error or error
        self.fleet.closing.set()


class _ParcelLost(Exception):
    pass


class _Over(Exception):
    pass


class _WhenOver(tune.Stopper):
    def __init__(self, link: _Link) -> None:
        self.link = link

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        """Raises, as Tune's own ending waits for stand-ins to start, then writes and reads back every trial."""
        if self.link.is_over():
            raise _Over
        return False


class _RecordSearcher(Searcher):
    def __init__(self, link: _Link) -> None:
        super().__init__()
        self.link = link

    def suggest(self, trial_id: str) -> Any:
        controller, fleet = self.link.controller, self.link.fleet
        if self.link.is_over():
            return Searcher.FINISHED
        try:
            order = controller.next_order() if len(controller.live) < fleet.size else None
        except Exception as error:
            self.link.fail(error)
            return Searcher.FINISHED
        if order is None:
            return None
        fleet.mailbox.submit.remote(order.number, pickle.dumps(order))
        return {"mailbox": fleet.mailbox_name, "trial": order.number}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _RecordScheduler(FIFOScheduler):
    def __init__(self, link: _Link) -> None:
        super().__init__()
        self.link = link

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return None  # Tune then starts its pending trials in turn, without a pass over every finished one

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        number, message, mailbox = trial.config["trial"], result["message"].pop(), self.link.fleet.mailbox
        if self.link.is_over():
            return TrialScheduler.STOP
        try:
            goes_on = self.link.controller.hear(number, message, lambda: self._parcel(number))
        except _ParcelLost:
            return TrialScheduler.CONTINUE  # its worker died, and the next message will say so
        except Exception as error:
            self.link.fail(error)
            return TrialScheduler.STOP
        mailbox.answer.remote(number, goes_on)
        return TrialScheduler.CONTINUE if goes_on else TrialScheduler.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        if not self.link.is_over():
            self.link.fleet.fatal = f"A Ray Tune actor on the head died, in trial {trial.config['trial']}"

    def _parcel(self, number: int) -> Any:
        try:
            if boxed := ray.get(self.link.fleet.mailbox.parcel.remote(number)):
                return ray.get(boxed[0])
        except ray.exceptions.ObjectLostError as error:
            self.link.fleet.mailbox.drop_slot_of.remote(number, {"kind": "lost", "error": first_line(error)})
        raise _ParcelLost


def schedule(controller: Controller, fleet: Fleet, most_slots: int) -> None:
    """Run trials until the controller wants no more, or the fleet closes."""
    link = _Link(controller, fleet)
    with variables(_TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(most_slots)}), suppress(_Over):
        tune.Tuner(
            StandIn,
            tune_config=tune.TuneConfig(
                search_alg=_RecordSearcher(link), scheduler=_RecordScheduler(link), num_samples=-1, reuse_actors=True
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=fleet.site.scratch,
                stop=_WhenOver(link),
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if link.error:
        raise link.error
