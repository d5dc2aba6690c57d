import subprocess
import sys

import pytest
from ray.serve.config import AutoscalingConfig

from deployments.config import parse_settings
from deployments.planning import machine
from deployments.planning.gpus import check_share
from deployments.planning.machine import Node, usable_cores
from deployments.planning.plan import plan


def planned(nodes, *models, **args):
    models = {f"m{index}": {"family": "causal", "source": "org/model"} | keys for index, keys in enumerate(models)}
    return plan(parse_settings({"models": models, **args}), nodes)


def each(result, field):
    return [getattr(placement, field) for placement in result.models.values()]


@pytest.mark.parametrize("count", [1, 6, 50])
@pytest.mark.parametrize("cores", [2, 16])
def test_any_number_of_models_fit_on_a_laptop_once_each(count, cores):
    result = planned([Node(cores)], *[{"family": "vision", "gpus": 1, "accelerator_type": "L4"}] * count)
    assert (result.device, result.warnings) == ("cpu", ())
    assert round(sum(each(result, "cpus")), 4) + result.images.cpus + result.ingress.cpus <= cores
    assert set(each(result, "max_replicas")) == {1}
    assert set(each(result, "gpus")) == {0}


def test_stated_cpus_leave_the_others_room_to_start():
    assert each(planned([Node(2)], {"cpus": 2}, {}), "cpus") == [2, 0]


def test_there_is_an_image_pool_only_for_vision_models():
    assert planned([Node(2)], {}).images is None


@pytest.mark.parametrize(
    ("nodes", "stated", "shares", "most"),
    [
        ([Node(2, 1)], [None] * 6, [0.1666] * 6, [1] * 6),
        ([Node(8, 4)], [None, None], [1, 1], [3, 3]),
        ([Node(2, 1), Node(2, 1)], [None] * 3, [0.5] * 3, [2] * 3),  # 2/3 each would leave one model no card
        ([Node(2, 1)], [0.5, None, None], [0.5, 0.25, 0.25], [1] * 3),
        ([Node(8, 3), Node(8, 3)], [2], [2], [2]),  # the two odd cards are on different nodes
        ([Node(8, 1)], [0, None], [0, 1], [1, 1]),
    ],
)
def test_gpu_shares_and_room_to_grow(nodes, stated, shares, most):
    result = planned(nodes, *[{"gpus": gpus} for gpus in stated])
    assert (each(result, "gpus"), each(result, "max_replicas"), result.warnings) == (shares, most, ())


def test_shares_count_the_replicas_that_must_fit():
    result = planned([Node(8, 1)], {"autoscaling": {"min_replicas": 3}}, {})
    assert (each(result, "gpus"), each(result, "max_replicas")) == ([0.25, 0.25], [3, 1])


def test_models_divide_the_cards_of_their_type():
    result = planned([Node(8, 1, "L4"), Node(8, 1, "H100")], {}, *[{"accelerator_type": "L4"}] * 2)
    assert each(result, "gpus") == [1, 0.5, 0.5]


def test_device_decides_whether_gpus_are_requested():
    assert each(planned([Node(8, 1)], {"gpus": 1}, device="cpu"), "gpus") == [0]
    result = planned([Node(0, head=True)], {}, device="cuda")
    assert result.warnings == ("m0: no node has 0.1 CPU and 1 GPU, so it cannot start until one joins",)


def test_what_cannot_be_placed_is_explained():
    assert "of type H100" in planned([Node(8, 1, "L4")], {"accelerator_type": "H100"}).warnings[0]
    assert planned([Node(8, 1)], {"gpus": 1}, {"gpus": 0.5}).warnings == (
        "m1: the GPUs have no room for all its replicas beside the other models",
    )


@pytest.mark.parametrize(("share", "advice"), [(0.18, "0.2 (1/5)"), (0.32, "0.3333 (1/3)"), (0.6, "1 or 0.5 (1/2)")])
def test_an_awkward_share_gets_advice(share, advice):
    assert advice in planned([Node(8, 1)], {"gpus": share}).warnings[0]


@pytest.mark.parametrize("share", [0.1, 0.125, 0.25, 0.33, 0.3333, 0.5, 1, 2])
def test_a_share_that_divides_a_card_gets_none(share):
    assert check_share(share) is None


def test_cpu_models_grow_onto_free_nodes_and_free_cores():
    nodes = [Node(0, head=True), Node(8), Node(8), Node(8)]
    result = planned(nodes, {}, {})
    assert (each(result, "max_replicas"), each(result, "one_per_node")) == ([2, 2], [True, True])
    assert each(planned(nodes, {"cpus": 4}), "max_replicas") == [6]


def test_stated_autoscaling_wins_over_defaults_that_follow_the_batch():
    result = planned([Node(2)], {"max_batch": 8, "autoscaling": {"min_replicas": 0, "max_replicas": 3}})
    scaling = AutoscalingConfig(**result.models["m0"].autoscaling)
    assert (scaling.min_replicas, scaling.max_replicas, scaling.target_ongoing_requests) == (0, 3, 6)
    assert not result.models["m0"].one_per_node


def test_the_ingress_and_the_pool_grow_with_the_cluster():
    result = planned([Node(32, 8)] * 2, {"family": "vision"})
    assert (result.ingress.max_replicas, result.images.max_replicas) == (4, 8)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_usable_cores_keep_to_a_containers_limit(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(32), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("deployments.planning.plan, deployments.config.file", {"ray", "torch"}),
        ("deployments.app", {"torch", "transformers"}),
    ],
)
def test_heavy_libraries_stay_out(modules, absent):
    script = f"import sys, {modules}; print(*sys.modules)"
    assert not absent & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize(
    ("nodes", "most"),
    [([Node(8, 8)], 2), ([Node(8, 3), Node(8, 3)], 1), ([Node(8, 1)] * 9, 2), ([Node(8, 3)] * 4, 3)],
)
def test_groups_of_ranks_are_counted_whole_and_may_span_nodes(nodes, most):
    result = planned(nodes, {"tensor_parallel": 4})
    assert (each(result, "max_replicas"), result.warnings) == ([most], ())
    assert result.models["m0"].bundles == [{"CPU": 0.025, "GPU": 1}] * 4
    assert result.models["m0"].actor_options == {"num_cpus": 0, "num_gpus": 0}


def test_other_models_share_the_cards_that_the_ranks_leave():
    assert each(planned([Node(8, 1)] * 3, {}, {"tensor_parallel": 2}, {}), "gpus") == [0.5, 2, 0.5]


def test_too_few_cards_for_a_group_are_named():
    nodes = [Node(8, 2, "L4"), Node(8, 2, "H100")]
    result = planned(nodes, {"tensor_parallel": 4, "accelerator_type": "H100"})
    lack = "the nodes together do not have 0.1 CPU and 4 GPU of type H100 for 4 ranks"
    assert result.warnings == (f"m0: {lack}, so it cannot start until more join",)
    assert result.models["m0"].bundles[3]["accelerator_type:H100"] > 0


def test_ranks_on_cpus_divide_the_stated_cpus_and_always_have_a_bundle():
    result = planned([Node(4), Node(4)], {"tensor_parallel": 2, "cpus": 8}, {"tensor_parallel": 3})
    assert each(result, "bundles") == [[{"CPU": 4}] * 2, [{"memory": 1}] * 3]
    assert (each(result, "max_replicas"), each(result, "one_per_node"), result.warnings) == ([1, 1], [False] * 2, ())
