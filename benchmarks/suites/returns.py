"""Each return estimator against TorchRL and Tianshou."""

from benchmarks.tables import NotRun, Row, Table, ours, peer

ESTIMATORS = "gae", "td0", "td1", "td_lambda", "vtrace", "return_to_go"


def estimating(library, name, envs, **options):
    def build(stack):
        import torch

        from benchmarks.parts import estimators

        if (library, name) == ("tianshou", "vtrace"):
            raise NotRun("Tianshou has no V-trace")
        torch.set_num_threads(1)
        estimate = getattr(estimators, library)(name, envs, **options)
        if library != "briskrl":
            estimators.check(estimate, name, envs)

        def work():
            estimate()
            return 1

        return work

    return build


def row(name, envs):
    forms = {"loop": False, "vectorised": True} if name in ("gae", "td1", "td_lambda") else {"": False}
    contenders = [
        ours("briskrl", estimating("briskrl", name, envs)),
        ours("On tensors", estimating("briskrl", name, envs, tensors=True)),
        *(
            peer("TorchRL", estimating("torchrl", name, envs, vectorised=x), form)
            for form, x in forms.items()
        ),
        peer("Tianshou", estimating("tianshou", name, envs)),
    ]
    return Row(f"`{name}`, 512 x {envs}", contenders, headline="GAE" if (name, envs) == ("gae", 32) else "")


TABLES = [
    Table(
        "estimators",
        "Return estimators",
        """Steps x environments in float32, on one thread. Each peer gets the data already in its own layout,
and must first give briskrl's values. TorchRL works on tensors. Tianshou works on arrays, and its figure is
its compiled scan alone, without the look-ups in a buffer that its public function adds.""",
        [row(name, envs) for envs in (32, 1) for name in ESTIMATORS],
        unit="µs",
        seconds=0.015,
        reasons={
            (
                "`td[1_]*, 512 x 32",
                "Tianshou",
            ): "These two prepare masks and factors in NumPy before the scan that "
            "they share with GAE, so that a NaN behind an episode's end cannot leak. "
            "Tianshou's figure is its scan alone.",
            (
                "* x 1",
                "Tianshou",
            ): "On so few numbers, most of the time goes to checking and aligning the arguments. "
            "The peer's figure is its private scan, which checks nothing.",
            (
                "`td0`*",
                "TorchRL",
            ): "A terminal step's `next_value` is selected away and not multiplied by 0, so that "
            "a NaN there cannot reach a target. Selecting is slower.",
        },
    )
]
