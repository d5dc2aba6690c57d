"""The steps of a run: check the arguments, read the input, take up earlier results, send the rest, and sum up."""

import asyncio
import json
import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from deployments.cli.batch.index import Index
from deployments.cli.batch.job import Job
from deployments.cli.batch.progress import Progress
from deployments.cli.batch.prompts import RESERVED_PARAMETERS, PromptOptions
from deployments.cli.batch.reading import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, InputFile
from deployments.cli.batch.results import Results
from deployments.cli.batch.rows import BatchError, Json
from deployments.cli.batch.server import base_url
from deployments.cli.batch.spreadsheet import Spreadsheet

logger = logging.getLogger(__name__)


def run(
    source: Path,
    output: Path,
    url: str,
    concurrency: int,
    encoding: str,
    force: bool,
    model: str | None,
    column: str | None,
    settings: list[str],
    system: str | None,
) -> None:
    if model is None and (column is not None or settings or system is not None):
        raise BatchError("--column, --set and --system are for a file of prompts, which needs --model.")
    if model is not None and not model.strip():
        raise BatchError("--model is empty.")
    if concurrency < 1:
        raise BatchError("--concurrency must be at least 1.")
    prompts = PromptOptions(model, column, _parameters(settings), system) if model else None
    url, input_file = base_url(url), InputFile(source, encoding)
    try:
        results_path = _results_path(source, output, prompts is not None)
        with closing(Index()) as index:
            index.load(input_file.rows(prompts))
            with closing(Results(results_path, index)) as results:
                sheet = None if results_path == output else Spreadsheet(output, results, input_file.delimiter)
                progress = _resume(index, results, sheet, force)
                _complete(Job(index, results, progress, prompts), url, concurrency, progress, results, sheet)
    except OSError as error:
        raise BatchError(f"Cannot write {output}: {error.strerror}.") from None
    except sqlite3.OperationalError as error:
        raise BatchError(f"Cannot keep a copy of the rows in the temporary folder (TMPDIR): {error}.") from None
    if progress.failed:
        summary = f"{progress.failed} of {progress.total} rows failed. Their errors are in {output}."
        raise BatchError("\n".join([*progress.first_errors(), f"{summary} Run the command again to retry only those."]))
    logger.info("Every row has its result in %s: %d in all.", output, progress.total)


def _parameters(settings: list[str]) -> Json:
    parameters: Json = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not (key := key.strip()) or not equals:
            raise BatchError(f"--set takes KEY=VALUE, such as max_tokens=100, not '{setting}'.")
        if key in RESERVED_PARAMETERS:
            raise BatchError(f"--set cannot set `{key}`, which the command chooses itself.")
        parameters[key] = text
        with suppress(ValueError):
            parameters[key] = json.loads(text, parse_constant=str)
        if parameters[key] == text and text.startswith(("[", "{")):
            raise BatchError(f"--set {key}: {text} is not JSON. Put the whole KEY=VALUE in single quotes.")
    return parameters


def _results_path(source: Path, output: Path, has_prompts: bool) -> Path:
    """Where the JSONL results go: to OUT, or beside it if it is to be a table."""
    suffix = output.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES or (suffix in TABLE_SUFFIXES and not has_prompts):
        raise BatchError(f"Cannot write {output}: the results are JSONL, or for a file of prompts also CSV or TSV.")
    results = output.with_name(f"{output.name}.jsonl") if suffix in TABLE_SUFFIXES else output
    for path in (output, results):
        if path.exists() and source.exists() and path.samefile(source):
            raise BatchError(f"{path} is the input file. Choose another OUT.")
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise BatchError(f"OUT must be a regular file, which a second run can read, and {path} is not.")
    return results


def _resume(index: Index, results: Results, sheet: Spreadsheet | None, force: bool) -> Progress:
    unmatched = results.resume()
    if sheet:
        sheet.check()
    if unmatched and not force:
        raise BatchError(
            f"{results.path} has results that match no row of the input, {unmatched} in all: they are from another "
            "file, from rows that have changed, or from another --model, --column, --set or --system.\n"
            "Choose another OUT, or add --force to drop those results."
        )
    if done := index.count_answered():
        logger.info("%s already has the results of %d of the %d rows.", results.path, done, index.total)
    return Progress(index.total, done)


def _complete(
    job: Job, url: str, concurrency: int, progress: Progress, results: Results, sheet: Spreadsheet | None
) -> None:
    def drop_all_but_successes() -> None:
        if sheet:
            sheet.remove()
        results.rewrite()

    if progress.done == progress.total:
        drop_all_but_successes()
    else:
        try:
            asyncio.run(job.run(url, concurrency, before_writing=drop_all_but_successes))
        except (KeyboardInterrupt, BatchError):
            if progress.done > progress.done_before:
                logger.info("Stopped at %d of %d rows. The same command does the rest.", progress.done, progress.total)
            raise
        results.rewrite()
    if sheet:
        sheet.write()
