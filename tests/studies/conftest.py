import pytest
from studies.pagination import JUDGE_RUBRIC, RUBRIC, TASK


@pytest.fixture
def project_directory(project):
    return project(rubric=RUBRIC, judge_rubric=JUDGE_RUBRIC, tasks=[{"id": "T1", "task": TASK}])
