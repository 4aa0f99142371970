import asyncio
import inspect
import threading

import pytest
from pydantic import BaseModel

from tests.llm.support import ENDLESS, FLAGS, HI
from tests.server.support import fresh_tokens
from trunkline import LLM, AsyncLLM, EngineError, ParseError, RequestError, StartupError
from trunkline.frontend.prepare import Preparer
from trunkline.llm import core

SEEDED = {"max_tokens": 12, "seed": 3, "ignore_eos": True, "cache_prompt": False, "logprobs": 1}


class Vote(BaseModel):
    yes: bool


@pytest.fixture(scope="module")
def awaited(model):
    """Made outside any event loop, and used from a new one in each test."""
    llm = AsyncLLM(model, **FLAGS)
    yield llm
    asyncio.run(llm.close())


async def open_requests(llm):
    await llm.unpin("absent")  # answered after any abort, with the engine's state by then
    stats = (await llm._core.started()).frontend.dispatcher.stats
    return stats.running + stats.waiting


async def until_running(llm):
    while not await open_requests(llm):
        pass


class Gate:
    """Holds up a function until the event loop lets it go on, which the loop cannot if it is the caller."""

    def __init__(self, monkeypatch, owner, name):
        self._reached, self.opened = threading.Event(), threading.Event()
        original = getattr(owner, name)

        def gated(*arguments):
            assert threading.current_thread() is not threading.main_thread()
            self._reached.set()
            self.opened.wait(120)
            return original(*arguments)

        monkeypatch.setattr(owner, name, gated)

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, 120)


def test_it_has_the_same_calls_as_llm():
    def calls(cls):
        public = {name: call for name, call in vars(cls).items() if not name.startswith("_")}
        return {name: inspect.signature(call).parameters for name, call in public.items()}

    assert calls(AsyncLLM) == calls(LLM)


def test_it_gives_the_same_answers_as_llm(awaited, llm):
    async def main():
        assert await awaited.chat(HI, **SEEDED) == llm.chat(HI, **SEEDED)
        options = [{"max_tokens": 2}, None]
        reply, error = await awaited.generate(["x", ""], options=options, return_exceptions=True, **SEEDED)
        assert (reply, error.item) == (llm.generate("x", **SEEDED | options[0]), "prompts[1]")
        assert [piece async for piece in awaited.stream(HI, **SEEDED)] == list(llm.stream(HI, **SEEDED))
        assert await awaited.tokenize(HI) == llm.tokenize(HI)
        assert await awaited.detokenize(llm.tokenize("é"), skip_special_tokens=True) == "é"
        assert isinstance((await awaited.chat(HI, response_format=Vote)).parsed, Vote)
        with pytest.raises(ParseError):
            [piece async for piece in awaited.stream(HI, response_format=Vote, max_tokens=1)]
        with pytest.raises(RequestError, match="temperature"):
            awaited.stream(HI, temperature=-1)
        with pytest.raises(RequestError, match="too long"):
            await anext(awaited.stream("x" * 3000))

    asyncio.run(main())


def test_pins_outlast_a_flush_until_they_are_removed(awaited):
    async def cached_after_flush(prompt):
        await awaited.flush()
        return (await awaited.generate([*prompt, 4], max_tokens=1)).cached_tokens

    async def main():
        prompt = fresh_tokens(50)
        assert [await awaited.pin(name, prompt) for name in "ab"] == [50, 50]
        assert (await awaited.unpin("a"), await awaited.pins()) == (True, {"b": 50})
        assert await cached_after_flush(prompt) == 50
        await awaited.unpin_all()
        assert await cached_after_flush(prompt) == 0

    asyncio.run(main())


def test_open_requests_need_no_threads(awaited):
    counts = []

    async def streamed(token):
        stream = awaited.stream("x", max_tokens=5, logit_bias={token: 100})
        tokens = [token async for piece in stream for token in piece.token_ids]
        counts.append(threading.active_count())
        return tokens

    async def whole(token):
        return (await awaited.generate("x", max_tokens=5, logit_bias={token: 100})).token_ids

    async def main():
        await awaited
        before, tokens = threading.active_count(), range(10, 110)
        answers = await asyncio.gather(*map(streamed, tokens), *map(whole, tokens))
        assert answers == [[token] * 5 for token in tokens] * 2
        assert max(counts) <= before + 4

    asyncio.run(main())


def test_cancelling_a_task_or_leaving_a_stream_aborts_the_request(awaited):
    async def read():
        async for _ in awaited.stream("x", **ENDLESS):
            pass

    async def dawdle():
        async for _ in awaited.stream("x", **ENDLESS):
            await asyncio.Event().wait()

    async def main():
        for work in (awaited.generate(["x", "y"], **ENDLESS), read(), dawdle()):
            task = asyncio.create_task(work)
            await until_running(awaited)
            task.cancel()
            await asyncio.wait([task])
            assert not await open_requests(awaited)
        async for _ in awaited.stream("x", **ENDLESS):
            break
        assert not await open_requests(awaited)
        async with awaited.stream("x", **ENDLESS) as stream:
            await anext(stream)
        assert not await open_requests(awaited)

    asyncio.run(main())


@pytest.mark.parametrize("streams", [False, True])
def test_a_task_that_is_cancelled_while_it_tokenizes_leaves_no_request(awaited, monkeypatch, streams):
    async def main():
        workers = awaited._core._workers
        gate, submitted = Gate(monkeypatch, Preparer, "prepare"), []
        submit = workers.submit
        monkeypatch.setattr(workers, "submit", lambda *work: submitted.append(submit(*work)) or submitted[-1])
        work = anext(awaited.stream("x", **ENDLESS)) if streams else awaited.generate("x", **ENDLESS)
        task = asyncio.create_task(work)
        await gate.reached()
        task.cancel()
        await asyncio.wait([task])
        gate.opened.set()
        await asyncio.wrap_future(submitted[0])
        assert not await open_requests(awaited)

    asyncio.run(main())


def test_the_loop_runs_while_it_starts_and_stops_and_open_calls_fail(model, monkeypatch):
    async def main():
        starting, stopping = Gate(monkeypatch, core, "start_frontend"), Gate(monkeypatch, core, "_stop")
        llm = AsyncLLM(model, **FLAGS)
        call = asyncio.create_task(llm.generate("x", **ENDLESS))
        await starting.reached()
        starting.opened.set()
        await until_running(llm)
        closing = asyncio.create_task(llm.close())
        await stopping.reached()
        closing.cancel()
        stopping.opened.set()
        await llm.close()
        assert llm._core._engine.process.returncode == 0
        for failing in (call, llm.chat(HI), anext(llm.stream(HI))):
            with pytest.raises(EngineError, match="closed"):
                await failing

    asyncio.run(main())


def test_a_start_that_fails_or_is_cancelled_leaves_no_engine(model, tmp_path):
    async def main():
        failing = AsyncLLM(tmp_path / "nothing")
        with pytest.raises(StartupError, match="does not exist"):
            await failing
        cancelled = AsyncLLM(model, **FLAGS)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0), cancelled:
                pass
        for llm in (failing, cancelled):
            assert await asyncio.to_thread(llm._core._engine.process.wait, 120) < 0

    asyncio.run(main())
