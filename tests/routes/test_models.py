import pytest

from pytest_batchgpu.routes.models import ModelName


@pytest.mark.parametrize(
    ("asked", "named", "could_be", "surely"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True, True),
        ("llama3", "llama3:latest", True, True),
        ("claude-3-5-haiku-latest", "claude-3-5-haiku-20241022", True, True),
        ("models/gemini-2.0-flash", "gemini-2.0-flash", True, True),
        ("smol", "/models/Smol.gguf", True, False),
        ("gpt-4o", "gpt-4o-mini", True, False),
        ("gpt-4", "gpt-4.1", True, False),
        ("gpt-4", "gpt-4o", False, False),
        ("m", "fallback-model", False, False),
        ("llama-3-8b-instruct", "llama-3-8b", False, False),
    ],
)
def test_names(asked, named, could_be, surely):
    model = ModelName(asked)
    assert (model.could_be(named), model.is_surely(named)) == (could_be, surely)


@pytest.mark.parametrize("model", [ModelName("m"), ModelName("nightly", is_a_deployment=True)])
def test_the_first_longer_name_is_the_only_one(model):
    replies = ["m-2027-01-01", "m-2027-02-01", "m-2027-01-01"]
    assert list(map(model.accepts, replies)) == [True, False, True]
