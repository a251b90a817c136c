"""In random runs, each saved value ends up in its place, in a warning or in an error.

Every leaf holds a number of its own, and the generator knows whose it is.
"""

import dataclasses
import functools
import importlib.util
import random
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.helpers import assert_close, assert_same_bits
from tests.migrate.helpers import FORMS, like_orbax, through_orbax

pytestmark = pytest.mark.filterwarnings("ignore:A `watch` inside")

OLD, NEW = 0, 1
HIGH = 1e9
PARAMS = {
    "0": jnp.ones(2),
    "count": jnp.ones(2),
    "inner_state": {"history": jnp.ones(2), "step": [jnp.ones(2)]},
}
WORDS = ["0", "1", "step", "history", "count", "recent", "value", "mu"]
WORDS += ["inner_state", "opt_state", "model_state"]
OPTIMIZERS = [
    optax.adam(0.1),
    optax.adamw(optax.linear_schedule(0.1, 0.01, 8)),
    optax.sgd(0.1),
    optax.sgd(0.1, momentum=0.9),
    optax.scale_by_schedule(lambda step: 1 / (step + 1)),
]


def alternate(*values):
    def labels(tree):
        leaves, treedef = jax.tree.flatten(tree)
        return treedef.unflatten([values[i % 2] for i in range(len(leaves))])

    return labels


def scaled(tx):
    def factory(scale):
        return optax.chain(tx, optax.scale(scale))

    return optax.inject_hyperparams(factory)(optax.linear_schedule(1.0, 0.5, 8))


# `part(label)` gives an optimizer, for the weights of that label if there is one.
WRAPPERS = [
    lambda part: optax.chain(part(), part()),
    lambda part: optax.named_chain(("trace", part()), ("inner_state", part())),
    lambda part: optax.MultiSteps(part(), 2).gradient_transformation(),
    lambda part: optax.masked(part(), alternate(True, False)),
    lambda part: optax.partition({0: part(0), 1: part(1)}, alternate(0, 1)),
    lambda part: scaled(part()),
]


class Kind(NamedTuple):
    """A clipper or guard that never acts, and other options that it may be given."""

    build: Any
    harmless: tuple = ({"stats": False}, {"stats": "leaves"})
    """Options between which all history can go on."""
    harmful: tuple = ()
    """Pairs of options between which some of it cannot."""
    extra: dict | None = None
    """Options that add to the history, which is lost again without them."""
    is_guard: bool = False


def first_leaf(tree):
    return alternate(True, False)(tree)


def second_leaf(tree):
    return alternate(False, True)(tree)


def rule(norm, history):
    return None, history + norm


WINDOWS = {"window": 4}, {"window": 6}
MASKS = tuple({"mask": mask, "stats": "leaves"} for mask in (first_leaf, second_leaf))
KINDS = [
    Kind(functools.partial(oc.clip_by_global_norm, optax.constant_schedule(HIGH))),
    Kind(functools.partial(oc.auto_clip, 100.0, window=4), harmful=(WINDOWS,)),
    Kind(functools.partial(oc.zclip, max_norm=None), harmful=(MASKS,)),
    Kind(functools.partial(oc.adagc, max_norm=None), harmful=(MASKS,)),
    Kind(
        functools.partial(oc.clip_by_rule, rule, 0.0),
        harmful=(({}, {"per_leaf": True}),),
    ),
    Kind(
        functools.partial(oc.watch, window=4, keep=2),
        harmless=({"weights": True}, {"weights": "norms"}),
        harmful=(WINDOWS, ({"mask": first_leaf}, {"mask": second_leaf})),
        extra={"loss_name": "value"},
    ),
    Kind(
        functools.partial(oc.skip_bad_steps, num_stds=None, window=4),
        harmless=({"stats": False}, {"stats": "details"}),
        harmful=(WINDOWS, MASKS),
        is_guard=True,
    ),
]
# These have no name, so a run gets at most one of each.
NAMELESS = [
    Kind(lambda name: optax.clip(HIGH), ()),
    Kind(lambda name: optax.inject_hyperparams(optax.clip)(HIGH), ()),
    Kind(lambda tx, name: optax.apply_if_finite(tx, 3), (), is_guard=True),
]


