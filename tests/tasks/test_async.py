import asyncio

import pydantic
import pytest

from rbln_cli import RequestError

LONG = {"max_new_tokens": 200, "ignore_eos": True}


def test_tasks_run_together_and_each_gets_its_own_reply(load):
    model = load("llama", batch_size=3)
    settings = [{"temperature": 1, "seed": seed, "max_new_tokens": 20} for seed in range(5)]

    async def main():
        replies = await asyncio.gather(*(model.agenerate("Hi", **each) for each in settings))
        pieces = [piece async for piece in model.astream("Hi", **settings[0])]
        with pytest.raises(RequestError, match="top_k"):
            await model.agenerate("Hi", top_k=-1)
        return [reply.text for reply in replies], "".join(pieces)

    texts, streamed = asyncio.run(main())
    assert texts == [model.generate("Hi", **each).text for each in settings]
    assert streamed == texts[0]


def test_cancelling_a_task_or_closing_a_stream_frees_its_blocks(load):
    model = load("llama", batch_size=3)

    async def main():
        begun = asyncio.Event()

        async def read():
            async for _ in model.astream("Hi", **LONG):
                begun.set()

        task = asyncio.create_task(read())
        await begun.wait()
        assert model.runner.scheduler_stats().used_blocks
        task.cancel()
        await asyncio.wait([task])
        async with model.astream("Hi", **LONG) as stream:
            await anext(stream)
        assert task.cancelled() and len((await stream.result()).token_ids) < 200
        await model.agenerate("Hi", max_new_tokens=1)

    asyncio.run(main())
    assert model.runner.scheduler_stats()[:3] == (0, 0, 0)


def test_a_pydantic_model_is_a_schema(load):
    class Answer(pydantic.BaseModel, extra="forbid"):
        is_wet: bool
        count: int = pydantic.Field(ge=0, le=9)

    reply = load("llama").generate("Hi", json_schema=Answer)
    assert 0 <= Answer.model_validate_json(reply.text).count <= 9
