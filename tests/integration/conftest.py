import pytest
from support.mock_hub import MockHub
from support.projects import Project


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture
def hub(project):
    with MockHub() as made:
        project.env |= made.env(project.scratch)
        yield made
