import pytest

from msdf.config.request import make_request, parse_overrides
from msdf.study.plan import make_plan
from msdf.study.proposer import Single
from msdf.study.resolve import resolve


@pytest.fixture(scope="session")
def prepared(quick):
    """From settings to a resolved job, and the inputs that go with it."""
    plan = make_plan(make_request(None, parse_overrides(quick)), Single)
    inputs = plan.materials.of(plan.job.model).inputs()
    return lambda settings=None: (resolve(plan.request.given | (settings or {}), plan.materials), inputs)
