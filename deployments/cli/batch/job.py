"""Sends the rows that have no result yet, and records what becomes of each."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from deployments.cli.batch.index import Index
from deployments.cli.batch.progress import Progress
from deployments.cli.batch.prompts import PromptOptions
from deployments.cli.batch.results import Results
from deployments.cli.batch.retries import Sender
from deployments.cli.batch.routes import Route, choose_route
from deployments.cli.batch.rows import BatchError, Json, Prompt, Request, Row, RowError
from deployments.cli.batch.server import Reply, Server
from deployments.cli.batch.window import Window


class Job:
    def __init__(self, index: Index, results: Results, progress: Progress, prompts: PromptOptions | None) -> None:
        self._index = index
        self._results = results
        self._progress = progress
        self._prompts = prompts
        self._route: Route  # set only for a file of prompts

    async def run(self, url: str, concurrency: int, before_writing: Callable[[], None]) -> None:
        """A server that cannot do the job is found out before `before_writing` is called."""
        async with aclosing(Server(url)) as server:
            await server.check()
            sender = Sender(server, Window(concurrency))
            if self._prompts and (unknown := await server.describe(self._prompts.model)).status == 404:
                raise BatchError(unknown.message)
            display = asyncio.create_task(self._progress.show(lambda: _activity(sender)))
            try:
                if self._prompts:
                    self._route = await choose_route(sender, self._prompts)
                before_writing()
                await self._send_all(sender, concurrency)
            finally:
                display.cancel()
                await asyncio.wait([display])

    async def _send_all(self, sender: Sender, concurrency: int) -> None:
        unfinished = asyncio.Semaphore(concurrency)  # also counts the rows that are waiting to be sent again
        try:
            async with asyncio.TaskGroup() as tasks:
                for result_id, row in self._index.missing():
                    await unfinished.acquire()
                    await sender.window.wait_for_room()
                    tasks.create_task(self._do(sender, result_id, row)).add_done_callback(
                        lambda _: unfinished.release()
                    )
                    await asyncio.sleep(0)  # lets the task take its slot
        except ExceptionGroup as group:
            raise group.exceptions[0] from None  # the first one cancelled the other rows

    async def _do(self, sender: Sender, result_id: str, row: Row) -> None:
        outcome: Json = {"response": None} | ({"output": None} if self._prompts else {})
        try:
            reply = await sender.send(self._request(row))
            request_id = reply.headers.get("X-Request-ID")
            outcome["response"] = {"status_code": reply.status, "request_id": request_id, "body": reply.body}
            outcome["error"] = reply.error
            if self._prompts:
                outcome["output"] = await self._output(sender.server, self._prompts.model, reply)
        except RowError as error:
            outcome["error"] = {"code": error.code, "message": error.message}
        self._results.append(result_id, row, outcome)
        self._progress.count(row.number, outcome["error"])

    def _request(self, row: Row) -> Request:
        if isinstance(row.task, RowError):
            raise row.task
        return self._route.request(row.task) if isinstance(row.task, Prompt) else row.task

    async def _output(self, server: Server, model: str, reply: Reply) -> object:
        if reply.status in (404, 503):  # every other prompt would fail too if the model has been removed or has failed
            card = await server.describe(model)
            if card.status == 404 or (isinstance(card.body, dict) and card.body.get("state") == "failed"):
                raise BatchError(reply.message)
        try:
            return None if reply.error else self._route.output(reply.body)
        except (LookupError, TypeError):
            raise RowError("invalid_reply", f"The reply is not in the format of {self._route.path}.") from None


def _activity(sender: Sender) -> str:
    return f"waiting for {sender.waiting_for}" if sender.waiting_for else f"{sender.window.in_flight} in flight"
