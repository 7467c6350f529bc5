import re
import runpy

import pytest


@pytest.fixture
def numbers_from(pytestconfig, capsys, native):
    def run(example, label):
        runpy.run_path(str(pytestconfig.rootpath / "examples" / example), run_name="__main__")
        return [float(number) for number in re.findall(rf"{label} ([\d.]+)", capsys.readouterr().out)]

    return run


def test_the_swap_keeps_the_loss(numbers_from):
    stock, ours = numbers_from("swap_in_a_loop.py", "loss")
    assert ours == pytest.approx(stock, rel=1e-2)
    assert ours < 0.05


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_module_learns(numbers_from):
    assert numbers_from("swap_in_lightning.py", "accuracy")[0] > 0.93


def test_the_policy_remembers_its_cue(numbers_from):
    assert numbers_from("recurrent_policy.py", "reward per step")[0] > 0.9
