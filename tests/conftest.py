import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The directory of outside data: `PERMSCREEN_SHARED`, or `shared` beside the checkout."""
    directory = Path(os.environ.get("PERMSCREEN_SHARED", Path(__file__).parents[2] / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip("the outside data is absent")
    return directory
