"""Gives a primitive that every core has another rule on a SparseCore."""

from collections.abc import Callable
from typing import Any

from pallasim.frontend.primitives import arithmetic, debugging, refs, tpu  # noqa: F401  (their rules come first)
from pallasim.frontend.translator import RULES, Rule, Translator


def on_sparsecore(name: str) -> Callable[[Rule], Rule]:
    """The rule is handed the general one, before the translator."""

    def register(rule: Rule) -> Rule:
        general = RULES.get(name, Translator.evaluate_with_xla)

        def choose(tr: Translator, *arguments: Any) -> Any:
            return rule(general, tr, *arguments) if tr.core_kind.endswith("subcore") else general(tr, *arguments)

        RULES[name] = choose
        return rule

    return register
