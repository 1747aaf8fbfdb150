import pytest

from tests.training.runs import write_model, write_topics


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """The settings that every run here starts from."""
    folder = tmp_path_factory.mktemp("inputs")
    return {
        "model": write_model(folder / "model"),
        "data": write_topics(folder / "train.csv", 96, seed=0),
        "eval_data": write_topics(folder / "test.csv", 25, seed=1),
        "clients": 2,
        "lr": 0.0025,  # these weights are random, where the default suits pretrained ones
    }
