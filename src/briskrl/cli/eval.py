"""`briskrl eval DIR`."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from briskrl.cli.environment import json_object
from briskrl.cli.options import Parser
from briskrl.cli.output import only_our_output


def main(argv: Sequence[str]) -> None:
    parser = Parser("eval", "Plays whole episodes with a run's agent, and reports their mean return.")
    parser.add_run()
    add = parser.add_argument
    add("--episodes", metavar="N", type=float, default=100, help="episodes to play (default: 100)")
    add("--seed", metavar="S", type=int, default=0, help="of the environments (default: 0)")
    add("--best", action="store_true", help="take the best checkpoint, and not the latest")
    add("--stochastic", action="store_true", default=False, help="draw actions as in training")
    add("--json", action="store_true", default=False, help="print the result as JSON")
    add("--video", metavar="FILE", nargs="?", const="", help="film one episode (default: DIR/episode.mp4)")
    add(
        "--env-kwargs",
        metavar="JSON",
        type=json_object,
        help="arguments of the environment, if not the run's",
    )
    parser.add_code("algo", "env", "network", "wrappers")
    args = parser.read(argv)

    from briskrl import evaluate

    with only_our_output() if args["json"] else nullcontext():
        agent = stored_agent(args)
        env, options = _environment(args)
        playing = {"seed": args["seed"], "deterministic": not args["stochastic"]}
        if "video" in args:
            from briskrl.training.video import film

            path = Path(args["video"] or Path(args["run_dir"], "episode.mp4")).expanduser()
            film(
                agent,
                env,
                path,
                env_kwargs=options.get("env_kwargs"),
                wrappers=options["wrappers"],
                **playing,
            )
            print(f"Video: {path}")
        result = evaluate(agent, env, args["episodes"], **playing, **options)
    if not args["json"]:
        print(f"After {agent.steps:,} steps: {result}")
        return
    low, high = (None if math.isnan(end) else end for end in result.interval)
    report = {
        "steps": agent.steps,
        "episodes": len(result.returns),
        "mean": result.mean,
        "interval": [low, high],
    }
    print(json.dumps(report | {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}))


def stored_agent(args: dict[str, Any]) -> Any:
    from briskrl import load

    return load(
        **{name: args[name] for name in args.keys() & {"run_dir", "algo", "network", "best", "allow_pickle"}}
    )


def conclude(agent: Any, args: dict[str, Any]) -> float:
    """Prints the evaluation that follows training, and returns its mean."""
    from briskrl import evaluate

    print(f"Saved in {args['run_dir']}", flush=True)
    env, options = _environment(args, prefer_eval_env=True)
    result = evaluate(agent, env, **options)
    print(f"Evaluation: {result}")
    return result.mean


def _environment(args: dict[str, Any], prefer_eval_env: bool = False) -> tuple[Any, dict[str, Any]]:
    """The run's environment, or the one that `args` names, and the options of `evaluate` that go with it."""
    from briskrl.training.names import load_object
    from briskrl.training.record import Record

    record = Record.read(Path(args["run_dir"]).expanduser())
    eval_env = record.recall(["eval_env"], args).get("eval_env") if prefer_eval_env else None
    names = ["wrappers", "workers", "timeout_s"] + ["env", "env_kwargs"] * (eval_env is None)
    options = record.recall(names, args | {"workers": None})
    options["wrappers"] = [load_object(wrapper) for wrapper in options.get("wrappers", ())]
    return options.pop("env", eval_env), options
