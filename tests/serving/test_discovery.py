"""Which Ray `apply` and `status` join."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from deployments.protocol.errors import Unavailable
from deployments.serving.discovery import find_ray


@pytest.fixture
def rays(monkeypatch):
    """Takes the head's address and the temporary directory of each raylet that should seem to run."""
    monkeypatch.setenv("RAY_TMPDIR", "/ours")

    def show(*raylets):
        commands = [["raylet", f"--gcs-address={address}", f"--temp_dir={folder}/ray"] for address, folder in raylets]
        processes = [SimpleNamespace(info={"name": "raylet", "cmdline": each}) for each in [*commands, None]]
        monkeypatch.setattr(psutil, "process_iter", lambda _: processes)

    return show


@pytest.fixture
def head():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_the_only_ray_is_found_and_known_to_be_on_loopback(rays, head):
    rays((head, "/elsewhere"), (head, "/elsewhere"))
    assert find_ray(None) == find_ray("auto") == find_ray(head) == (head, True)


def test_a_ray_on_every_interface_is_joined_as_usual(rays, head):
    rays((head.replace("127.0.0.1", "head.example"), "/ours"))
    assert find_ray(head) == (head, False)


def test_of_several_none_is_guessed(rays, head):
    rays(("127.0.0.1:1", "/ours"), (head, "/ours"))
    with pytest.raises(Unavailable, match=f"several Ray clusters .* 127.0.0.1:1, {head}"):
        find_ray(None)
    rays(("127.0.0.1:1", "/elsewhere"), (head, "/ours"))
    assert find_ray(None) == (head, True)


@pytest.mark.parametrize(
    ("address", "message"),
    [(None, "no server runs"), ("http://127.0.0.1:8265", "not the HOST:PORT"), ("head", "not the HOST:PORT")],
)
def test_no_ray_to_join(rays, address, message):
    rays()
    with pytest.raises(Unavailable, match=message):
        find_ray(address)


def test_an_address_that_does_not_answer(rays):
    rays()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match=r"cannot reach Ray at .*refused"):
            find_ray(f"127.0.0.1:{closed.getsockname()[1]}")
