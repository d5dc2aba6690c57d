"""A handler repository's requirements.txt, as lines that pip can install from any directory."""

import re
from pathlib import Path

from deployments.config import ModelSettings
from deployments.protocol.errors import LoadFailed

NAME = "requirements.txt"


def read_requirements(settings: ModelSettings) -> list[str]:
    """This runs in the application builder, which all models wait for.

    It therefore downloads no weights and does not import transformers.
    """
    try:
        folder = Path(settings.source) if Path(settings.source).is_absolute() else _download(settings)
        return _lines(folder / NAME, folder) if (folder / NAME).is_file() else []
    except Exception as error:
        raise LoadFailed(f"its {NAME} could not be read ({type(error).__name__})") from error


def _download(settings: ModelSettings) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*requirements*.txt", "*constraints*.txt", "*.whl"]
    return Path(snapshot_download(settings.source, revision=settings.revision, allow_patterns=patterns))


def _lines(file: Path, folder: Path) -> list[str]:
    data = file.read_bytes()
    # PowerShell's `>` writes UTF-16.
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    lines = []
    for written in re.sub(r"\\\r?\n", " ", text).splitlines():
        line = re.sub(r"(^|\s)#.*", "", written).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*((?!.*://).+)", line):
            lines += _lines(file.parent / included[1], folder)
        elif line:
            lines.append(_anchor(line, folder))
    return lines


def _anchor(line: str, folder: Path) -> str:
    """Ray runs pip in a scratch directory, so a path within the repository must become absolute."""
    option = re.fullmatch(r"((?:-[fce]|--find-links|--constraint|--editable)[ =]+)(.+)", line)
    prefix, path = option.groups() if option else ("", line)
    names_a_path = option or "/" in path or path.startswith(".") or path.endswith((".whl", ".tar.gz", ".zip"))
    return f"{prefix}{folder / path}" if names_a_path and (folder / path).exists() else line
