"""Which changes replace a model's replicas, and what is said of them beforehand."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from deployments.config import parse_settings
from deployments.loading import stamps
from deployments.planning.changes import list_changes
from deployments.planning.gpus import Location
from deployments.planning.machine import Node
from deployments.planning.release import Deployed, Release, plan_release
from deployments.protocol.errors import LoadFailed
from deployments.serving.nodes import away_from_gpus

LAPTOP = [Node(2, id="head", head=True)]
ONE_CARD = [Node(2, id="head", head=True), Node(8, 1, id="gpu")]
TWO_CARDS = [Node(8, 2, id="gpu")]


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """`commit` is where every branch points, or None in an outage. `cached` is what this node has downloaded."""
    hub = SimpleNamespace(commit="a" * 40, cached=None)

    def snapshot(source, revision, patterns):
        if not (commit := hub.commit or hub.cached):
            raise LoadFailed("the Hub cannot be reached")
        return tmp_path / commit

    monkeypatch.setattr(stamps, "snapshot", snapshot)
    monkeypatch.setattr(stamps, "is_offline_mode", lambda: False)
    monkeypatch.setattr(stamps, "_hub_answers", lambda *_: hub.commit is not None)
    return hub


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors", "handler.py"):
        (folder / name).write_text("{}")
    return folder


def release(models, after=None, nodes=LAPTOP, entry=None, **args):
    models = {name: {"family": "causal", "source": "org/model"} | keys for name, keys in models.items()}
    settings = parse_settings({"models": models, **args})
    return plan_release(
        settings, nodes, after or Deployed(), lambda head: away_from_gpus(nodes, prefer_head=head), entry or {}
    )


def running(models, nodes=LAPTOP, cards="", **args):
    """One replica of each model on the last node, on the card that `cards` has at its index.

    The release has been through JSON, as in Serve's `user_config`.
    """
    planned = release(models, nodes=nodes, **args)
    stored = Release.model_validate(json.loads(json.dumps(planned.model_dump(mode="json"))))
    assert stored.models == planned.models
    return Deployed(
        stored,
        [(model, Location(nodes[-1].id, tuple(cards[i : i + 1]))) for i, model in enumerate(stored.models.values())],
    )


def changes(deployed, models, nodes=LAPTOP, **args):
    listed = list_changes(deployed, release(models, deployed, nodes, **args))
    return {each.name: f"{each.action} {each.detail}".strip() for each in listed if each.action != "keep"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, None),
        ({"max_batch": 8}, "roll max_batch"),
        ({"source": "org/other"}, "roll source"),
        ({"tokenizer": "org/other"}, "roll tokenizer"),
        ({"cpus": 1}, "roll cpus, from 0.1 CPU to 1 CPU"),
        ({"defaults": {"top_k": 5}, "compat": {"strip": True}}, "update defaults, compat"),
        ({"autoscaling": {"max_replicas": 3}}, "update autoscaling (1 to 3 replicas)"),
    ],
)
def test_a_change_touches_only_its_model(keys, expected):
    found = changes(running({"a": {}, "b": {}}), {"a": {}, "b": keys})
    assert found == ({"b": expected} if expected else {})


def test_an_edit_of_the_chat_template_rolls_its_model(tmp_path):
    (file := tmp_path / "chat.jinja").write_text("{{ 1 }}")
    models = {"a": {"chat_template": str(file)}, "b": {}}
    deployed = running(models)
    file.touch()
    assert changes(deployed, models) == {}
    file.write_text("{{ 2 }}")
    assert changes(deployed, models) == {"a": "roll new files"}


def test_limits_and_the_label_replace_nothing():
    assert changes(running({"a": {}}), {"a": {}}, limits={"n": 2}, release="2") == {"(all)": "update limits"}


def test_the_image_pool_comes_and_goes_with_vision_models():
    both = {"a": {}, "eyes": {"family": "vision"}}
    assert changes(running({"a": {}}), both) == {"eyes": "start org/model", "images": "start"}
    assert changes(running(both), {"a": {}}) == {"eyes": "stop", "images": "stop"}


def test_a_moved_branch_is_a_new_version_and_replicas_load_that_very_commit(hub):
    deployed = running({"a": {}})
    assert deployed.release.models["a"].settings.revision == "a" * 40
    hub.commit = "b" * 40
    assert changes(deployed, {"a": {}}) == {"a": "roll commit aaaaaaa to bbbbbbb"}


@pytest.mark.parametrize("cached", [None, "0" * 40])
def test_an_outage_of_the_hub_replaces_nothing(hub, cached):
    deployed = running({"a": {}})
    hub.commit, hub.cached = None, cached
    assert changes(deployed, {"a": {}}) == {}


@pytest.mark.parametrize(
    ("family", "file", "rolls"),
    [
        ("causal", "model.safetensors", True),
        ("causal", "chat_template.jinja", True),
        ("causal", "README.md", False),
        ("causal", "trainer_state.json", False),
        ("causal", "checkpoint-500/model.safetensors", False),
        ("handler", "data/labels.csv", True),
        ("handler", "__pycache__/handler.pyc", False),
        ("handler", ".git/index", False),
    ],
)
def test_new_files_in_a_folder(folder, family, file, rolls):
    models = {"a": {"family": family, "source": str(folder)}}
    deployed = running(models)
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text("other content")
    assert changes(deployed, models) == ({"a": "roll new files"} if rolls else {})


def test_an_embedding_model_rolls_with_its_pooling_and_not_with_auto_truncate(folder):
    (folder / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    (folder / "1_Pooling").mkdir()
    deployed = running({"a": (model := {"family": "embedding", "source": str(folder)})})
    assert release({"a": model | {"auto_truncate": True}}, deployed).models == deployed.release.models
    (folder / "1_Pooling/config.json").write_text("{}")
    assert changes(deployed, {"a": model}) == {"a": "roll new files"}


def test_an_adapter_follows_its_base(folder, hub):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    deployed = running(models := {"a": {"source": str(folder)}})
    hub.commit = "b" * 40
    assert changes(deployed, models) == {"a": "roll new files"}


def test_a_failed_version_is_tried_again_and_a_rollback_keeps_the_old_replicas():
    good = running({"a": {}})
    failed = replace(good, release=release(bad := {"a": {"max_batch": 8}}, good), failed=frozenset("a"))
    assert changes(failed, bad) == {"a": "retry this version has failed to load"}
    assert changes(failed, {"a": {}}) == {}


def test_running_models_keep_their_share_of_cpus():
    many = {f"m{number}": {} for number in range(30)}
    found = changes(running({"a": {}}), {"a": {}} | many)
    assert found.keys() == many.keys()
    assert sum(model.placement.cpus for model in release({"a": {}} | many, running({"a": {}})).models.values()) <= 2


def test_running_models_keep_their_share_of_a_card_unless_a_newcomer_needs_it():
    two = running({"a": {}, "b": {}}, ONE_CARD)
    assert changes(two, {"a": {}}, ONE_CARD) == {"a": "update autoscaling (1 to 2 replicas)", "b": "stop"}
    found = changes(running({"a": {}}, ONE_CARD), {"a": {}, "b": {}}, ONE_CARD)
    assert found["a"] == "roll from 0.1 CPU and 1 GPU to 0.1 CPU and 0.5 GPU"


def test_a_node_that_joins_replaces_nothing():
    models = {"a": {"gpus": 0}, "eyes": {"family": "vision", "autoscaling": {"max_replicas": 1}}}
    found = changes(running(models, ONE_CARD), models, [*ONE_CARD, Node(8, 1, id="another")])
    assert found == {}


@pytest.mark.parametrize(
    ("gpus", "others", "surge"),
    [(0.5, {}, True), (1, {}, False), (0.5, {"b": {"gpus": 0.5}}, False), (0.25, {"b": {"gpus": 0.5}}, True)],
)
def test_a_new_replica_starts_first_only_where_it_has_room(gpus, others, surge):
    deployed = running({"a": {"gpus": gpus}}, ONE_CARD)
    planned = release({"a": {"gpus": gpus, "max_batch": 8}} | others, deployed, ONE_CARD)
    assert planned.models["a"].surge == surge
    assert any(warning.startswith("a: no node has room") for warning in planned.plan.warnings) != surge


def test_an_old_replica_is_not_stopped_for_one_that_no_node_could_hold():
    assert release({"a": {"gpus": 8}}, running({"a": {}}, ONE_CARD), ONE_CARD).models["a"].surge


@pytest.mark.parametrize("family", ["handler", "embedding", "classifier"])
def test_families_with_other_routes_never_answer_side_by_side(folder, family):
    planned = release({"a": {"family": family, "source": str(folder)}}, running({"a": {}}))
    assert not planned.models["a"].surge


@pytest.mark.parametrize(
    ("entry", "rolled"),
    [
        ({"runtime_env": {"env_vars": {"HF_TOKEN": "secret"}}}, "ab"),
        ({"deployments": [{"name": "b", "ray_actor_options": {"memory": 10**9}}]}, "b"),
        ({"runtime_env": {}, "deployments": [{"name": "b", "autoscaling_config": {"max_replicas": 2}}]}, ""),
    ],
)
def test_what_serve_itself_restarts_for_gets_the_check_for_room(entry, rolled):
    deployed = running(models := {"a": {}, "b": {}}, ONE_CARD)
    expected = dict.fromkeys(rolled, "roll Serve's runtime_env or actor options")
    assert changes(deployed, models, ONE_CARD, entry=entry) == expected
    planned = release(models, deployed, ONE_CARD, entry)
    assert [name for name, model in planned.models.items() if not model.surge] == list(rolled)
    assert "secret" not in planned.model_dump_json()


@pytest.mark.parametrize(
    ("models", "node"),
    [
        ({"a": {}, "b": {"autoscaling": {"min_replicas": 0}}}, Node(8, 1)),
        ({"a": {}, "b": {"cpus": 8, "autoscaling": {"min_replicas": 0}}}, Node(8)),
        ({"a": {}}, Node(8)),
    ],
    ids=["share of a card", "nominal CPUs", "one to a node"],
)
def test_a_node_that_is_away_replaces_nothing(models, node):
    both = [replace(node, id="away"), replace(node, id="here")]
    found = changes(running(models, both), models, both[1:], limits={"n": 2})
    assert all(change.startswith("update") for change in found.values()), found


def test_more_replicas_of_one_model_replace_nothing_while_they_fit():
    found = changes(running({"a": {}, "b": {}}), {"a": {"autoscaling": {"max_replicas": 20}}, "b": {}})
    assert found == {"a": "update autoscaling (1 to 20 replicas)"}
    nodes = [Node(8, id=name) for name in "xyz"]
    found = [changes(running({"a": {}}, nodes), {"a": {"autoscaling": {"max_replicas": n}}}, nodes) for n in (2, 4)]
    assert found == [{"a": "update autoscaling (1 to 2 replicas)"}, {"a": "roll several replicas to a node"}]


@pytest.mark.parametrize(("cards", "share"), [("33", 1), ("35", 0.5)])
def test_a_newcomer_is_planned_around_the_cards_that_are_really_in_use(cards, share):
    deployed = running(halves := {"a": {"gpus": 0.5}, "b": {"gpus": 0.5}}, TWO_CARDS, cards)
    planned = release(halves | {"c": {}}, deployed, TWO_CARDS).plan
    assert (planned.models["c"].gpus, planned.warnings) == (share, ())
    warnings = release(halves | {"c": {"gpus": 1}}, deployed, TWO_CARDS).plan.warnings
    assert [warning[:25] for warning in warnings] == ([] if share == 1 else ["c: the GPUs have no room "])


@pytest.mark.parametrize(("same", "growing"), ["ab", "ba"])
def test_a_model_that_grows_takes_the_spare_room_whatever_its_name(same, growing):
    deployed = running({same: {"gpus": 0.3333}, growing: {"gpus": 0.125}}, ONE_CARD)
    planned = release({same: {"gpus": 0.3333, "max_batch": 8}, growing: {"gpus": 0.5}}, deployed, ONE_CARD)
    assert (planned.models[same].surge, planned.models[growing].surge) == (False, True)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"a": "org/a"}, {"a": "add adapter of m: org/a"}),
        ({"a": "org/a"}, {"a": "org/a"}, {}),
        ({"a": "org/a"}, {"a": "org/b"}, {"a": "update adapter of m: source"}),
        ({"a": "org/a"}, {}, {"a": "remove adapter of m"}),
    ],
)
def test_adapters_come_and_go_and_their_model_stays(before, after, expected):
    deployed = running({"m": {"adapters": before}})
    assert changes(deployed, {"m": {"adapters": after}}) == expected
    assert set(release({"m": {"adapters": after}}, deployed).models["m"].adapters) == set(after)


def test_an_adapter_moves_to_another_model_and_the_size_of_their_cache_rolls_it():
    deployed = running({"m": {"adapters": {"a": "org/a"}}, "n": {}})
    assert changes(deployed, {"m": {"adapter_cache_mb": 64}, "n": {"adapters": {"a": "org/a"}}}) == {
        "m": "roll adapter_cache_mb",
        "a": "update adapter of n: moved from m",
    }


def test_new_files_and_a_new_commit_change_an_adapter_and_an_outage_does_not(hub, folder, tmp_path):
    (local := tmp_path / "adapter").mkdir()
    (local / "adapter_model.safetensors").write_text("old")
    models = {"m": {"source": str(folder), "adapters": {"local": str(local), "far": "org/far"}}}
    deployed = running(models)
    assert [adapter.revision for adapter in deployed.release.adapters.values()] == [None, "a" * 40]

    hub.commit, hub.cached = None, "0" * 40
    assert release(models, deployed).adapters == deployed.release.adapters
    hub.commit = "b" * 40
    (local / "adapter_model.safetensors").write_text("retrained")
    assert changes(deployed, models) == {
        "local": "update adapter of m: new files",
        "far": "update adapter of m: commit aaaaaaa to bbbbbbb",
    }


def test_a_missing_adapter_is_only_a_warning(hub, folder):
    hub.commit = None
    planned = release({"m": {"source": str(folder), "adapters": {"lost": "org/lost"}}})
    assert planned.adapters["lost"].revision is None
    assert [warning.partition(";")[0] for warning in planned.plan.warnings] == [
        "lost: the adapter org/lost is not found from here"
    ]


def test_many_adapters_are_looked_up_at_once(folder, monkeypatch, tmp_path):
    together = threading.Barrier(25, timeout=60)

    def snapshot(source, revision, patterns):
        together.wait()
        return tmp_path / source

    monkeypatch.setattr(stamps, "snapshot", snapshot)
    planned = release({"m": {"source": str(folder), "adapters": {f"a{n}": f"org/{n}" for n in range(100)}}})
    assert [adapter.stamp for adapter in planned.adapters.values()] == [str(n) for n in range(100)]


@pytest.mark.parametrize("choice", ["/model-Q4_0.gguf", ":Q4_0"])
def test_only_the_chosen_gguf_file_rolls_its_model(tmp_path, choice):
    for name in ("model-Q4_0.gguf", "model-Q8_0.gguf"):
        (tmp_path / name).write_text("old")
    models = {"m": {"source": f"{tmp_path}{choice}"}}
    deployed = running(models)
    (tmp_path / "model-Q8_0.gguf").write_text("newer")
    assert changes(deployed, models) == {}
    (tmp_path / "model-Q4_0.gguf").write_text("newer")
    assert changes(deployed, models) == {"m": "roll new files"}


@pytest.mark.parametrize(("count", "surge"), [(3, False), (4, True)])
def test_a_group_of_ranks_surges_only_if_a_whole_second_group_fits(count, surge):
    nodes, keys = [Node(8, 1, id=f"node{index}") for index in range(count)], {"tensor_parallel": 2}
    last = release({"a": keys}, nodes=nodes)
    ranks = tuple(Location(node.id, ("0",)) for node in nodes[:2])
    deployed = Deployed(last, [(last.models["a"], Location("node0", ranks=ranks))])
    assert changes(deployed, {"a": keys}, nodes) == {}
    new = release({"a": keys | {"max_batch": 8}}, deployed, nodes)
    assert (new.models["a"].surge, not new.plan.warnings) == (surge, surge)
    assert new.models["a"].placement.max_replicas == count // 2
    assert changes(deployed, {"a": {"tensor_parallel": 3}}, nodes)["a"].startswith("roll tensor_parallel, from")
    assert changes(deployed, {"a": keys | {"cpus": 1}}, nodes)["a"].startswith("roll cpus")


def test_ranks_that_must_share_a_node_find_no_room_on_single_cards():
    singles, keys = [Node(8, 1, id=f"node{index}") for index in range(2)], {"tensor_parallel": 2}
    nodes, entry = [*singles, *TWO_CARDS], {"deployments": [{"name": "a", "placement_group_strategy": "STRICT_PACK"}]}
    last = release({"a": keys}, nodes=nodes, entry=entry)
    ranks = tuple(Location("gpu", (card,)) for card in "01")
    deployed = Deployed(last, [(last.models["a"], Location("gpu", ranks=ranks))])
    assert last.models["a"].placement.max_replicas == 1
    assert not release({"a": keys | {"max_batch": 8}}, deployed, nodes, entry).models["a"].surge
    assert "a: no node has 0.1 CPU and 2 GPU for 2 ranks" in release({"a": keys}, None, singles, entry).plan.warnings[0]
