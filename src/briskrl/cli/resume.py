"""`briskrl resume DIR`."""

from collections.abc import Sequence

from briskrl.algos.settings import CHANGEABLE, Settings
from briskrl.cli.eval import conclude
from briskrl.cli.options import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "resume", "Goes on from a run's latest checkpoint. Name your own code again, with the flags."
    )
    parser.add_run()
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.add_argument("--dataset", metavar="X", help="an offline run's dataset, if it has moved")
    parser.add_code("algo", "env", "eval_env", "network", "wrappers", "callback")
    parser.add_settings(Settings, "These may change. --steps is the new total.", CHANGEABLE)
    options = parser.read(argv)

    from briskrl import resume

    conclude(resume(progress=not options.pop("quiet", False), **options), options)
