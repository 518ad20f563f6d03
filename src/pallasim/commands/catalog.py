"""`pallasim catalog`: list the entries, export them as records, and generate the error reference."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pallasim.catalog import entries
from pallasim.catalog.records import to_record
from pallasim.report.entry_reference import reference_pages

app = typer.Typer(help="List, export or document the catalogue of errors.", no_args_is_help=True)


@app.command("list")
def list_entries() -> None:
    """Print every entry's code and title."""
    width = max(len(entry.code) for entry in entries())
    typer.echo("\n".join(f"{entry.code:{width}}  {entry.title}" for entry in entries()))


@app.command()
def export(
    directory: Annotated[Path | None, typer.Argument(help="Write CODE.json for each entry here.")] = None,
) -> None:
    """Write the catalogue as ErrLookup records: a file each, or with no directory one JSON list on standard output."""
    from importlib.metadata import version

    records = [to_record(entry) for entry in entries()]
    if directory is None:
        typer.echo(json.dumps(records, indent=2))
        return
    dataset = {"datasetVersion": f"pallasim-{version('pallasim')}"}
    _write(directory, {f"{r['slug']}.json": json.dumps({"record": r} | dataset, indent=2) + "\n" for r in records})


@app.command()
def docs(directory: Annotated[Path, typer.Argument(help="The documentation's root.")] = Path("docs")) -> None:
    """Generate the error reference: errors.md and a page a topic under errors/."""
    _write(directory, reference_pages(entries()))


def _write(directory: Path, files: dict[str, str]) -> None:
    try:
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        typer.echo(f"pallasim catalog: cannot write {error.filename}: {error.strerror}", err=True)
        raise typer.Exit(2) from error
    typer.echo(f"Wrote {len(files)} files under {directory}.", err=True)
