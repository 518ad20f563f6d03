"""PRNG keys and the TPU's own generator. A key is its data, and XLA computes the generators that are pure."""

from typing import Any

from pallasim.dtypes import UINT32
from pallasim.frontend.translator import Translator, translates
from pallasim.ir import ArrayType, Value


def _generator_name(aval: Any) -> str:
    return str(aval.dtype._impl.name)


@translates("prng_seed")
def _seed(tr: Translator, eqn: Any, *seeds: Value) -> None:
    tr.emit("prng_seed", seeds)


@translates("prng_random_bits")
def _bits(tr: Translator, eqn: Any) -> Value:
    return tr.value("prng_bits", [], tr.result_type(eqn), shape=tr.result_type(eqn).shape)


@translates("prng_split")
def _split_key(tr: Translator, eqn: Any, key: Value) -> list[Value]:
    word = ArrayType((), UINT32)
    return [tr.value("slice", [key], word, key=(0, column)) for column in range(len(eqn.outvars))]


@translates("prng_join")
def _join_key(tr: Translator, eqn: Any, *words: Value) -> Value:
    columns = [tr.reshape(tr.convert(word, UINT32), (1, 1)) for word in words]
    return tr.value("concatenate", columns, tr.result_type(eqn), axis=1)


@translates("random_bits")
def _random_bits(tr: Translator, eqn: Any, key: Value) -> Any:
    aval, shape = eqn.invars[0].aval, eqn.params["shape"]
    if "pallas" not in _generator_name(aval):
        return tr.evaluate_with_xla(eqn, key)
    [bits] = tr.inline(lambda each: aval.dtype._impl.random_bits(each, 32, shape), [aval], key)
    return tr.convert(bits, tr.result_type(eqn).dtype)


@translates("random_fold_in")
def _fold_in(tr: Translator, eqn: Any, key: Value, data: Value) -> Any:
    types = [atom.aval for atom in eqn.invars]
    if "pallas" not in _generator_name(types[0]):
        return tr.evaluate_with_xla(eqn, key, data)
    return tr.inline(types[0].dtype._impl.fold_in, types, key, data)


@translates("random_seed")
def _random_seed(tr: Translator, eqn: Any, seed: Value) -> Any:
    [key] = tr.inline(eqn.params["impl"].seed, [eqn.invars[0].aval], seed)
    return tr.convert(key, UINT32)
