import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
# For a long run: pytest tests/rewrite/test_random_graphs.py --hypothesis-profile=long
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Point WORKBENCH_CACHE at a temporary directory, so that no test or subprocess uses the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
