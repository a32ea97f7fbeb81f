"""A Ray Tune trial. It borrows a worker group from the pool and steps its training there. Reserves no CPU."""

from pathlib import Path
from typing import Any

import ray
from ray import tune

from msdf.search.folder import Checkpoints


def call(pool: Any, trial: int, method: str, *arguments: Any) -> Any:
    """One of `Worker`'s methods, on the trial's worker group."""
    return ray.get(ray.get(pool.call.remote(trial, method, *arguments))[0])


class Trainable(tune.Trainable):
    """Its state is the newest of the study's checkpoints, which serve a pause, a lost worker and a resumed study."""

    def setup(self, config: dict[str, Any]) -> None:
        self.spec, self.number = config["msdf"], config["msdf"]["number"]
        self.pool, self.checkpoints = ray.get_actor(self.spec["pool"]), Checkpoints(Path(self.spec["out"]))
        self.has_group = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        if not self.has_group:
            call(self.pool, self.number, "start", self.spec, self.checkpoints.latest(self.number))
            self.has_group = True
        while (result := call(self.pool, self.number, "advance")) is None:
            self._save()
        return result

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        """Tune saves a trial to pause it, so the group is given back."""
        if self.has_group:
            self._save()
            ray.get(self.pool.release.remote(self.number))
            self.has_group = False
        return {"number": self.number}

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.has_group = False

    def _save(self) -> None:
        self.checkpoints.save(self.number, *call(self.pool, self.number, "checkpoint"))
