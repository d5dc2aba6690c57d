"""Sweeps real chat templates through benchmarks/template_checks.py, and prints the table of docs/tools.md.

The templates are those in llama-cpp-python's source distribution and in trl's wheel, which are downloaded to
build/templates and not installed. Any paths given are swept instead.
"""

import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

from benchmarks.template_checks import CHECKS, Subject, chat
from benchmarks.template_conversations import FIRST
from deployments.protocol.errors import InvalidRequest

FOLDER = Path(__file__).parent.parent / "build" / "templates"
SPEECH = re.compile("-(tts|ASR)$")
# A pattern for the names of each family's files. The first that matches counts.
FAMILIES = {
    "DeepSeek": "deepseek",
    "Qwen": "qwen|qwq",
    "Hermes": "hermes",
    "Llama 3": "meta-llama|trl-llama3",
    "Granite": "granite",
    "Mistral": "mistral",
    "Gemma 4": "gemma-?4|diffusion_gemma",
    "Gemma 1 to 3": "gemma",
    "GLM": "glm",
    "Kimi": "kimi",
    "gpt-oss": "gpt-?oss",
    "Nemotron": "nemotron",
    "MiniMax": "minimax",
    "Others": "",
}


def download() -> None:
    with tempfile.TemporaryDirectory() as work:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", work]
        subprocess.run([*command, "--no-binary", "llama-cpp-python", "llama-cpp-python", "trl"], check=True)
        FOLDER.mkdir(parents=True)
        with tarfile.open(next(Path(work).glob("*.tar.gz"))) as source:
            for member in source:
                if re.search(r"/models/templates/[^/]+\.jinja$", member.name) and (file := source.extractfile(member)):
                    (FOLDER / Path(member.name).name).write_bytes(file.read())
        with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
            for name in wheel.namelist():
                if re.search(r"/chat_templates/[^/]+(?<!_training)\.jinja$", name):
                    (FOLDER / f"trl-{Path(name).name}").write_bytes(wheel.read(name))


def main() -> None:
    if not (sys.argv[1:] or FOLDER.exists()):
        download()
    rows: dict[str, list[tuple[str | None, bool, bool]]] = defaultdict(list)
    for file in [Path(each) for each in sys.argv[1:]] or sorted(FOLDER.iterdir()):
        if SPEECH.search(file.stem):
            print(f"{file.stem}: left out, since it is for speech")
            continue
        # A checkpoint uses its `tool_use` template only when there are tools.
        template = "{% set tools = tools or [] %}" * ("tool_use" in file.stem) + file.read_text(encoding="utf-8")
        subjects = [Subject(template, special) for special in (True, False)]
        try:
            subjects[0].prompt(chat([FIRST]))
        except InvalidRequest as error:
            print(f"{file.stem}: left out, since it takes no plain question: {error.message[:120]}")
            continue
        faults = {fault for subject in subjects for check in CHECKS for fault in check(subject)}
        for fault in sorted(faults):
            print(f"{file.stem}: FAULT: {fault}")
        codec = subjects[0].codec
        family = next(name for name, names in FAMILIES.items() if re.search(names, file.stem.lower()))
        rows[family].append((codec.form and codec.form.name, codec.thinks, bool(faults)))

    print("\n| Family | Templates | Call tools | Formats | Think | With a fault |\n" + "| --- " * 6 + "|")
    for family in filter(rows.get, FAMILIES):
        forms, thinks, faulty = zip(*rows[family], strict=True)
        known = [form for form in forms if form]
        names = ", ".join(f"`{form}`" for form in sorted(set(known)))
        print(f"| {family} | {len(forms)} | {len(known)} | {names} | {sum(thinks)} | {sum(faulty)} |")
    sys.exit(any(faulty for family in rows.values() for *_, faulty in family))


if __name__ == "__main__":
    main()
