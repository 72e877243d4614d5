import pytest

from tests.models import tiny


@pytest.fixture
def saved(tmp_path):
    """Gives a variant's reference model, after saving it in `tmp_path`."""

    def save(variant, **options):
        model = tiny.reference(variant)
        model.save_pretrained(tmp_path, **options)
        return model

    return save


@pytest.fixture(params=["llama", "gpt2"])
def family(request):
    return request.param
