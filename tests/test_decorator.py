"""`simulate` on functions whose bodies run after the call, and on classes."""

import asyncio
import contextlib
import functools
import inspect
import unittest

import jax
import programs
import pytest

from pallasim import KernelError, simulate


async def coroutine(program):
    await asyncio.sleep(0)
    return [program().sum()]


def generator(program):
    yield program().sum()


async def async_generator(program):
    await asyncio.sleep(0)
    yield program().sum()


async def collected(items):
    return [item async for item in items]


KINDS = [(coroutine, asyncio.run), (generator, list), (async_generator, lambda items: asyncio.run(collected(items)))]


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, lambda f: lambda program: f(program)])
@pytest.mark.parametrize(("function", "consume"), KINDS)
def test_the_body_is_covered(function, consume, wrap, capsys):
    covered = simulate("tpu-v6e")(wrap(function))
    assert consume(covered(programs.clean)) == [8 * 128]
    assert capsys.readouterr().err == ""
    with pytest.raises(KernelError):
        consume(covered(programs.racy))


def test_the_kind_of_function_is_kept():
    decorate = simulate("tpu-v6e")
    assert inspect.iscoroutinefunction(decorate(coroutine))
    assert inspect.isgeneratorfunction(decorate(generator))
    assert inspect.isasyncgenfunction(decorate(async_generator))


def test_a_generator_fails_at_the_item_that_has_the_fault():
    with pytest.raises(KernelError) as caught:
        next(simulate("tpu-v6e")(generator)(programs.racy))
    assert [finding.count for finding in caught.value.findings] == [1]


def test_a_generator_is_simulated_only_while_it_runs():
    seen = []

    @simulate("h100")
    def talk():
        try:
            seen.append((yield jax.default_backend()))
            yield
        except KeyError:
            yield "caught"
        finally:
            seen.append(jax.default_backend())

    conversation = talk()
    assert (next(conversation), jax.default_backend()) == ("gpu", "cpu")
    conversation.send("sent")
    assert conversation.throw(KeyError()) == "caught"
    conversation.close()
    assert seen == ["sent", "gpu"]


def test_a_class_stays_one_and_its_methods_are_covered():
    class Base(unittest.TestCase):
        def test_inherited(self):
            programs.racy()

    @simulate("tpu-v6e")
    class Suite(Base):
        @classmethod
        def setUpClass(cls):
            cls.backend = jax.default_backend()

        def test_clean(self):
            self.assertEqual((self.backend, programs.clean().sum()), ("tpu", 8 * 128))

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Suite).run(unittest.TestResult())
    [(test, trace)] = result.errors + result.failures
    assert result.testsRun == 2 and "test_inherited" in test.id() and programs.RACE in trace


def test_the_body_of_a_context_manager_is_covered():
    @simulate("tpu-v6e")
    @contextlib.contextmanager
    def prepared(program):
        yield program()

    with prepared(programs.clean) as result:
        assert result.shape == (8, 128)
    with pytest.raises(KernelError, match=programs.RACE), prepared(programs.racy):
        pass
