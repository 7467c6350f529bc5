"""Case files as users write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import case_files
from bench.case_files import CaseError

LSTM = '[[case]]\nlayer = "lstm"\ninput = 8\nhidden = 4\nsteps = 3\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **overrides):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return case_files.load(str(tmp_path / "mine.toml"), overrides).cases

    return load


@pytest.mark.parametrize("name", case_files.set_names())
def test_every_shipped_set_loads(name):
    for case in case_files.load(name).cases:
        names = [entrant.name for entrant in case.entrants()]
        assert names[0] == "fastpose" and len(set(names)) == len(names)
        assert all(entrant.rival in names for entrant in case.entrants() if entrant.role != "ours")


def test_the_thesis_stack_has_its_known_operations():
    grid = case_files.load("grid").cases
    assert len(grid) == 20
    assert grid[0].flops() == 2 * 1000 * 2 * 512 * (1024 + 2 * 256 + 3 * 128) == grid[1].flops() // 3


def test_lists_sweep_and_top_level_keys_are_shared(load):
    cases = load(f'dtype = "float64"\n{LSTM}name = "mine"\nbatch = [1, 9]\n', device="cuda:1")
    assert [(case.name, case.mode) for case in cases] == [
        (f"mine, batch {batch}", mode) for batch in (1, 9) for mode in ("infer", "train")
    ]
    assert {(case.dtype, case.device) for case in cases} == {("float64", "cuda:1")}


def test_a_file_from_windows_gives_the_same_cases(load):
    text = f'{LSTM}name = "Größe"\n'
    assert load(text.replace("\n", "\r\n"), "utf-8-sig") == load(text)
    for encoding in "utf-16", "cp1252":
        with pytest.raises(CaseError, match="saved as UTF-8"):
            load(text, encoding)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"no cases: start each with a line \[\[case\]\]"),
        ("[case]\nlayer = 'LSTM'", "no cases"),
        ("[[case]]\nlayer = LSTM", "line 2"),
        ("[[case]]\ninput = 3", "case 1: layer must be one of LSTM, GRU.*missing"),
        ("[[case]]\nlayer = 'GRU'\ninput = 3", "GRU needs hidden, steps"),
        (LSTM + LSTM + "hidden_size = 4", "case 2: LSTM has no key 'hidden_size'. Did you mean hidden"),
        (LSTM + "batch = 0", "batch must be a whole number from 1"),
        (LSTM + "batch = true", "batch must be a whole number"),
        (LSTM + "batch = 1e99", "batch must be a whole number"),
        (LSTM + "batch = []", "batch is an empty list"),
        (LSTM + "bidirectional = 'no'", "true or false"),
        (LSTM + "dtype = 'fp16'", "dtype must be one of.*'float16'"),
        (LSTM + "device = 'gpu'", "device must be"),
        (LSTM + 'name = "a\\nb"', "one line of text"),
        (LSTM + "contenders = ['torch']", "no contender 'torch'.*'torch.nn'"),
        (LSTM.replace("lstm", "gru") + "peephole = true", "only an LSTM"),
        (f"{LSTM}name = 'a'\n{LSTM}name = 'a'\nbatch = 2", "case 2: an earlier case is also called 'a'"),
        (f"{LSTM}batch = {[1] * 200}\nlayers = {[1] * 200}", "at most 10,000 cases"),
    ],
    ids=lambda value: value[-24:],
)
def test_errors_name_the_file_and_the_cause(load, text, message):
    with pytest.raises(CaseError, match=f"mine.toml: .*{message}"):
        load(text)


def test_a_missing_file_lists_the_sets():
    with pytest.raises(CaseError, match=r"gird is neither a file nor one of the sets .*grid"):
        case_files.load("gird")


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_random_shapes_follow_the_seed_and_stay_in_range(seed):
    cases = case_files.load("random", seed=seed).cases
    assert (
        cases == case_files.load("random", seed=seed).cases != case_files.load("random", seed=seed + 1).cases
    )
    assert len(cases) == 40
    for case in cases:
        assert 32 <= min(case.input, case.hidden) <= max(case.input, case.hidden) <= 512
        assert 1 <= case.batch <= 64 and 10 <= case.steps <= 500
