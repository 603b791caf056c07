"""A training run of ours as work to be timed."""

from benchmarks.steppers import own


def open_run(stack, algo, env, **settings):
    try:
        from briskrl.training.loop import Run
    except ModuleNotFoundError:  # A comparison of commits also runs this against the release's layout.
        from briskrl.training.run import Run

    return own(stack, Run(algo, env, **settings | {"steps": 10**12}))


def rounds(run, learning=True):
    """Warms `run` up. Without `learning`, a round only collects."""

    def work():
        before = run.agent.steps
        if learning:
            run.advance()
            run.metrics  # noqa: B018 (waits for the device)
        else:
            run.collect()
        return run.agent.steps - before

    while learning and run.agent.updates < 10:
        work()
    return work
