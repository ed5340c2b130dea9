"""Gives sphinx-argparse every command as one parser. The command line itself builds only the one that it runs."""

from argparse import ArgumentParser

from benchmarks.mind import cli


def parser() -> ArgumentParser:
    whole = ArgumentParser()
    commands = whole.add_subparsers()
    for name, about in cli.COMMANDS.items():
        commands.add_parser(name, help=about, parents=[cli.parser(name)], add_help=False)
    return whole
