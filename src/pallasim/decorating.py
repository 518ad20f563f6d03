"""`simulate` as a decorator. It covers a body when that runs, which for some functions is long after the call."""

import functools
import inspect
import unittest
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class DecoratedCall:
    """The simulation of one call of a decorated function."""

    step: Callable[[], AbstractContextManager[object]]  # opens it to launches, while the body runs
    check: Callable[[], None]  # raises if it has failed already
    expects_launch: bool = True


Start = Callable[[], AbstractContextManager[DecoratedCall]]
Function = Callable[..., Any]

_SPECIAL_METHODS = ("__init__", "__call__")


def cover_function(function: Function, start: Start) -> Function:
    """The result is the same kind of function, since pytest and asyncio ask."""
    cover = next((kind.cover for kind in _DEFERRED if kind.is_function(function)), _cover_plain)
    return functools.wraps(function)(cover(function, start))


def cover_class(cls: type, start: Start, is_inside: Callable[[], bool]) -> type:
    """Covers the public methods, inherited ones too. One that another calls shares its simulation."""

    @contextmanager
    def start_once() -> Iterator[DecoratedCall]:
        with nullcontext(DecoratedCall(nullcontext, lambda: None)) if is_inside() else start() as call:
            call.expects_launch = False
            yield call

    for name in dir(cls):
        runs_tests = issubclass(cls, unittest.TestCase) and hasattr(unittest.TestCase, name) and name not in vars(cls)
        if runs_tests or (name.startswith("_") and name not in _SPECIAL_METHODS):
            continue
        member = inspect.getattr_static(cls, name)
        if isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(cover_function(member.__func__, start_once)))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(cover_function(member.fget, start_once)))
        elif inspect.isfunction(member):
            setattr(cls, name, cover_function(member, start_once))
    return cls


def _cover_plain(function: Function, start: Start) -> Function:
    def covered(*args: Any, **kwargs: Any) -> Any:
        with start() as call, call.step():
            result = function(*args, **kwargs)
            # An ordinary wrapper can hide a function whose body runs later. `contextlib`'s managers keep theirs.
            held = _body_of(result)
            body = result if held is None else held
            cover = next((kind.cover for kind in _DEFERRED if kind.is_result(body)), None)
            call.expects_launch &= not cover
        if not cover:
            return result
        covered_body = cover(lambda: body, start)()
        if held is None:
            return covered_body
        result.gen = covered_body
        return result

    return covered


def _body_of(result: Any) -> Any:
    is_manager = isinstance(result, AbstractContextManager | AbstractAsyncContextManager)
    return result.gen if is_manager and type(result).__module__ == "contextlib" and hasattr(result, "gen") else None


def _cover_coroutine(function: Function, start: Start) -> Function:
    async def covered(*args: Any, **kwargs: Any) -> Any:
        with start() as call, call.step():
            return await function(*args, **kwargs)

    return covered


def _cover_generator(function: Function, start: Start) -> Function:
    def covered(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        body = function(*args, **kwargs)
        resume, given = body.send, None
        with start() as call:
            try:
                while True:
                    with call.step():
                        try:
                            item = resume(given)
                        except StopIteration as stop:
                            return stop.value
                    call.check()  # the caller may never ask for another item
                    try:
                        resume, given = body.send, (yield item)
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        resume, given = body.throw, error
            finally:
                if body.gi_frame:
                    with call.step():
                        body.close()

    return covered


def _cover_async_generator(function: Function, start: Start) -> Function:
    async def covered(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        body = function(*args, **kwargs)
        resume, given = body.asend, None
        with start() as call:
            try:
                while True:
                    with call.step():
                        try:
                            item = await resume(given)
                        except StopAsyncIteration:
                            return
                    call.check()  # the caller may never ask for another item
                    try:
                        resume, given = body.asend, (yield item)
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        resume, given = body.athrow, error
            finally:
                if body.ag_frame:
                    with call.step():
                        await body.aclose()

    return covered


class _Kind(NamedTuple):
    """Of a function whose body runs after the call."""

    is_function: Callable[[Any], bool]
    is_result: Callable[[Any], bool]
    cover: Callable[[Function, Start], Function]


_DEFERRED = (
    _Kind(inspect.iscoroutinefunction, inspect.iscoroutine, _cover_coroutine),
    _Kind(inspect.isgeneratorfunction, inspect.isgenerator, _cover_generator),
    _Kind(inspect.isasyncgenfunction, inspect.isasyncgen, _cover_async_generator),
)
