import re

import pytest

from examples import per_sample_gradients, pinn

# A compiled step that keeps running its Python warns.
pytestmark = pytest.mark.filterwarnings("error")


def last_number(capsys):
    return float(re.findall(r"[\d.]+", capsys.readouterr().out)[-1])


def test_clipped_noisy_gradients_train_a_classifier(capsys):
    per_sample_gradients.main(steps=20)
    assert last_number(capsys) > 90


def test_the_network_solves_poissons_equation(capsys):
    pinn.main(steps=100, points=32, width=16)
    assert last_number(capsys) < 0.03
