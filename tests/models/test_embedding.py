import json

import numpy as np
import pytest

from voirdire.core.errors import InvalidInputError
from voirdire.inputs.settings.consensus import ConsensusSettings
from voirdire.models.embedding import EntailmentModel, OnnxEmbedder


def test_a_directory_without_the_model_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match=r"has no onnx/model\.onnx"):
        OnnxEmbedder(str(tmp_path))


def test_another_architecture_is_refused_rather_than_misread(tmp_path):
    config = {"model_type": "bart", "id2label": {"0": "contradiction"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidInputError, match="not a DeBERTa-v3 model"):
        EntailmentModel(str(tmp_path))


@pytest.mark.real_model
def test_the_forward_pass_agrees_with_transformers():
    # From transformers 5.27 on PyTorch in float32, one pair at a time. Here they share a padded
    # batch, and the last is long enough to reach the logarithmic offsets.
    long_prefix = "The gate was shut. " + "Rain fell on the hills all day. " * 30
    expected = {
        ("The bridge is safe.", "The bridge is not safe."): 0.999131,
        ("I recommend React.", "Vue is popular."): 0.026699,
        ("The hotel is not expensive.", "The hotel is cheap."): 0.000633,
        (long_prefix, "The gate was ajar."): 0.999375,
    }
    model = EntailmentModel(ConsensusSettings().contradiction_model)
    assert model(list(expected)) == pytest.approx(list(expected.values()), abs=0.001)


@pytest.mark.real_model
def test_text_past_the_first_window_moves_the_embedding():
    opening = "The committee met again. " * 60
    suffixes = ["Volcanoes erupt lava. " * 40, "Bake the bread slowly. " * 40]
    vectors = OnnxEmbedder("all-MiniLM-L6-v2")([opening + suffix for suffix in suffixes])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1, 1])
    assert 1 - vectors[0] @ vectors[1] > 0.1