@dataclasses.dataclass
class Plan:
    """A clipper or guard, with its slot and options in the old run and the new."""

    kind: Kind
    fate: str
    slots: list
    options: list


def draw_plans(rng, slots, fates):
    kinds = rng.choices(KINDS, k=rng.randint(1, 5))
    kinds += rng.sample(NAMELESS, rng.randint(0, 2))
    for number, kind in enumerate(kinds):
        # Of several of one kind, no state could show which has lost its name.
        is_alone = kinds.count(kind) == 1
        harmless = [{}, *(x for x in kind.harmless if is_alone or x.get("stats", 1))]
        fate, places = rng.choice(fates), [rng.choice(slots)] * 2
        options = [rng.choice(harmless), rng.choice(harmless)]
        if fate == "harmed" and kind.harmful:
            options = rng.sample(rng.choice(kind.harmful), 2)
        elif fate == "moved":
            places[NEW] = rng.choice(slots)
        elif fate in ("added", "removed"):
            places[OLD if fate == "added" else NEW] = None
        elif fate == "same":
            options[NEW] = options[OLD]
        else:
            fate = "kept"
        if kind.extra and rng.random() < 0.7:
            sides = [(OLD, NEW), (NEW,), (OLD,)][: 1 if fate == "same" else 3]
            for side in (having := rng.choice(sides)):
                options[side] = options[side] | kind.extra
            fate = "harmed" if (fate, having) == ("kept", (OLD,)) else fate
        name = "twin" if fate == "same" and not kind.is_guard else f"name{number}"
        yield Plan(kind, fate, places, [x | {"name": name} for x in options])


class Slot(NamedTuple):
    """A place for clippers, and whose gradients pass there."""

    number: tuple
    weights: tuple


def draw_optimizer(seed, side, plans, tag, depth, weights=(), slots=None):
    """The optimizer of `seed`, with the `plans` of one side in its slots."""
    rng = random.Random(seed)

    def part(depth, number, weights):
        counter = iter(range(2))

        def inner(*label):
            here = (*number, next(counter))
            owner = (*weights, *((number, x) for x in label))
            return part(rng.randrange(depth), here, owner)

        tx = rng.choice(WRAPPERS)(inner) if depth else rng.choice(OPTIMIZERS)
        links, guards = [tag(tx, number)], []
        for end in ("before", "after"):
            slot = Slot((*number, end), weights)
            if slots is not None:
                slots.append(slot)
            for index, plan in enumerate(plans):
                build = functools.partial(plan.kind.build, **plan.options[side])
                if plan.slots[side] == slot and plan.kind.is_guard:
                    guards.append((build, index))
                elif plan.slots[side] == slot:
                    links.insert(-1 if end == "before" else 99, tag(build(), index))
        tx = optax.chain(*links) if len(links) > 1 else links[0]
        for build, index in guards:
            tx = tag(build(tx), index)
        return tx

    return part(depth, (seed,), weights)


@dataclasses.dataclass(frozen=True)
class Hole:
    """Where an optimizer's state goes in the user's tree."""

    index: int


def draw_tree(rng, depth, holes=()):
    """A tree of the user's, with awkward keys."""
    if not depth:
        leaves = [np.int32(0), np.zeros(2, "f"), np.zeros(2, "f"), None]
        return holes[0] if holes else rng.choice(leaves)
    members = [draw_tree(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))]
    members += [draw_tree(rng, rng.randrange(depth), [hole]) for hole in holes]
    rng.shuffle(members)
    # Two states in one tuple could be one chain.
    form = rng.choice(["words", "numbers", list] + [tuple] * (len(holes) < 2))
    if form in (list, tuple):
        return form(members)
    keys = rng.sample(WORDS if form == "words" else range(6), len(members))
    return dict(zip(keys, members, strict=True))


def spell(path):
    return jax.tree_util.keystr(path, simple=True, separator="/")


def number_of(leaf):
    return int(np.ravel(leaf)[0])


