"""The file that `modelyard batch` writes, and what a second run makes of it."""

import fcntl
import json
from pathlib import Path

import pytest

from tests.cli import test_batch_support as support
from tests.cli.test_batch_support import chat_row, codes, outputs, refusal, results, write_rows

server = pytest.fixture(support.mock_server, name="server")
batch = pytest.fixture(support.batch_command, name="batch")

OUT = Path("out.jsonl")
MODEL = ("--model", "chat")


def test_results_end_up_in_the_inputs_order(batch, server):
    server.seconds = lambda body: 0.1 * (body["messages"][0]["content"] == "slow")
    write_rows("slow", "b", "c")
    assert batch(*MODEL).returncode == 0
    assert outputs() == ["SLOW", "B", "C"]
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(("kept", "sent"), [(0, "bc"), (3, "bc"), (60, "bc"), (-2, "bc"), (-1, "c")])
def test_a_second_run_does_what_a_torn_file_lacks(batch, server, kept, sent):
    write_rows(*map(chat_row, "abc"))
    batch()
    whole = OUT.read_bytes()
    first, second, _ = whole.splitlines(keepends=True)
    OUT.write_bytes(first + second[:kept])
    server.posts.clear()
    assert batch().returncode == 0
    assert sorted(server.prompts) == list(sent)
    assert OUT.read_bytes() == whole


def test_a_second_run_retries_only_the_failed_rows(batch, server):
    server.intercept = lambda _, body: refusal(500, "It broke.", "generation_failed") if "'b'" in str(body) else None
    write_rows(*"abc")
    done = batch(*MODEL)
    assert done.returncode == 1 and "Row 2: It broke." in done.stderr and "1 of 3 rows failed" in done.stderr
    assert codes() == [None, "generation_failed", None]
    assert results()[1]["response"]["status_code"] == 500
    server.intercept, server.posts = None, []
    assert batch(*MODEL).returncode == 0
    assert (server.prompts, outputs()) == (["b"], ["A", "B", "C"])
    assert batch(*MODEL).returncode == 0
    assert (server.prompts, outputs()) == (["b"], ["A", "B", "C"])


def test_rows_may_be_added_moved_and_repaired_between_runs(batch, server):
    write_rows({"prompt": "a", "note": "old"}, {"prompt": ""}, "b")
    batch(*MODEL)
    server.posts.clear()
    write_rows("new", "b", {"prompt": "repaired"}, {"prompt": "a", "note": "new"}, "b")
    assert batch(*MODEL).returncode == 0
    assert sorted(server.prompts) == ["b", "new", "repaired"]
    assert outputs() == ["NEW", "B", "REPAIRED", "A", "B"]
    assert (results()[3]["row"], results()[3]["input"]["note"]) == (4, "new")


@pytest.mark.parametrize(
    ("rows", "options", "sent"),
    [("ax", MODEL, 1), ("a", MODEL, 0), ("ab", ("--model", "t5"), 2), ("ab", (*MODEL, "--set", "seed=1"), 2)],
)
def test_results_of_other_requests_are_dropped_only_by_force(batch, server, rows, options, sent):
    write_rows(*"ab")
    batch(*MODEL)
    before, server.posts = OUT.read_bytes(), []
    write_rows(*rows)
    refused = batch(*options)
    assert refused.returncode == 1 and "match no row" in refused.stderr
    assert OUT.read_bytes() == before
    assert batch(*options, "--force").returncode == 0
    assert (outputs(), len(server.posts)) == (list(rows.upper()), sent)


OPENAI_RESULT = json.dumps({"id": "batch_req_1", "custom_id": "a", "response": {}, "error": None})


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("content", [b"my notes", b"\xff\x00\n", b'{"id": "mine"}', OPENAI_RESULT.encode() + b"\n"])
def test_a_file_that_is_not_our_output_is_never_touched(batch, server, output, content):
    write_rows("a")
    Path(output).write_bytes(content)
    done = batch(*MODEL, "--force", output=output)
    assert done.returncode == 1 and "left as it is" in done.stderr
    assert (Path(output).read_bytes(), server.posts, len(list(Path().iterdir()))) == (content, [], 2)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("in.jsonl", "is the input file"),
        ("link", "is the input file"),
        (".", "regular file"),
        ("-", "regular file"),
        ("nowhere/out.jsonl", "Cannot write nowhere/out.jsonl: No such file"),
        ("out.xlsx", "the results are JSONL"),
        ("out.csv", "for a file of prompts also CSV"),
    ],
)
def test_an_output_that_cannot_be_used(batch, server, output, message):
    write_rows(chat_row("a"))
    Path("link").symlink_to("in.jsonl")
    done = batch(output=output)
    assert done.returncode == 1 and message in done.stderr
    assert (results("in.jsonl"), server.posts) == ([chat_row("a")], [])


def test_two_runs_do_not_share_an_output(batch, server):
    write_rows("a")
    with OUT.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another `modelyard batch` is writing" in batch(*MODEL).stderr
    assert server.posts == []


def test_a_rewrite_keeps_a_link_and_its_files_mode(batch):
    write_rows("a")
    Path("real").touch(0o600)
    OUT.symlink_to("real")
    assert batch(*MODEL).returncode == 0
    assert OUT.is_symlink() and OUT.stat().st_mode & 0o777 == 0o600 and outputs() == ["A"]


def test_a_csv_output_has_the_inputs_columns_and_resumes(batch, server):
    def run():
        return batch(*MODEL, source="in.csv", output="out.csv")

    Path("in.csv").write_text('prompt;output\n"é\nb";x\n;y\n')
    assert run().returncode == 1
    head = '\ufeffprompt;output (input);output;error\r\n"é\nb";x;"É\nB";\r\n'
    assert Path("out.csv").read_bytes().decode() == head + ";y;;Row 3: The prompt, 'prompt', is empty.\r\n"
    Path("in.csv").write_text('prompt;output\n"é\nb";x\nc;y\n')
    assert run().returncode == 0
    assert Path("out.csv").read_bytes().decode() == head + "c;y;C;\r\n"
    assert server.prompts == ["é\nb", "c"]
    Path("out.csv").write_bytes(edited := Path("out.csv").read_bytes() + b"my notes")
    assert "has been changed since" in run().stderr
    assert Path("out.csv").read_bytes() == edited
