import pytest
from report.sample import Sample

from voirdire.report.run_directory import save_result
from voirdire.review.session import ReviewSession


@pytest.fixture
def open_session(tmp_path):
    """Save a sample run with `fields`, and open a review session on it."""

    def create_session(reviewer="ada", *, second_opinion=False, **fields):
        save_result(Sample(**fields), tmp_path)
        return ReviewSession(tmp_path, reviewer, second_opinion=second_opinion)

    return create_session
