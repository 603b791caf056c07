"""The commands that read stored runs: `eval`, `export`, `plot` and `compare`. Training ends with that evaluation."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import briskrl
from briskrl.cli import only_our_output
from briskrl.cli.options import Parser, json_object
from briskrl.runs.arguments import load_object, merged_env_kwargs


def run_eval(argv: Sequence[str]) -> None:
    parser = Parser("eval", "Plays whole episodes with a run's agent, and reports their mean return.")
    parser.add_run(best=True)
    add = parser.add_argument
    add(
        "--episodes",
        metavar="N",
        type=float,
        default=100,
        help="the number of episodes to play (default: 100)",
    )
    add("--seed", metavar="S", type=int, default=0, help="the seed of the environments (default: 0)")
    add(
        "--stochastic",
        action="store_true",
        default=False,
        help="sample actions as in training, instead of taking the best",
    )
    add(
        "--workers",
        metavar="N",
        type=int,
        help="the number of processes that step the environments; 0 keeps them in this one (default: the run's)",
    )
    add("--json", action="store_true", default=False, help="print the result as JSON")
    add(
        "--opponent",
        metavar="X",
        help="in a two-player game, the other player: random, self, a run's folder or an agent's file "
        "(default after self-play: random)",
    )
    add(
        "--video",
        metavar="FILE",
        nargs="?",
        const="",
        help="record a video of one episode (default: DIR/episode.mp4)",
    )
    add(
        "--env-kwargs",
        metavar="JSON",
        type=json_object,
        help="keyword arguments for the environment, as a JSON object; they override the run's",
    )
    parser.add_code("algo", "env", "network", "wrappers")
    args = parser.read(argv)

    with only_our_output() if args["json"] else nullcontext(), naming_the_flag():
        agent = _stored_agent(args)
        env, options = _environment(agent._record(), args)
        seed, deterministic = args["seed"], not args["stochastic"]
        if "video" in args:
            from briskrl.runs.video import film

            source = Path(args["run_dir"]).expanduser()
            beside = source.with_suffix(".mp4") if source.is_file() else source / "episode.mp4"
            path = Path(args["video"] or beside).expanduser()
            film(
                partial(agent.step, deterministic=deterministic),
                env,
                path,
                seed=seed,
                env_kwargs=options.get("env_kwargs"),
                wrappers=agent.wrappers(options["wrappers"]),
            )
            print(f"Video: {path}")
        options["opponent"] = _opponent(agent, args)
        options["workers"] = args.get("workers", options.get("workers", "auto"))
        result = briskrl.evaluate(agent, env, args["episodes"], seed, deterministic=deterministic, **options)
    if not args["json"]:
        print(f"After {agent.steps:,} steps: {result}")
        return
    low, high = (None if math.isnan(end) else end for end in result.interval)
    report = {
        "steps": agent.steps,
        "episodes": len(result.returns),
        "mean": result.mean,
        "interval": [low, high],
        "success_rate": result.success_rate,
    }
    if result.agent_returns:
        report["agent_means"] = {str(name): mean for name, mean in result.agent_means.items()}
    print(json.dumps(report | {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}))


@contextmanager
def naming_the_flag() -> Iterator[None]:
    """A run holds only its environment's id, and not the package that registered it."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith("Unknown environment"):
            error.add_note("A run stores only its environment's id. Give the environment with --env.")
        raise


def _stored_agent(args: dict[str, Any]) -> Any:
    names = {"run_dir", "algo", "network", "best", "checkpoint", "allow_pickle"}
    return briskrl.load(**{name: args[name] for name in args.keys() & names})


def _opponent(agent: Any, args: dict[str, Any]) -> Any:
    stored = agent._record().arguments
    played_itself = isinstance(stored.get("policies"), dict) and stored.get("opponents") is not None
    name = args.get("opponent", "random" if played_itself and hasattr(agent, "policies") else "self")
    if name in ("random", "self"):
        return None if name == "self" else name
    return _stored_agent({"run_dir": name} | {key: args[key] for key in args.keys() & {"algo", "network"}})


def train_and_evaluate(options: dict[str, Any]) -> float:
    return conclude(briskrl.train(**options), options)


def conclude(agent: Any, args: dict[str, Any]) -> float:
    """Prints the evaluation that follows training, and returns its mean."""
    from briskrl.runs.record import Record

    print(f"Saved in {args['run_dir']}", flush=True)
    env, options = _environment(Record.read(Path(args["run_dir"]).expanduser()), args, prefer_eval_env=True)
    result = briskrl.evaluate(agent, env, **options, opponent=_opponent(agent, {}))
    print(f"Evaluation{' against random moves' * (result.seats is not None)}: {result}")
    return result.mean


def _environment(
    record: Any, args: dict[str, Any], prefer_eval_env: bool = False
) -> tuple[Any, dict[str, Any]]:
    """The run's environment, or the one that `args` names, and the options of `evaluate` that go with it."""
    eval_env = record.recall(["eval_env"], args).get("eval_env") if prefer_eval_env else None
    names = ["wrappers", "workers", "timeout_s"] + ["env", "env_kwargs"] * (eval_env is None)
    options = record.recall(names, args | {"workers": None})
    if "env_kwargs" in args and "env_kwargs" in options and record.is_named("env", options["env"]):
        options["env_kwargs"] = merged_env_kwargs(record.arguments.get("env_kwargs"), args["env_kwargs"])
    options["wrappers"] = [load_object(wrapper) for wrapper in options.get("wrappers", ())]
    return options.pop("env", eval_env), options


