"""Entries as ErrLookup records, schema version 2."""

import hashlib
from typing import Any

from pallasim.catalog.entry import Entry
from pallasim.catalog.foreign import SCHEMA_VERSION, ForeignRecord

FIELDS = (
    *("id", "repo", "slug", "errorCode", "errorMessage", "messagePattern", "errorType", "errorClass", "httpStatus"),
    *("severity", "filePath", "lineNumber", "sourceCode", "sourceCodeStart", "sourceCodeEnd", "githubUrl"),
    *("documentation", "triggerScenarios", "commonSituations", "solutions", "exampleFix", "handlingStrategy"),
    *("validationCode", "typeGuard", "tryCatchPattern", "preventionTips", "tags", "backgroundTag"),
    *("analyzedSha", "analyzedAt", "schemaVersion"),
)


def to_record(entry: Entry | ForeignRecord) -> dict[str, Any]:
    """Every field of the format. Those that would tie an entry to one commit of JAX are null."""
    known = _unverified(entry) if isinstance(entry, ForeignRecord) else _ours(entry)
    return {name: known.get(name) for name in FIELDS}


def _unverified(record: ForeignRecord) -> dict[str, Any]:
    tags = record.fields.get("tags")
    claimed = [tag for tag in tags if tag not in ("reproduced", "unverified")] if isinstance(tags, list) else []
    return record.fields | {"tags": [*claimed, "unverified"]}


def _ours(entry: Entry) -> dict[str, Any]:
    regexes = [pattern.regex for pattern in entry.patterns]
    if entry.raised_by == "pallasim" or entry.predicted:
        regexes.append(rf"(?:error|warning)\[{entry.code}\]: (.+)")
    checker = "simulate" if entry.raised_by == "pallasim" else "check"
    found_here = entry.raised_by in ("pallasim", "tracing", "lowering") or entry.predicted
    return {
        "id": hashlib.sha256(entry.code.encode()).hexdigest()[:16],
        "repo": "pallasim" if entry.raised_by == "pallasim" else "jax-ml/jax",
        "slug": entry.code,
        "errorCode": entry.code,
        "errorMessage": entry.patterns[0].template
        if entry.patterns
        else f"{entry.severity}[{entry.code}]: {{message}}",
        "messagePattern": "|".join(regexes),
        "errorType": "exception",
        "errorClass": entry.exception or ("KernelError" if entry.raised_by == "pallasim" else "JaxRuntimeError"),
        "severity": entry.severity,
        "filePath": entry.raised_in or None,
        "documentation": f"{entry.cause} {entry.status}",
        "triggerScenarios": entry.title,
        "commonSituations": entry.cause,
        "solutions": list(entry.fixes),
        "exampleFix": f"# before\n{entry.example.before}\n# after\n{entry.example.after}",
        "handlingStrategy": "validation",
        "preventionTips": [f'Test the kernel with pallasim.{checker} for "{entry.device}".'] if found_here else [],
        "tags": ["jax", "pallas", entry.topic, "reproduced" if entry.reproduced else "not-reproduced"],
        "backgroundTag": entry.topic,
        "schemaVersion": SCHEMA_VERSION,
    }
