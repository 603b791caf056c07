"""`briskrl export DIR OUT.onnx`."""

from collections.abc import Sequence

from briskrl.cli.eval import stored_agent
from briskrl.cli.options import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser("export", "Writes a run's policy as ONNX, with its normaliser and action scaling inside.")
    parser.add_run()
    parser.add_argument("out", metavar="OUT.onnx", help="the file to write")
    parser.add_argument("--best", action="store_true", help="take the best checkpoint, and not the latest")
    parser.add_code("algo", "network")
    args = parser.read(argv)
    if not args["out"].lower().endswith(".onnx"):
        raise ValueError(f"{args['out']} does not end in .onnx. Write: briskrl export DIR OUT.onnx")

    from briskrl import export

    agent = stored_agent(args)
    export(agent, args["out"])
    print(f"Wrote {args['out']}: the policy after {agent.steps:,} steps.")
