"""What the driver and a worker say to each other.

A worker gets an Order and sends Messages. The driver answers each with whether the trial goes on.

kind         other fields                       parcel                  an answer of yes means
started      step (0, or the checkpoint's)      -                       train
point        a point of Trial.curve             -                       not pruned
checkpoint   step                               the checkpoint's bytes  it is stored
finished     Trial's scores and costs           predictions by split    send the weights
weights      -                                  arrays by name          (always no)
failed       error                              -                       (always no)
lost         error; said for a worker that died -                       (always no)
"""

from dataclasses import dataclass
from typing import Any

from msdf.config.schema import Job

Message = dict[str, Any]


@dataclass(frozen=True)
class Order:
    number: int
    job: Job  # with nothing left open
    probes: tuple[int, ...] = ()  # percents of the training at which pruning looks at the trial
    predict_test: bool = False
    checkpoint: bytes | None = None
