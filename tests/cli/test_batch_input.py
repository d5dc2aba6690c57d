"""The files that `modelyard batch` reads, and the requests that it makes of them."""

import json
from pathlib import Path

import pytest

from tests.cli import test_batch_support as support
from tests.cli.test_batch_support import CHAT, LABELS, chat_row, codes, outputs, results, write_rows

server = pytest.fixture(support.mock_server, name="server")
batch = pytest.fixture(support.batch_command, name="batch")

PROMPTS = ["Größe, bitte; ja", 'two\nlines, "quoted"']
SECOND = '"two\nlines, ""quoted"""'
CLEAN = f'id,prompt\n1,"Größe, bitte; ja"\n2,{SECOND}\n'


@pytest.fixture
def table(batch):
    def run(text, *options, encoding="utf-8", source="in.csv"):
        Path(source).write_bytes(text.encode(encoding))
        return batch("--model", "chat", *options, source=source)

    return run


def test_a_result_is_in_openais_format(batch, server):
    write_rows(chat_row("hi", "first"), {"custom_id": 2, "url": "/v1/rerank", "body": {"query": "q"}, "tag": "x"})
    assert batch().returncode == 0
    first, second = results()
    assert first.pop("id") != second["id"]
    body = {"choices": [{"message": {"content": "HI"}}]}
    response = {"status_code": 200, "request_id": "abc", "body": body}
    assert first == {"custom_id": "first", "row": 1, "response": response, "error": None}
    assert (second["custom_id"], second["input"]) == (2, {"tag": "x"})
    assert ("/v1/rerank", {"query": "q"}) in server.posts


def test_a_row_that_asks_for_a_stream_gets_the_plain_reply(batch, server):
    write_rows(chat_row("hi", stream=True, stream_options={"include_usage": True}))
    assert batch().returncode == 0
    assert server.posts == [(CHAT, chat_row("hi")["body"])]


