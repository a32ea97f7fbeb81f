"""A Ray Tune trial. It weighs nothing: a slot does the training, and this passes on what the slot reports."""

from typing import Any

import ray
from ray import tune

from msdf.runtime import HEAD


class StandIn(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([{HEAD: 0.001}])

    def step(self) -> dict[str, Any]:
        mailbox = ray.get_actor(self.config["mailbox"])
        # In a list, which Tune does not flatten.
        return {"message": [ray.get(mailbox.next_message.remote(self.config["trial"]))]}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True