class Case:
    """An old state and a new one. `owners` says whose each number is."""

    def __init__(self, seed, fates):
        rng = random.Random(seed)
        self.owners = {}
        count, depth = rng.choice([1, 1, 2]), rng.randint(0, 3)
        self.tree = draw_tree(
            rng, rng.randint(count - 1, 3), [*map(Hole, range(count))]
        )

        def optimizers(side, plans, tag, slots=None):
            return [
                draw_optimizer(2 * seed + i, side, plans, tag, depth, (i,), slots)
                for i in range(count)
            ]

        optimizers(OLD, [], lambda tx, _: tx, slots := [])
        self.plans = list(draw_plans(rng, slots, fates))
        self.states = [
            [tx.init(PARAMS) for tx in optimizers(side, self.plans, self.tagger(side))]
            for side in (OLD, NEW)
        ]

    def numbered(self, tree, side, owner):
        def number(path, leaf):
            if isinstance(leaf, np.ndarray) and owner != "user":  # An inner state's.
                return leaf
            if isinstance(leaf, Hole):
                return leaf
            if leaf.dtype == bool:
                return np.array(side == NEW)
            number = len(self.owners) + 2
            self.owners[number] = side, owner, spell(path)
            return np.full(leaf.shape, number, leaf.dtype)

        return jax.tree.map_with_path(number, tree)

    def tagger(self, side):
        return lambda tx, owner: optax.GradientTransformationExtraArgs(
            lambda params: self.numbered(tx.init(params), side, owner), tx.update
        )

    def whole(self, side, tree, wrap=lambda state: state):
        return jax.tree.map(
            lambda x: wrap(self.states[side][x.index]) if isinstance(x, Hole) else x,
            self.numbered(tree, side, "user"),
        )

    def numbers(self, tree):
        """The path and shape of each number in `tree`. Booleans have none."""
        leaves = jax.tree.leaves_with_path(tree)
        numeric = [(path, x) for path, x in leaves if x.size and x.dtype != bool]
        return {number_of(x): (spell(path), x.shape) for path, x in numeric}


def check(case, saved, fresh, stored):
    """Migrates, accounts for each number, and returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = oc.migrate(stored, fresh)
    assert len(caught) <= 1
    notes = [line for each in caught for line in str(each.message).splitlines()[1:]]
    assert jax.tree.structure(result) == jax.tree.structure(fresh)

    olds, news = case.numbers(saved), case.numbers(fresh)
    places = {case.owners[number][1:]: place for number, place in news.items()}
    arrived = case.numbers(result)
    for number, (path, _) in arrived.items():
        assert places[case.owners[number][1:]][0] == path, "It went to another owner."

    for number, (path, shape) in olds.items():
        _, owner, keys = case.owners[number]
        plan = case.plans[owner] if isinstance(owner, int) else None
        if plan is None:
            assert number in arrived, path
            continue
        if plan.fate == "removed":
            continue
        is_metric = keys.startswith("clip_metrics")
        if is_metric and places.get((owner, keys), ("", None))[1] != shape:
            continue
        if plan.slots[OLD].weights != plan.slots[NEW].weights:
            assert number not in arrived, f"{path} is about other weights."
        if number not in arrived:
            is_history = keys.startswith("history")
            assert plan.fate == "moved" or (plan.fate == "harmed" and is_history), path
            assert any(names(note, path, keys) for note in notes), path

    for owner, plan in enumerate(case.plans):
        own = {
            n: (side, keys) for n, (side, x, keys) in case.owners.items() if x == owner
        }
        sides = {side for side, keys in own.values() if "leaf_norm/" in keys}
        # A mask that is left with no leaf shows nothing.
        if plan.fate == "harmed" and (
            "mask" not in plan.options[OLD] or len(sides) == 2
        ):
            history = {n for n in olds.keys() & own if own[n][1].startswith("history")}
            assert history - arrived.keys(), "A history that cannot go on did."
    if all(plan.fate not in ("moved", "harmed") for plan in case.plans):
        assert not notes


def names(note, path, keys):
    """Whether `note` names the leaf at `path`, which is at `keys` in its own state."""
    state = path.removesuffix("/value").removesuffix(keys).rstrip("/") or "the root"
    if f"It may continue {state}," in note:
        return True
    lost = note.partition(f" at {state} loses ")[2].partition(":")[0]
    return bool(lost) and keys.startswith(tuple(lost.split(", ")))


FATES = ["same", "kept", "harmed", "moved", "added", "removed"]
SEEDS = [*range(20), *(pytest.param(i, marks=pytest.mark.slow) for i in range(20, 80))]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_value_is_carried_over_or_named(seed):
    case = Case(seed, FATES if seed % 4 else ["same"])
    saved, fresh = (case.whole(side, case.tree) for side in (OLD, NEW))
    for form in forms():
        check(case, saved, fresh, form(saved))

    for path, tree in changes(random.Random(seed), case.tree):
        changed = case.whole(NEW, tree)
        for form in forms():
            with pytest.raises(ValueError, match=f"(?s)same optimizer.*({path}|more)"):
                oc.migrate(form(saved), changed)


def forms():
    has_flax = importlib.util.find_spec("flax")
    return [form for name, form in FORMS.items() if has_flax or name != "flax"]


def changes(rng, tree):
    """The user's tree with one leaf reshaped, dropped or renamed, and that leaf."""
    paths = [p for p, x in jax.tree.leaves_with_path(tree) if not isinstance(x, Hole)]
    if not paths:
        return
    path = rng.choice(paths)
    name = spell(path).removesuffix("/value")
    for other in (np.zeros(3, "f"), None):
        yield (
            name,
            jax.tree.map_with_path(
                lambda p, x, other=other: other if p == path else x, tree
            ),
        )

    def renamed(node, keys):
        key = keys[0].key if isinstance(node, dict) else keys[0].idx
        if keys[1:] and (isinstance(node, tuple) or rng.random() < 0.7):
            inner = renamed(node[key], keys[1:])
            if isinstance(node, dict):
                return node | {key: inner}
            return type(node)([*node[:key], inner, *node[key + 1 :]])
        if isinstance(node, dict):
            new = key + (6 if isinstance(key, int) else "1")
            return {new if k == key else k: x for k, x in node.items()}
        return [*node[:key], None, *node[key:]]

    yield "", renamed(tree, path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 112))