def test_a_bad_row_harms_no_other(batch, server):
    rows = [chat_row("a"), [], chat_row("b", "a"), chat_row("c") | {"method": "GET"}, chat_row("d") | {"body": 1}]
    lines = [*map(json.dumps, rows), '{"custom_id": "cut', "", '{"body": NaN}', "[" * 100_000]
    lines.append(json.dumps(chat_row("half \ud83d") | {"custom_id": None}))
    Path("in.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    done = batch()
    assert done.returncode == 1
    assert "7 of 9 rows failed" in done.stderr and "Row 3: Row 1 has the same `custom_id`" in done.stderr
    assert codes() == [None, "wrong_format", "duplicate_custom_id", *["invalid_row"] * 2, *["malformed_row"] * 3, None]
    assert [result["row"] for result in results()] == [1, 2, 3, 4, 5, 6, 8, 9, 10]
    assert sorted(server.prompts) == ["a", "half \ud83d"]


def test_a_url_is_only_a_path_on_the_server(batch, server):
    host = server.url.removeprefix("http://")
    urls = [server.url + CHAT, f"//{host}{CHAT}", f"@{host}{CHAT}", "v1/x", "/a/../b", "/%2e%2e/b", "/a\r\nb", 1, None]
    write_rows(*({"url": url, "body": {}} for url in urls))
    assert batch().returncode == 1
    assert codes() == ["invalid_row"] * len(urls)
    assert server.posts == []


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        f'id;prompt\n1;"Größe, bitte; ja"\n2;{SECOND}\n',
        f"id\tprompt\n1\tGröße, bitte; ja\n2\t{SECOND}\n",
        f"\ufeffsep=~\nid~prompt\n1~Größe, bitte; ja\n2~{SECOND}\n",
        f'id,prompt,,\n1,"Größe, bitte; ja",,\n,,,\n2,{SECOND},,\n,,,\n\n',
        f'id,prompt\n1,"Größe, bitte; ja",\n2,{SECOND},\n',
        f' id ,Prompt\xa0\n1,"Größe, bitte; ja"\n2,{SECOND}\n',
        f'"id", "prompt"\n1, "Größe, bitte; ja"\n2, {SECOND}\n',
        f"My questions,\n,\n{CLEAN}",
        f'id;prompt;a, b, c, d\n1;"Größe, bitte; ja"\n2;{SECOND};\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(table, text):
    assert table(text).returncode == 0
    assert outputs() == [prompt.upper() for prompt in PROMPTS]
    assert [result["custom_id"] for result in results()] == ["1", "2"]


@pytest.mark.parametrize("header", ["prompt", "Review text", "Questions", "user_query", "My questions\n\nprompt"])
def test_nothing_splits_a_single_column(table, header):
    assert table(f"{header}\nGröße, bitte; ja\n{SECOND}\n").returncode == 0
    assert outputs() == [prompt.upper() for prompt in PROMPTS]


@pytest.mark.parametrize("first", ["Hello", "Great movie", "Good question", "Frage"])
def test_a_first_row_that_may_be_a_prompt_is_a_header_only_if_named(table, server, first):
    text = f"{first}\nIt was too long.\n"
    refused = table(text)
    assert refused.returncode == 1 and "add a row above it" in refused.stderr and "--column" in refused.stderr
    assert server.posts == []
    assert table(text, "--column", first).returncode == 0
    assert outputs() == ["IT WAS TOO LONG."]


def test_a_very_long_cell_is_whole(table):
    assert table(f"prompt\n{'x' * 500_000}\n").returncode == 0
    assert outputs() == ["X" * 500_000]


def test_a_result_has_the_cells_and_the_number_of_its_row(table):
    done = table('Question,note,note,\n"a\nb",x,y,z\n\nc,,,\n', "--column", "question")
    assert "under 'Question'. Copied to the results, but not sent: 'note'" in done.stderr
    assert [(result["row"], result["input"]) for result in results()] == [
        (2, {"Question": "a\nb", "note": "x", "note (column 3)": "y", "(column 4)": "z"}),
        (4, {"Question": "c", "note": "", "note (column 3)": ""}),
    ]


def test_a_bad_row_of_a_table_harms_no_other(table):
    assert table('id,prompt\n1,a\n2,"stray\n3,b\n4,"c"\n5,too,many\n6,\n7,"open\n8,d\n').returncode == 1
    assert outputs() == ["A", None, "B", "C", None, None, None, "D"]
    assert list(filter(None, codes())) == ["malformed_row", "malformed_row", "invalid_row", "malformed_row"]


@pytest.mark.parametrize(("encoding", "source"), [("cp1252", "in.csv"), ("utf-16", "in.txt"), ("utf-16-le", "in.csv")])
def test_another_encoding_must_be_named(table, server, encoding, source):
    refused = table(CLEAN, encoding=encoding, source=source)
    assert refused.returncode == 1 and "not utf-8 text" in refused.stderr and "--encoding" in refused.stderr
    assert server.posts == [] and not Path("out.jsonl").exists()
    assert table(CLEAN, "--encoding", encoding, encoding=encoding, source=source).returncode == 0
    assert outputs() == [prompt.upper() for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("in.csv", "a,b\n1,2\n", "--model chat", "None of 'a', 'b' is a usual name"),
        ("in.csv", "What is it?\nWhy?\n", "--model chat", "add a row above it"),
        ("in.csv", "Survey,\nid,question\n1,a\n", "--model chat", "is a title, remove it"),
        ("in.csv", "Survey\nid;question\n1;a\n", "--model chat", "is a title, remove it"),
        ("in.csv", "text,input\n1,2\n", "--model chat", "any of 'text', 'input'"),
        ("in.csv", "prompt,prompt\n1,2\n", "--model chat", "any of 'prompt', 'prompt'"),
        ("in.csv", CLEAN, "--model chat --column q", "no column 'q', only 'id', 'prompt'"),
        ("in.csv", "prompt\n", "--model chat", "no rows"),
        ("in.csv", CLEAN, "", "add --model"),
        ("in.csv", CLEAN, "--model chat --encoding klingon", "no text encoding named 'klingon'"),
        ("in.csv", CLEAN, "--model chat --set stream=true", "cannot set `stream`"),
        ("in.csv", CLEAN, "--model chat --set seed", "KEY=VALUE"),
        ("in.csv", CLEAN, "--model chat --set stop=[a,b]", "is not JSON"),
        ("in.csv", CLEAN, "--model embed --system Hi", "--system is for a model that generates"),
        ("in.csv", CLEAN, "--set seed=1", "needs --model"),
        ("in.csv", CLEAN, "--model chat --url ftp://127.0.0.1", "--url must be"),
        ("in.xlsx", "PK", "--model chat", "is a workbook"),
        ("in.jsonl", "\n", "", "no rows"),
        ("in.jsonl", '{"prompt": "a"}', "", "add --model"),
        ("in.jsonl", json.dumps(chat_row("a")), "--model chat", "Leave out --model"),
        ("in.json", '[\n"a",\n"b"\n]', "--model chat", "JSON spread over several lines"),
    ],
)
def test_what_no_row_could_survive_stops_the_run(batch, server, name, text, options, message):
    Path(name).write_text(text)
    done = batch(*options.split(), source=name)
    assert done.returncode == 1 and message in done.stderr
    assert server.posts == [] and not Path("out.jsonl").exists()


