import pytest

from msdf.config.request import make_request, parse_overrides
from msdf.search.plan import make_plan
from msdf.search.searcher import Single
from msdf.search.trial_job import trial_job


@pytest.fixture(scope="session")
def prepared(deep):
    """From settings to a resolved job, and the inputs that go with it."""
    plan = make_plan(make_request(None, parse_overrides(deep)), Single)
    inputs = plan.tokenized.of(plan.job.model).inputs()
    return lambda settings=None: (trial_job(plan.request.job_with(settings or {}), plan.tokenized), inputs)
