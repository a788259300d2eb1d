import pytest

from inference.engine.loading import load_llm, load_tokenizer


@pytest.fixture
def llm(model):
    """The model that the test's first `model` mark asks for, loaded.

    Tests compare tokens exactly, and even in float32 the shape of a batch can tip a near tie.
    """
    return load_llm(model.path, dtype="float64")


@pytest.fixture
def tokenizer(model):
    return load_tokenizer(model.path)


@pytest.fixture
def prompts(tokenizer):
    """Their lengths differ, so that a batch of them needs padding."""
    texts = [
        "The capital of France is",
        "Once upon a time, in a small village by the sea, there lived",
        "def add(a, b):\n    return a + b\n\ndef subtract(a, b):",
        "The results of the study show that",
    ]
    return [tokenizer.encode(text) for text in texts]
