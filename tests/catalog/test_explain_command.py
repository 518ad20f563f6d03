"""`pallasim explain` and `pallasim catalog`, and the record format in both directions."""

import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from pallasim import catalog
from pallasim.catalog.records import FIELDS
from pallasim.cli import app

MESSAGE = "ValueError: Invalid dtype for `swap`. Ref dtype: bfloat16. Value dtype: float32."
RECORD = {
    "slug": "flux-overflow",
    "errorMessage": "Flux capacitor {name} overflowed",
    "messagePattern": r"Flux capacitor (.+?) (?:overflowed|burst)",
    "documentation": "Too much flux.",
    "solutions": ["Use less."],
    "exampleFix": "raise SystemExit(9)",
    "schemaVersion": 2,
}


def pallasim(*arguments, stdin=None):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], input=stdin, catch_exceptions=False)


@pytest.fixture
def records(tmp_path):
    def write(content=None, name="theirs.json", **changes):
        (tmp_path / name).write_text(json.dumps({"record": RECORD | changes}) if content is None else content)
        return tmp_path / name

    return write


def test_shows_the_values_and_the_fix_as_a_diff():
    result = pallasim("explain", MESSAGE)
    assert result.exit_code == 0
    lines = result.stdout.splitlines()
    assert lines[0].startswith("store-dtype-mismatch: ")
    assert {"  ref = bfloat16", "-     o_ref[...] = x_ref[...]"} <= set(lines)
    assert "+     o_ref[...] = x_ref[...].astype(o_ref.dtype)" in lines


def test_text_comes_as_words_a_file_or_standard_input(tmp_path):
    (tmp_path / "run.log").write_bytes(b"\xff\xfe not text \n" + MESSAGE.encode())
    expected = pallasim("explain", MESSAGE).stdout
    assert pallasim("explain", *MESSAGE.split()).stdout == expected
    assert pallasim("explain", tmp_path / "run.log").stdout == expected
    assert pallasim("explain", stdin=MESSAGE).stdout == expected
    assert pallasim("explain", "-", stdin=MESSAGE).stdout == expected


def test_no_match_exits_1_and_an_unreadable_file_2(tmp_path):
    result = pallasim("explain", "KeyError: 'weights'")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "no entry matches" in result.stderr
    result = pallasim("explain", "--json", "KeyError: 'weights'")
    assert (result.exit_code, json.loads(result.stdout)) == (1, [])
    assert "standard input is empty" in pallasim("explain", stdin="").stderr
    for path, reason in [(tmp_path / "absent.log", "No such file"), (tmp_path, "Is a directory")]:
        result = pallasim("explain", path)
        assert result.exit_code == 2
        assert f"{path}: {reason}" in result.stderr


def test_further_matches_are_listed_or_shown_in_full():
    log = f"{MESSAGE}\nValueError: Cannot store scalars to VMEM"
    brief, full = pallasim("explain", log).stdout, pallasim("explain", "--all", log).stdout
    assert "  scalar-store-to-vmem: " in brief
    assert (brief.count("\nCause\n"), full.count("\nCause\n")) == (1, 2)


def test_prints_either_program():
    example = catalog.lookup("deadlock").example
    assert pallasim("explain", "deadlock", "--before").stdout == example.before
    assert pallasim("explain", "deadlock", "--after").stdout == example.after
    assert pallasim("explain", "deadlock", "--after", "--json").exit_code == 2


def test_starts_without_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "pallasim", "explain", "--json", MESSAGE]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == pallasim("explain", "--json", MESSAGE).stdout
    imported = re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE)
    assert "pallasim" in imported
    assert not {"jax", "numpy", "rich", "jinja2", "re2", "typer"} & set(imported)


def test_json_is_a_list_of_whole_records():
    [record] = json.loads(pallasim("explain", "--json", MESSAGE).stdout)
    assert tuple(record) == FIELDS
    assert (record["slug"], record["errorClass"], record["schemaVersion"]) == ("store-dtype-mismatch", "ValueError", 2)
    assert re.search(record["messagePattern"], MESSAGE).groups()[:2] == ("bfloat16", "float32")


def test_exported_records_match_their_messages_and_can_be_read_back(tmp_path):
    assert pallasim("catalog", "export", tmp_path).exit_code == 0
    listed = json.loads(pallasim("catalog", "export").stdout)
    assert len({record["id"] for record in listed}) == len(catalog.entries())
    for entry, record in zip(catalog.entries(), listed, strict=True):
        assert json.loads((tmp_path / f"{entry.code}.json").read_text())["record"] == record
        assert not entry.message or re.search(record["messagePattern"], entry.shown_message), entry.code
    result = pallasim("explain", "--json", "--records", tmp_path, MESSAGE)
    assert [record["tags"][-1] for record in json.loads(result.stdout)] == ["reproduced", "unverified"]
    assert result.stderr == ""


def test_export_names_a_place_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    result = pallasim("catalog", "export", tmp_path / "file")
    assert (result.exit_code, "cannot write" in result.stderr) == (2, True)


@pytest.mark.parametrize("text", ["Flux capacitor\nB overflowed", "Flux capacitor B burst", "flux-overflow"])
def test_other_peoples_records_are_shown_as_unverified(records, text):
    result = pallasim("explain", "--records", records(), text)
    assert result.exit_code == 0
    assert result.stdout.startswith("flux-overflow (unverified)")
    assert "raise SystemExit(9)" in result.stdout


@pytest.mark.parametrize("layout", ["{0}", "[{0}, {0}]", "{0}\r\n\r\n{0}\r\n", '\ufeff{{"record": {0}}}'])
def test_records_come_bare_wrapped_listed_or_one_a_line(records, layout):
    result = pallasim("explain", "--json", "--records", records(layout.format(json.dumps(RECORD))), "flux-overflow")
    assert [tuple(record) for record in json.loads(result.stdout)] == [FIELDS] * layout.count("{0}")


@pytest.mark.parametrize("pattern", ["(a+)+$", "(a|aa)*b", r"(a*)*\1b", "(.+?)", "^", ".*a.*"])
def test_a_hostile_or_vacuous_pattern_neither_hangs_nor_matches(records, pattern):
    assert pallasim("explain", "--records", records(messagePattern=pattern), "a" * 5000 + "!").exit_code == 1


def test_a_record_cannot_drive_the_terminal(records):
    result = pallasim("explain", "--records", records(documentation="\x1b]0;title\x07"), "flux-overflow")
    assert "\N{REPLACEMENT CHARACTER}]0;title\N{REPLACEMENT CHARACTER}" in result.stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"record": {', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deeply nested"),
        ("", "holds no record"),
        ("[3]", "record 1: expected a JSON object"),
        (json.dumps(RECORD | {"errorMessage": None}), '"errorMessage" is missing'),
        (json.dumps(RECORD | {"schemaVersion": 3}), '"schemaVersion" is 3'),
        (json.dumps(RECORD | {"solutions": "Use less."}), '"solutions" must be a list'),
        (json.dumps(RECORD | {"messagePattern": 7}), '"messagePattern" must be a string'),
        (json.dumps(RECORD | {"messagePattern": "Flux (a"}), '"messagePattern" is not a regular expression'),
    ],
)
def test_a_malformed_file_is_named_with_its_cause(records, content, cause):
    bad = records(content, "bad.json")
    alone = pallasim("explain", "--records", bad, "flux-overflow")
    records()
    among_others = pallasim("explain", "--records", bad.parent, "flux-overflow")
    assert (alone.exit_code, among_others.exit_code) == (2, 0)
    for result in (alone, among_others):
        assert f"{bad}: " in result.stderr
        assert cause in result.stderr