def test_a_missing_input_is_named(batch):
    assert batch().stderr == "modelyard: Cannot read in.jsonl: No such file or directory.\n"


def test_the_forms_of_a_jsonl_prompt(batch):
    conversation = [{"role": "user", "content": "d"}]
    write_rows("a", {"text": "b", "id": 7}, {"inputs": "c"}, {"messages": conversation}, {"prompt": 5}, {"topic": "x"})
    assert batch("--model", "chat").returncode == 1
    assert outputs() == ["A", "B", "C", "D", None, None]
    assert results()[1]["custom_id"] == 7


def test_the_only_field_is_the_prompt(batch):
    write_rows({"question": "a"}, {"question": "b"})
    assert batch("--model", "chat").returncode == 0
    assert outputs() == ["A", "B"]


def test_settings_reach_the_request_and_a_rows_own_win(batch, server):
    write_rows({"prompt": "a", "parameters": {"n": 2}})
    assert batch("--model", "chat", "--system", "Be brief", "--set", "n=1", "--set", "stop=END").returncode == 0
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "a"}]
    assert server.posts == [(CHAT, {"model": "chat", "messages": messages, "n": 2, "stop": "END"})]
    assert outputs() == [["A", "A"]]


@pytest.mark.parametrize(
    ("model", "row", "path", "body", "output"),
    [
        ("t5", "ab", "/models/t5/generate", {"inputs": "ab"}, "AB"),
        ("embed", "ab", "/v1/embeddings", {"model": "embed", "input": "ab"}, [0.5, 2]),
        ("custom", "ab", "/models/custom", {"inputs": "ab"}, {"echo": {"inputs": "ab"}}),
        ("judge", "ab", "/models/judge", {"inputs": "ab"}, LABELS),
        (
            "judge",
            {"text": "a", "text_pair": "b"},
            "/models/judge",
            {"inputs": {"text": "a", "text_pair": "b"}},
            LABELS,
        ),
    ],
)
def test_the_family_chooses_the_route(batch, server, model, row, path, body, output):
    write_rows(row)
    assert batch("--model", model).returncode == 0
    assert (server.posts, outputs()) == ([(path, body)], [output])


def test_zero_shot_labels_are_a_setting(batch, server):
    write_rows("a")
    assert batch("--model", "judge", "--set", 'candidate_labels=["good", "bad"]').returncode == 0
    assert server.posts == [("/models/judge", {"inputs": "a", "parameters": {"candidate_labels": ["good", "bad"]}})]
    assert outputs() == [LABELS]


@pytest.mark.parametrize(
    "before",
    [{"state": "asleep", "has_chat_template": None}, {"has_chat_template": False, "adapter": {"state": "on_demand"}}],
)
def test_a_model_is_loaded_before_its_route_is_chosen(batch, server, before):
    loaded = server.cards["chat"]
    server.cards["chat"] = loaded | before
    server.intercept = lambda request, body: server.cards.update(chat=loaded)
    write_rows("a")
    assert batch("--model", "chat").returncode == 0
    assert [path for path, _ in server.posts] == ["/v1/messages/count_tokens", CHAT]
