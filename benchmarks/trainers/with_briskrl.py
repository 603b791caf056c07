"""briskrl, through the loop that `train` runs."""

from contextlib import closing

import briskrl


def training(stack, workload, device="cpu", **settings):
    env = briskrl.TorchPendulum(workload.settings.num_envs, device) if workload.in_torch else workload.env
    rounds = briskrl.train_iter(
        workload.algo, env, device=device, progress=False, **workload.options | settings
    )
    run = next(stack.enter_context(closing(rounds)))

    def work():
        before = run.agent.steps
        goal = (before // workload.turn_steps + 1) * workload.turn_steps
        while run.agent.steps < goal:
            next(rounds)
        return run.agent.steps - before

    return work


def to_target(workload, seed, score):
    """The steps until an evaluation reaches `score`, or the whole run's."""
    options = {"seed": seed, "device": "cpu", "progress": False, "target_return": score}
    return briskrl.train(workload.algo, workload.env, **workload.options | options).steps


def until(goal, seed, judge):
    def check(run):
        if judge.is_due(run.agent.steps) and judge.ends(run.agent.steps, run.agent.act_batch):
            run.stop()

    options = {"callback": check, "eval_every_steps": 0, "progress": False}
    briskrl.train(goal.algo, goal.env, steps=goal.steps, seed=seed, **options)
