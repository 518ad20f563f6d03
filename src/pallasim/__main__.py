"""The entry point of the `pallasim` command."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["explain"]:  # answered before Typer loads, which takes longer than the search
        from pallasim.commands.explaining import answer_directly

        if (status := answer_directly(sys.argv[2:])) is not None:
            sys.exit(status)
    from pallasim import cli

    cli.main()


if __name__ == "__main__":
    main()