def test_the_same_holds_for_what_nnx_leaves_of_a_state(seed):
    nnx = pytest.importorskip("flax.nnx")

    def in_nnx(state):
        tx = optax.GradientTransformation(lambda _: state, None)
        optimizer = nnx.Optimizer(nnx.Module(), tx, wrt=nnx.Param)
        optimizer.step = None
        return optimizer

    case = Case(seed, FATES if seed % 4 else ["same"])
    saved = case.whole(OLD, case.tree, lambda state: nnx.state(in_nnx(state)))
    for wrap in (in_nnx, lambda state: nnx.state(in_nnx(state))):
        check(case, saved, case.whole(NEW, case.tree, wrap), saved)


def test_the_stand_in_for_orbax_is_true_to_it(tmp_path):
    cases = [Case(seed, FATES) for seed in range(3)]
    saved = [case.whole(OLD, case.tree) for case in cases]
    assert_same_bits(like_orbax(saved), through_orbax(saved, tmp_path))


def run(update, state, steps):
    updates = []
    for step in steps:
        rng = np.random.default_rng(step)
        grads = jax.tree.map(lambda _, rng=rng: rng.random(2, np.float32), PARAMS)
        result, state = update(grads, state, PARAMS)
        updates.append(result)
    return updates, state


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_run_goes_on_as_if_unbroken(seed, tmp_path):
    def draw(side, plans, slots=None):
        return draw_optimizer(seed, side, plans, lambda tx, _: tx, 1, (), slots)

    draw(OLD, [], slots := [])
    plans = list(draw_plans(random.Random(seed), slots, ["kept", "added", "removed"]))
    for plan in plans:  # `MultiSteps` would not hand the loss on.
        for options in plan.options:
            options.pop("loss_name", None)
    old, new = draw(OLD, plans), draw(NEW, plans)
    old_update = jax.jit(old.update)
    _, state = run(old_update, old.init(PARAMS), range(3))
    unbroken, _ = run(old_update, state, range(3, 7))
    migrated = oc.migrate(through_orbax(state, tmp_path), lambda: new.init(PARAMS))
    # As NumPy arrays, all steps share one compilation.
    resumed, _ = run(jax.jit(new.update), jax.device_get(migrated), range(3, 7))
    # Two programs may round differently.
    assert_close(resumed, jax.tree.leaves(unbroken), rtol=1e-5)
