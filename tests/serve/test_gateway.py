"""The gateway between real clients and real servers, on loopback."""

import asyncio
import functools
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web

from slurm_colo.sandbox.traffic import free_port
from slurm_colo.serve.backends import Backend, Backends
from slurm_colo.serve.gateway import Gateway


class Rig(AsyncExitStack):
    async def start(self):
        self.seen, self.go = [], asyncio.Event()
        self.backends = Backends(most_waiting=1, wait_s=60)
        gateway = Gateway(self.backends, "sesame", most_open=3)
        port = await self.enter_async_context(gateway.listening("127.0.0.1", 0))
        client = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer sesame"}
        )
        self.client = await self.enter_async_context(client)

    async def replica(self, name, **facts):
        runner = web.ServerRunner(web.Server(functools.partial(self.answer, name)))
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        self.callback(self.go.set)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.backends.by_job[name] = Backend(f"http://127.0.0.1:{runner.addresses[0][1]}", **facts)
        self.backends.changed()

    async def answer(self, name, request):
        self.seen.append((name, request.raw_path))
        if request.path == "/socket":
            socket = web.WebSocketResponse(protocols=["chat"])
            await socket.prepare(request)
            await socket.send_bytes((await socket.receive_str()).encode())
            await socket.close(code=4001)
            return socket
        if request.path in ("/stream", "/break"):
            stream = web.StreamResponse()
            await stream.prepare(request)
            await stream.write(b"first\n")
            await self.go.wait()
            if request.path == "/stream":
                await stream.write(b"last\n")
                return stream
        if request.path in ("/die", "/break"):
            request.transport.close()
        return web.Response(text=f"{name} {len(await request.content.read())}", status=201)

    async def ask(self, path="/", **more):
        async with self.client.post(path, **more) as answer:
            return answer.status, await answer.text()

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.01)


def with_rig(test):
    async def run(**arguments):
        async with Rig() as rig:
            await rig.start()
            await test(rig, **arguments)

    def wrapper():
        asyncio.run(run())

    return wrapper


@with_rig
async def test_only_the_key_opens_it(rig):
    await rig.replica("a")
    for wrong in "", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame":
        assert (await rig.ask(headers={"Authorization": wrong}))[0] == 401
    assert not rig.seen
    assert await rig.ask() == (201, "a 0")


@with_rig
async def test_paths_and_bodies_arrive_as_they_were_sent(rig):
    async def pieces():
        for _ in range(3):
            yield bytes(1000)

    await rig.replica("a")
    assert await rig.ask(data=bytes(10)) == (201, "a 10")
    assert await rig.ask(data=bytes(500_000), expect100=True) == (201, "a 500000")
    assert await rig.ask(data=pieces()) == (201, "a 3000")
    await rig.ask("/a%2Fb?q=%20x")
    assert rig.seen[-1][1] == "/a%2Fb?q=%20x"


@with_rig
async def test_a_stream_is_passed_on_as_it_comes_and_a_broken_one_is_no_success(rig):
    await rig.replica("a")
    async with rig.client.get("/stream") as whole, rig.client.get("/break") as broken:
        assert await whole.content.readline() == await broken.content.readline() == b"first\n"
        rig.go.set()
        assert await whole.read() == b"last\n"
        with pytest.raises(aiohttp.ClientPayloadError):
            await broken.read()


@with_rig
async def test_a_websocket_keeps_its_protocol_and_its_closing_code(rig):
    await rig.replica("a")
    async with rig.client.ws_connect("/socket", protocols=["other", "chat"]) as socket:
        await socket.send_str("hello")
        assert (socket.protocol, await socket.receive_bytes()) == ("chat", b"hello")
        assert (await socket.receive()).data == 4001


@with_rig
async def test_the_replica_with_the_least_work_gets_it_unless_that_is_asleep(rig):
    await rig.replica("asleep", asleep=True)
    await rig.replica("a")
    await rig.replica("b")
    async with rig.client.get("/stream"):
        assert [(await rig.ask())[1] for _ in range(2)] == ["b 0"] * 2
    await rig.until(lambda: not rig.backends.by_job["a"].open)  # the client has hung up


@with_rig
async def test_a_request_goes_elsewhere_only_if_it_cannot_have_arrived(rig):
    rig.backends.by_job["gone"] = Backend(f"http://127.0.0.1:{free_port()}")
    await rig.replica("a")
    await rig.replica("b")
    assert await rig.ask(data=bytes(100_000)) == (201, "a 100000")
    async with rig.client.get("/die") as answer:
        assert answer.status == 502
    assert [path for _, path in rig.seen].count("/die") == 1


@with_rig
async def test_requests_wait_for_a_replica_up_to_a_number_and_a_time(rig):
    first = asyncio.create_task(rig.ask())
    await rig.until(lambda: rig.backends.waiting)
    async with rig.client.get("/") as refused:
        assert (refused.status, refused.headers["Retry-After"]) == (503, "10")
    await rig.replica("a")
    assert await first == (201, "a 0")
    async with rig.client.get("/stream"), rig.client.get("/stream"), rig.client.get("/stream"):
        assert (await rig.ask())[0] == 503
    assert await Backends(1, wait_s=0).take(0) is None
