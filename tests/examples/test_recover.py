"""The loop of `examples/recover.py` rescues a run, wherever it is killed."""

import functools
import itertools
import json
import pathlib

import jax
import numpy as np
import optax
import pytest

import optax_clip as oc
from benchmarks.verdicts.rescue import SEEDS, InMemoryManager, Result, table
from examples import recover
from examples.recover import ACCUMULATE, EVERY

TX = oc.protect(optax.sgd(1.0), accumulate=ACCUMULATE)
FIRST = np.float32(0), TX.init(np.float32(0))


@functools.partial(jax.jit, static_argnums=0)
def advance(harm, state, step, batch, rate):
    """The only weight is the harm done so far, which adds to the loss."""

    def train_step(i, state):
        weight, opt_state = state
        weight += harm(step + i // ACCUMULATE, batch + i, rate)
        loss = 2 + weight + 0.02 * jax.random.normal(jax.random.key(batch + i))
        return weight, TX.update(loss / 4, opt_state, value=loss)[1]

    return jax.lax.fori_loop(0, EVERY * ACCUMULATE, train_step, state)


def bad_batch(step, batch, rate):
    return 8.0 * (batch == 330)


def high_rate(step, batch, rate):
    return 8.0 * (step == 165) * (rate > 0.05)


def hopeless(step, batch, rate):
    return 8.0 * (step == 165)


def train(manager, harm, updates=300):
    state = recover.train(manager, FIRST, functools.partial(advance, harm), updates)
    return state[0], json.loads((manager.directory / "rewinds.json").read_text())


@pytest.mark.parametrize(
    ("harm", "rates"), [(bad_batch, [1]), (high_rate, [1, 0.1, 0.01])]
)
def test_it_skips_the_data_and_lowers_the_rate_only_if_need_be(harm, rates, tmp_path):
    weight, rewinds = train(InMemoryManager(tmp_path), harm)
    assert weight == 0
    assert [x["rate"] for x in rewinds] == pytest.approx(rates)
    assert {x["to_step"] for x in rewinds} == {150}


@pytest.mark.slow
def test_it_gives_up_and_keeps_the_safe_checkpoint(tmp_path):
    manager = InMemoryManager(tmp_path)
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"(?s)Gave up after 5 rewinds.*Diverged"):
            train(manager, hopeless)
    assert max(manager.all_steps()) == 150


def doubtful_then_lost(step, batch, rate):
    return 0.7 * (batch == 330) + 1.2 * (batch == 1530)


@pytest.mark.slow
def test_the_safe_checkpoint_outlasts_a_long_doubt(tmp_path):
    assert not recover.is_kept(150, 750)
    weight, (rewind,) = train(InMemoryManager(tmp_path), doubtful_then_lost, 900)
    assert (weight, rewind["from_step"], rewind["to_step"]) == (0, 800, 150)


def slow_to_show(step, batch, rate):
    return 0.7 * (batch == 230) + 1.2 * (batch == 430)


@pytest.mark.slow
def test_it_may_be_killed_before_any_change_to_its_folder(tmp_path, monkeypatch):
    left = [np.inf]

    def mortal(function):
        def call(*args, **kwargs):
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(pathlib.Path, "replace", mortal(pathlib.Path.replace))
    expected = train(InMemoryManager(tmp_path), slow_to_show)
    for moment in itertools.count(1):
        (folder := tmp_path / str(moment)).mkdir()
        manager, left[0] = InMemoryManager(folder), moment
        manager.save, manager.delete = mortal(manager.save), mortal(manager.delete)
        try:
            train(manager, slow_to_show)
            break
        except KeyboardInterrupt:
            assert train(manager, slow_to_show) == expected
            assert not any(weight for weight, _ in manager.states.values())
    assert moment > 12


@pytest.mark.slow
def test_the_example_ends_sound_with_orbax(tmp_path, capsys):
    recover.main(tmp_path, 400)
    assert capsys.readouterr().out.count("Rewinding") == 1
    assert oc.report(tmp_path).status in ("healthy", "recovered")


def test_the_study_counts_a_run_that_gave_up_as_failed():
    assert set(SEEDS["tuning"]).isdisjoint(SEEDS["reported"])
    rewinds = [{"from_step": 400, "to_step": 300}] * 2
    results = [Result("NaN weights", x, np.nan, rewinds) for x in (0.05, 0.3, np.nan)]
    assert "| NaN weights | 3 | 3 | 0 | 3 | 1 | 1 | 1 | 200 | 200 |" in table(results)
