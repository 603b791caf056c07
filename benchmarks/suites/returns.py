"""Each return estimator against TorchRL and Tianshou."""

from benchmarks.tables import NotRun, Row, Table, ours, peer

ESTIMATORS = "gae", "td0", "td1", "td_lambda", "vtrace", "return_to_go"
MASKS = (
    "`td1` and `td_lambda` prepare masks in NumPy before their compiled loop, so that a NaN after the end of an "
    "episode cannot reach the steps before it. Only Tianshou's compiled loop is timed."
)
CHECKS = (
    "With a single environment, briskrl spends most of its time checking and aligning the arguments. Only Tianshou's "
    "private compiled loop is timed, which checks nothing."
)
SELECTS = (
    "At a terminal step, briskrl replaces `next_value` with 0 instead of multiplying it by 0. That is slower, but a "
    "NaN there cannot reach the target."
)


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
        """Each row names the estimator and the size of the rollout, as steps x environments. The data is float32,
and there is one thread. Each peer gets the data in its own layout, and must first give the same values as briskrl.
TorchRL works on tensors. Tianshou works on arrays, and only its compiled inner loop is timed, without the buffer
look-ups that its public function adds.""",
        [row(name, envs) for envs in (32, 1) for name in ESTIMATORS],
        unit="µs",
        seconds=0.015,
        reasons={
            ("`td[1_]*, 512 x 32", "Tianshou"): MASKS,
            ("* x 1", "Tianshou"): CHECKS,
            ("`td0`*", "TorchRL"): SELECTS,
        },
    )
]
