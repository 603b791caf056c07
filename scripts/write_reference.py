"""Writes docs/reference from the code: the public names, the settings and the commands.

Run it as `python scripts/write_reference.py`, after changing a public name, a setting, a preset or a flag.
"""

import argparse
import inspect
import pkgutil
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from unittest import mock

import briskrl
from briskrl import algos, cli
from briskrl.algos.fields import describe
from briskrl.algos.settings import CHANGEABLE
from briskrl.training import presets

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Change the code or that script, and run it again. -->"

# For each page, its title and its names. A module stands for every name in its `__all__`. A name in brackets is a class
# whose objects users are given, but which they do not import.
API = {
    "training": (
        "Training and agents",
        "train train_iter resume load evaluate Agent (training.team.TeamAgent) (training.loop.Run) "
        "(training.evaluation.Evaluation)",
    ),
    "environments": (
        "Environments",
        "make_vec (envs.vector.VectorEnv) EnvError TorchEnv TorchCartPole TorchPendulum wrappers spaces",
    ),
    "collecting": ("Collecting", "Collector ParallelCollector Policy Rollout (collect.rollout.Episodes)"),
    "replay": (
        "Replay buffer and datasets",
        "ReplayBuffer (replay.batch.Batch) interop.d4rl interop.minari",
    ),
    "algorithms": ("Algorithms", "algos"),
    "returns": ("Return estimators", "returns"),
    "losses": ("Losses", "losses"),
    "networks": ("Parts of networks", "nn"),
    "compiling": ("Compiling", "jit (compiler.step.Step)"),
    "interop": ("Export and other libraries", "export from_sb3 as_sb3 as_tianshou as_torchrl"),
}
ABOUT = {
    "algorithms": "Pass one of these classes to `briskrl.train`, or derive your own from it and override a method, as "
    "[Changing an algorithm](../../changing.md) shows. `loss`, `critic_loss`, `actor_loss` and `value_loss` return a "
    "scalar tensor and a dict of metrics. [Settings](../settings.md) lists each algorithm's settings.",
    "networks": "These are the parts that the built-in algorithms are made of. Use them in "
    "[an algorithm of your own](../../changing.md).",
}
# The members to show, of classes whose other members are for briskrl's own use.
MEMBERS = {
    "Run": ["metrics", "seconds", "stop"],
    "Step": ["explain"],
    "TorchCartPole": [],
    "TorchPendulum": [],
    "VectorEnv": ["reset", "step", "send", "recv", "call", "get_attr", "set_attr"],
    "Adam": ["minimize", "set_lr"],
    "TeamAgent": ["act", "act_batch", "step"],
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def page(title, *parts):
    return "\n\n".join([f"# {title}", NOTICE, *filter(None, parts)]) + "\n"


def sentence(text):
    """A line of `--help` as a sentence of Markdown."""
    text = re.sub(
        r"(?<![\w`-])(\w+_\w+|lr(?![=\w])|--[\w-]+|[\w/]+\.py:\w+)", r"`\1`", " ".join(text.split())
    )
    return f"{text[0].upper()}{text[1:].rstrip('.')}." if text else ""


def entries(names):
    """`(label, object)` for each name on a page of `API`."""
    for name in names.split():
        found = pkgutil.resolve_name(f"briskrl.{name.strip('()')}")
        if inspect.ismodule(found):
            yield from ((f"briskrl.{name}.{member}", getattr(found, member)) for member in found.__all__)
        else:
            yield found.__name__ if name.startswith("(") else f"briskrl.{name}", found


def is_settings(thing):
    return isinstance(thing, type) and issubclass(thing, algos.Settings)


def algorithm_of(thing):
    """The name of the built-in algorithm whose class of settings `thing` is, if there is one."""
    return next((name for name in algos.ALGORITHMS if algos.settings_class(name) is thing), None)


def home(thing):
    return f"{thing.__module__}.{thing.__qualname__}"


def directive(label, thing):
    """What asks mkdocstrings for the signature and the docstrings of `thing`."""
    options = {"heading": label, "toc_label": thing.__name__}
    if thing.__name__ in MEMBERS:
        options["members"] = options["inherited_members"] = MEMBERS[thing.__name__]
    elif is_settings(thing):
        options |= {"members": "false", "inherited_members": "false", "merge_init_into_class": "false"}
    elif isinstance(thing, type) and algos.Algorithm in thing.__mro__[1:]:
        options["filters"] = ["!^_", *(f"!^{name}$" for name in vars(algos.Algorithm) if name[0] != "_")]
    return "\n".join([f"::: {home(thing)}", "    options:", *(f"      {k}: {x}" for k, x in options.items())])


def index_line(stem, label, thing):
    if name := algorithm_of(thing):
        return [f"[`{label}`](settings.md#{name})", f"The settings of `{name}`."]
    call = ""
    if stem in ("losses", "returns"):
        arguments = inspect.signature(thing).parameters.values()
        call = inspect.Signature([argument.replace(annotation=argument.empty) for argument in arguments])
    return [f"[`{label}{call}`](api/{stem}.md#{home(thing)})", thing.__doc__.partition("\n")[0]]


def rank(entry):
    """Puts the built-in algorithms first, and the settings last."""
    names, (_, thing) = [name for _, name, _ in algos.ALGORITHMS.values()], entry
    return is_settings(thing), names.index(thing.__name__) if thing.__name__ in names else len(names)


def api_pages():
    index = []
    for stem, (title, names) in API.items():
        found = sorted(entries(names), key=rank)
        index += [f"## {title}", table(["Name", "Summary"], [index_line(stem, *entry) for entry in found])]
        about = inspect.getdoc(getattr(briskrl, stem)) if stem in ("losses", "returns") else ABOUT.get(stem)
        shown = [directive(label, thing) for label, thing in found if not algorithm_of(thing)]
        yield f"api/{stem}.md", page(title, about, *shown)
    about = (
        "This page lists every public name. Each links to its arguments and members, which the built site shows, and "
        "which `help(name)` shows in Python. A name without `briskrl.` is a class whose objects briskrl gives to you, "
        "so you do not need to import it. [Settings](settings.md) has the settings that `train` takes."
    )
    yield "api.md", page("Python API", about, *index)


def literal(value):
    return (
        "`"
        + (f"{value:_}" if type(value) is int and value >= 10_000 else repr(value)).replace("'", '"')
        + "`"
    )


def setting_lines(cls):
    return [
        [f"`{field.name}`", literal(field.default), sentence(describe(cls, field.name)["help"])]
        for field in fields(cls)
    ]


def preset_table(name):
    kinds = {
        "{}": presets.PRESETS,
        "{}, with `init`": presets.FINE_TUNING,
        "Any with {}": presets.SPACE_DEFAULTS,
    }
    rows = [
        [form.format(key), ", ".join(f"`{setting}={literal(x)[1:]}" for setting, x in values.items())]
        for form, tables in kinds.items()
        for key, values in tables.get(name, {}).items()
    ]
    return rows and f"The presets of `{name}`:\n\n{table(['Environment', 'Settings'], rows)}"


def settings_page():
    lines = {name: setting_lines(algos.settings_class(name)) for name in algos.ALGORITHMS}
    common = [line for line in lines["ppo"] if all(line in own for own in lines.values())]
    header = ["Setting", "Default", "Meaning"]
    families = "\n".join(f"- {family}: {', '.join(names)}." for family, names in presets._FAMILIES.items())
    sections = []
    for name, own in lines.items():
        module, cls, settings = algos.ALGORITHMS[name]
        link = f"[`briskrl.algos.{cls}`](api/algorithms.md#briskrl.algos.{module}.{cls})"
        sections += [
            f"## `{name}`",
            f"The class is {link}, and its settings are `briskrl.algos.{settings.__name__}`. It also has "
            "[the settings of every run](#settings-of-every-run).",
            table(header, [line for line in own if line not in common]),
            preset_table(name),
        ]
    return page(
        "Settings",
        "A setting is a keyword argument of `briskrl.train`, a flag of `briskrl train`, and a key in a config file. As "
        "a flag, it has hyphens in place of underscores: `rollout_steps=64` is `--rollout-steps 64`, and "
        "`hidden=(64, 64)` is `--hidden 64 64`. The arguments that are not settings, such as `run_dir` and `network`, "
        f"are described with [`briskrl.train`](api/training.md#{home(briskrl.train)}).",
        "The first table has the settings whose defaults are the same for every algorithm. Each algorithm then has "
        "a table with the rest: " + ", ".join(f"[`{name}`](#{name})" for name in lines) + ".",
        "A [preset](#presets) can replace a default. A value that you pass always wins. In Python, `steps` must "
        "always be given.",
        "## Settings of every run",
        table(header, common),
        "These settings can change when a run is resumed: "
        + ", ".join(f"`{name}`" for name in CHANGEABLE)
        + ".",
        "## Presets",
        "A preset is a set of tuned settings for an environment, which `train` applies by itself. Each algorithm's "
        "presets are listed under its settings. An environment's own preset overrides that of its family, which "
        'overrides the rows for "any" environment with such spaces. With `init`, a row that says so is used in place '
        "of the environment's preset. The families are:",
        f"{families}\n- atari: every Atari id.\n- mpe: PettingZoo's {' and '.join(presets._MPE)}.",
        *sections,
    )


def parser_of(*command):
    """The parser that would print the command's help."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        suppress(SystemExit),
    ):
        cli.main([*command, "--help"])
    return print_help.call_args.args[0]


def flag_table(parser):
    formatter = argparse.HelpFormatter("")
    shown = [action for action in parser._actions if action.dest != "help"]
    rows = [[f"`{formatter._format_action_invocation(x)}`", sentence(x.help % {})] for x in shown]
    return table(["Argument", "Meaning"], rows)


def commands_page():
    sections = []
    for name in cli.COMMANDS:
        parser = parser_of(name)
        usage = " ".join(x.metavar + " ..." * (x.nargs == "+") for x in parser._get_positional_actions())
        usage = f"```sh\nbriskrl {name} {usage} [options]\n```"
        sections += [f"## `briskrl {name}`", usage, parser.description, flag_table(parser)]
        if name == "train":
            sections.append("Every [setting](settings.md) of the algorithm is a flag too, as in `--lr 1e-3`.")
    summaries = [
        [f"[`briskrl {x}`](#briskrl-{x})", sentence(about)] for x, (_, about) in cli.COMMANDS.items()
    ]
    return page(
        "Commands",
        table(["Command", "What it does"], summaries),
        "`briskrl COMMAND --help` prints the same information as this page. `python -m briskrl` is the same as "
        "`briskrl`. To see the full traceback of an error, put `--traceback` before the command.",
        *sections,
    )


def pages():
    """`{path within docs/reference: text}`."""
    return {**dict(api_pages()), "settings.md": settings_page(), "commands.md": commands_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        (FOLDER / path).write_text(text, encoding="utf-8")