def run_export(argv: Sequence[str]) -> None:
    parser = Parser(
        "export",
        "Writes a run's agent as one file, which includes its normalisation and action scaling. A .safetensors file "
        "is for briskrl to load. An .onnx file holds only the policy, for other programs to run.",
    )
    parser.add_run(best=True)
    parser.add_argument("out", metavar="OUT", help="the file to write, which ends in .safetensors or .onnx")
    parser.add_code("algo", "network")
    args = parser.read(argv)
    if not (out := args["out"]).lower().endswith((".onnx", ".safetensors")):
        raise ValueError(f"{out} does not end in .onnx or .safetensors. Write: briskrl export DIR OUT.onnx")

    agent = _stored_agent(args)
    if out.lower().endswith(".onnx"):
        from briskrl.interop.onnx_export import files_of

        briskrl.export(agent, out)
        out = ", ".join(map(str, files_of(agent, out)))
    else:
        agent.save(out)
    print(f"Wrote {out}: the policy after {agent.steps:,} steps.")


def run_compare(argv: Sequence[str]) -> None:
    parser = Parser(
        "compare",
        "Compares experiments by the last value of a metric in each of their seeds. It reports each experiment's "
        "interquartile mean. For each pair of experiments, it reports the probability that a seed of the first scores "
        "higher than a seed of the second. Both come with 95% bootstrap intervals.",
    )
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", type=Path, help="a folder with the seeds of one experiment")
    add(
        "--metric",
        metavar="NAME",
        default="test_return",
        help="the metric, which is a column of metrics.csv (default: test_return)",
    )
    add("--json", action="store_true", default=False, help="print the result as JSON")
    args = parser.read(argv)

    from briskrl.runs.comparison import LEAST_SEEDS, compare

    report = compare([folder.expanduser() for folder in args["folders"]], args["metric"])
    if args["json"]:
        print(json.dumps(report))
        return
    groups, pairs = report["groups"], report["pairs"]
    # Enough decimals for four digits of the largest score, and never fewer than two.
    largest = max(abs(run["score"]) for group in groups for run in group["runs"])
    score = f"{{:,.{max(2, 3 - math.floor(math.log10(largest or 1)))}f}}".format
    rows = [("Folder", "Seeds", "Steps", f"IQM of {args['metric']}", "95% interval")]
    for group in groups:
        steps = sorted({run["steps"] for run in group["runs"]})
        span = f"{steps[0]:,}" + f" to {steps[-1]:,}" * (len(steps) > 1)
        rows.append((group["dir"], str(group["seeds"]), span, score(group["iqm"]), _span(group, score)))
    _print_table(rows, "<>>>>")
    if pairs:
        rows = [("A", "B", "P(A > B)", "95% interval", "Verdict")]
        for pair in pairs:
            verdict = "A is " * (pair["verdict"] in ("higher", "lower")) + pair["verdict"]
            share = "{:.0%}".format
            chance = share(pair["probability_of_improvement"])
            rows.append((pair["first"], pair["second"], chance, _span(pair, share), verdict))
        print()
        _print_table(rows, "<<>><")
    if few := [group["dir"] for group in groups if group["too_few_seeds"]]:
        print(
            f"\nThere are too few seeds in {', '.join(few)} to trust the intervals. Train at least {LEAST_SEEDS}."
        )


def _span(result: dict[str, Any], form: Callable[[float], str]) -> str:
    return "none" if None in result["interval"] else " to ".join(map(form, result["interval"]))


def _print_table(rows: Sequence[Sequence[str]], alignments: str) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip())


def run_plot(argv: Sequence[str]) -> None:
    parser = Parser(
        "plot",
        "Plots a metric of several runs. Runs that differ only in their seed are drawn as one line, which is their "
        "interquartile mean. The band around the line is its 95% bootstrap interval.",
    )
    add = parser.add_argument
    add(
        "folders",
        metavar="DIR",
        nargs="+",
        type=Path,
        help="the folders of runs, or folders that contain them",
    )
    add(
        "--metric",
        metavar="NAME",
        default="return",
        help="the metric, which is a column of metrics.csv (default: return)",
    )
    add("--x", choices=["steps", "seconds"], default="steps", help="the horizontal axis (default: steps)")
    add(
        "--out",
        metavar="FILE",
        type=Path,
        default=Path("plot.png"),
        help="the file to write: .png, .svg or .pdf (default: plot.png)",
    )
    args = parser.read(argv)

    from briskrl.runs.plots import plot

    out = args["out"].expanduser()
    out = out if out.suffix else out.with_suffix(".png")
    figure = plot([folder.expanduser() for folder in args["folders"]], args["metric"], args["x"])
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)
    print(f"Wrote {out}")
