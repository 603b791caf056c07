"""The training loop, as an object that advances one round at a time."""

import copy
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from briskrl import algos, devices, tree
from briskrl import wrappers as built_in
from briskrl.algos.algorithm import Algorithm
from briskrl.algos.settings import Settings, builtin_value
from briskrl.collect.actors.parallel import ParallelCollector
from briskrl.collect.collector import Collector, Pauses
from briskrl.collect.rollout import Rollout, join
from briskrl.compiler import Attempt, run_settings
from briskrl.envs.sources import Wrapper, is_atari, wrapper_list
from briskrl.errors import EnvError
from briskrl.nn import ActorPolicy, Randomness
from briskrl.nn.correlated import CorrelatedPolicy
from briskrl.nn.trunk import Network
from briskrl.runs.metrics import OWN, SUCCESS_KEYS, Assigned, InfoMeans, apart, success_rate, successes
from briskrl.spaces import observes_mask
from briskrl.training import limits, presets, team
from briskrl.training.agent import observe_mask
from briskrl.training.evaluation import Evaluation, can_copy, can_wrap
from briskrl.training.feeds import FEEDS, Dataset, GroupReplay, Replay
from briskrl.training.freezing import Freezer
from briskrl.training.magnitudes import Magnitudes, SmallValues, starts_large
from briskrl.training.self_play import Opponents
from briskrl.training.threads import choose_threads
from briskrl.training.transfer import Init

COLLECTOR_OPTIONS = ("env_kwargs", "wrappers", "timeout_s", "restarts")
# Weights go out after each rollout, and that would cost more than a shorter one does.
_LEAST_ASYNC_STEPS = 16


def _update(algo: algos.Algo, data: Any) -> Mapping[str, Any]:
    return algo.update(data)


def _as_floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    floats = {}
    for name, value in metrics.items():
        try:
            floats[name] = float(value)
        except (RuntimeError, TypeError, ValueError):
            found = f"has shape {list(value.shape)}" if hasattr(value, "shape") else f"is {value!r}"
            raise ValueError(
                f"The algorithm's metric {name!r} {found}, but a metric must be one number. Return a scalar from "
                "`loss` or `update`, such as the mean."
            ) from None
    return floats


class Run:
    """A training run in progress. A callback receives it, and `train_iter` yields it.

    The constructor's `options` are the algorithm's settings and the arguments that `train` passes to the collector.

    Attributes:
        agent: The `Agent` that is being trained. `run.agent.steps` is the number of steps so far.
        algo: The algorithm object.
        envs: The collector of the training environments. Use its `call`, `get_attr` and `set_attr` to reach them.
        settings: The settings with which the run started.
        evaluation: The `Evaluation` that was made in this round, or None.
        user_state: A dict for your own state. It is saved with each checkpoint, and restored by `resume`.
    """

    def __init__(self, algo: str | type, env: Any, *, network: Network | None = None, **options: Any) -> None:
        collecting = {name: options.pop(name) for name in COLLECTOR_OPTIONS if name in options}
        settings_class = algos.settings_class(algo)
        # A resume has only the name of its `init`.
        init = options.pop("init") if isinstance(options.get("init"), Init) else None
        chosen = presets.for_env(algo, env, fine_tuning=init is not None) | options
        settings = settings_class.of(**chosen)
        if can_copy(env) or "num_envs" in options:
            collecting["num_envs"] = settings.num_envs
        else:
            settings = replace(
                settings, num_envs=len(env) if isinstance(env, list | tuple) else getattr(env, "num_envs", 1)
            )
        # Spread out, so that neither the next seed's run nor an evaluation shares an environment's seed.
        env_seed, *torch_seeds = (np.random.SeedSequence(settings.seed).generate_state(3) >> 2).tolist()
        self.feed = FEEDS[settings.learns_from](settings)
        self._opened = ExitStack()
        is_builtin = algos.builtin_name(algo) is not None
        self.envs = _training_collector(
            env,
            seed=env_seed,
            copy=False,
            info_keys=None if builtin_value(settings, "hindsight") else settings.info_keys,
            **_collector_options(settings, self.feed.rollout_steps),
            **team.collector_options(settings, is_builtin),
            **collecting,
        )
        try:
            spaces = self.envs.observation_space, self.envs.action_space
            self.is_game = team.is_game(self.envs, settings)
            chosen |= team.decided_settings(self.envs, settings) | {"num_envs": self.envs.num_envs}
            if self.envs.groups:
                chosen = presets.for_agents(algo, self.envs._source.metadata) | chosen
            chosen = presets.for_spaces(algo, *spaces, self.is_game, network is not None) | chosen
            if settings.device == "auto" and hasattr(self.envs, "env_device"):
                chosen["device"] = str(self.envs.env_device)
            if is_builtin and network is None and not settings.normalize_obs and starts_large(self.envs):
                chosen.setdefault("normalize_obs", True)
            if init and self.envs.groups:
                raise ValueError(
                    "init does not support PettingZoo environments. Leave it out. To train the agents of a stored "
                    "run for longer, resume that run with more steps."
                )
            if init:
                chosen |= init.settings(settings_class.of(**chosen), spaces[0], options)
            self.settings = settings_class.of(**chosen)
            limits.check_memory(self.settings, *spaces)
            # Users' code may draw from torch's global generators: these stand in for them.
            self._random: Any = nn.ModuleList([Randomness(torch_seeds[0])])
            self.threads = 1  # while weights are drawn, so that they do not depend on the machine
            with self._own_torch():
                self.algo: algos.Algo = team.make_algorithm(
                    algos.algorithm_class(algo), *spaces, self.settings, network
                )
                self._init_report = None
                if init:
                    self.settings, self._init_report = init.copy_to(self.algo, self.settings, spaces, options)
            # It counts the weights that are trained.
            self.threads, self._acting_threads = choose_threads(self.algo, self.settings)
            self._freezers = [Freezer(each, self.settings) for each in team.members(self.algo).values()]
            if isinstance(self.feed, Replay) and self.envs.groups:
                self.feed = GroupReplay(self.settings)
            if isinstance(self.feed, Dataset):
                self.feed.load(*spaces)
            elif isinstance(self.feed, Replay):
                self.feed.load(self.settings, self.envs, self._opened)
            self.device = torch.device(getattr(self.algo, "device", "cpu"))
            self._acting: Any = (
                _GroupsActing(self.envs, self.algo, self.settings)
                if self.envs.groups
                else _Acting(self.envs, self.algo.policy, self.device, self.settings)
            )
            self._opponents = None
            if self.is_game and builtin_value(self.settings, "opponents"):
                self._opponents = Opponents(self.envs, self.algo.policy, self.settings)
        except BaseException:
            self.close()
            raise
        if self.device.type == "cuda":
            self._random.append(Randomness(torch_seeds[1], self.device))
        normalized = is_builtin and self.settings.normalize_obs
        by_group: Any = spaces[0] if self.envs.groups else {None: spaces[0]}
        own_network = network is not None or not is_builtin
        self._magnitudes = {group: Magnitudes(x, normalized, own_network) for group, x in by_group.items()}
        self._small = {
            group: SmallValues(space, self.settings.steps, own_network and not normalized)
            for group, space in by_group.items()
        }
        self.can_pause = self._acting.can_pause  # whether `collect_with_pauses` serves
        self.agent = team.make_agent(self.algo, *spaces, atari=is_atari(env), seed=settings.seed)
        self.recent_returns: deque[float] = deque(maxlen=100)
        self._successes: deque[float] = deque(maxlen=100)  # of the same episodes
        self._agent_returns: dict[str, deque[float]] = {}  # of each of several agents' own last episodes
        self.episodes = 0
        self.user_state: dict[str, Any] = {}
        self.infos = InfoMeans(self.settings.info_keys)
        self.evaluation: Evaluation | None = None
        self.scores: dict[str, float] = {}  # the latest and the best evaluation
        self._bind_update()
        self._jit = builtin_value(self.settings, "jit")
        self._stopped = False
        self._seconds = 0.0
        self._learned: dict[str, Any] = {}  # the latest value of each metric that an update has returned
        self.assigned = Assigned()
        self._progress_reached = 0.0  # the highest at any update. A higher total lowers `progress`.

    @property
    def finished(self) -> bool:
        target = self.settings.target_return
        reached = target is not None and self.scores.get("test_return", -np.inf) >= target
        return self._stopped or reached or self.agent.steps >= self.settings.steps

    def stop(self) -> None:
        """Ends the run after this round."""
        self._stopped = True

    @property
    def metrics(self) -> dict[str, float]:
        """The current metrics by name, such as "steps", "return" and the algorithm's losses.

        "return" and "success_rate" are means over the last 100 episodes. The results of evaluations and the means of
        `info_keys` are here too. If you assign a number to this dict, it is logged with the others.
        """
        counters = {"steps": self.agent.steps, "updates": self.agent.updates, "episodes": self.episodes}
        recent = {"return": float(np.mean(self.recent_returns))} if self.recent_returns else {}
        recent |= {f"return/{name}": float(np.mean(own)) for name, own in self._agent_returns.items()}
        if (rate := success_rate(self._successes)) is not None:
            recent["success_rate"] = rate
        own = counters | recent | self.scores | self.infos.means
        return self.assigned.shown_with(own | apart(_as_floats(self._learned), {*own, *OWN}))

    @property
    def seconds(self) -> dict[str, float]:
        """The time spent so far in the environments, in the policy, and on learning, which is all the rest."""
        collecting = self.envs.seconds
        return {**collecting, "learning": self._seconds - sum(collecting.values())}

    def advance(self) -> None:
        """One round of collecting and learning."""
        start = time.perf_counter()
        self.assigned.end_round()
        for freezer in self._freezers:
            freezer.follow(self.agent.steps)
        self.algo.progress = progress = self.agent.steps / self.settings.steps
        with self._own_torch(), run_settings(self._jit, self.settings.cuda_graphs):
            if self._opponents:
                self._opponents.choose(self.agent.steps)
            self.feed.advance(self)
        if self.agent.updates and progress > self._progress_reached:
            self._progress_reached = progress
        self._seconds += time.perf_counter() - start

    def collect(self) -> Rollout:
        """The next rollout, checked and counted. It is valid until the one after."""
        with devices.threads(self._acting_threads):
            rollout = self._acting.collect(self.agent.updates)
        return self._counted_by_group(rollout) if self.envs.groups else self._counted(rollout)

    def collect_with_pauses(self, steps: int, between: Callable[[int], None]) -> Rollout:
        """`collect` for `steps` steps. `between(t)` runs after `t` of them, and may update."""
        # If the policy or an environment fails on a NaN from an earlier step, the error names that step.
        return self._counted(self.envs.take(steps, Pauses(between, failed=self._check)))

    def _check(self, rollout: Rollout, group: str | None = None) -> None:
        """Stops training at the first NaN, infinity or huge observation, before it reaches the weights."""
        limit = self._magnitudes[group].limit
        ordinary = _below(rollout.obs_rows, limit) and _below(rollout.final_obs, limit)
        if not ordinary:
            self._magnitudes[group].check(rollout)
        if not (ordinary and _finite(rollout.action) and _finite(rollout.reward)):
            _check_finite(rollout)
        if self._small[group].ranges:
            self._small[group].add(rollout)

    def _counted(self, rollout: Rollout) -> Rollout:
        self._check(rollout)
        valid = rollout.valid
        self.agent.steps += int(np.count_nonzero(valid) if isinstance(valid, np.ndarray) else valid.sum())
        if ended := len(rollout.episodes):
            self.episodes += ended
            self.recent_returns.extend(rollout.episodes.returns.tolist())
            self._successes.extend(successes(rollout))
        self.infos.add(rollout)
        return rollout

    def _counted_by_group(self, rollouts: Any) -> Any:
        for group, rollout in rollouts.items():
            self._check(rollout, group)
            self.infos.add(rollout)
        self.agent.steps += rollouts._whole.valid.size
        self.episodes += len(rollouts.episodes)
        self.recent_returns.extend(rollouts.episodes.returns.tolist())
        for (name, returns), opposed in zip(rollouts.agent_returns.items(), rollouts._opposed.T, strict=True):
            if own := returns[~(np.isnan(returns) | opposed)].tolist():
                self._agent_returns.setdefault(str(name), deque(maxlen=100)).extend(own)
        return rollouts

    def update(self, data: Any) -> None:
        if self._bound is not self.algo:
            self._bind_update()
        self._learned |= self._update(data) or {}
        self.agent.updates += 1

    def _bind_update(self) -> None:
        self._bound = self.algo
        updates = {group: self._updater(algo) for group, algo in team.members(self.algo).items()}
        self._update = updates.get(None) or partial(team.update_each, updates)

    def _updater(self, algo: Any) -> Callable[[Any], Any]:
        # A rollout holds arrays, which no step takes, and a built-in algorithm has marked its own.
        if self.settings.learns_from != "rollouts" and not algos.builtin_name(type(algo)):
            return Attempt(partial(_update, algo), name=f"{type(algo).__name__}.update")
        return partial(_update, algo)

    def state_dict(self) -> dict[str, Any]:
        """Everything that a round changes, apart from the environments and their collector."""
        return {
            "algo": self.algo.state_dict(),
            "feed": self.feed.state_dict(),
            "random": self._random.state_dict(),
            "steps": self.agent.steps,
            "updates": self.agent.updates,
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "successes": list(self._successes),
            "learned": _as_floats(self._learned),
            "assigned": self.assigned.values,
            "progress_reached": self._progress_reached,
            "scores": self.scores,
            "infos": self.infos.sums,
            "user_state": self.user_state,
            "agent_returns": self._agent_returns,
            "opponents": self._opponents and self._opponents.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.algo.load_state_dict(state["algo"])
        self.feed.load_state_dict(state["feed"])
        self._random.load_state_dict(state["random"], strict=False)  # a GPU's may have come or gone
        self.agent.steps, self.agent.updates, self.episodes = (
            state["steps"],
            state["updates"],
            state["episodes"],
        )
        self.recent_returns = deque(state["recent_returns"], self.recent_returns.maxlen)
        self._successes = deque(state.get("successes", ()), self._successes.maxlen)
        self._learned, self.scores = state["learned"], state["scores"]
        self.infos.sums, self.user_state = state["infos"], state["user_state"]
        self.assigned.values, self._progress_reached = (
            dict(state.get("assigned", {})),
            state["progress_reached"],
        )
        self._agent_returns = state.get("agent_returns", {})
        if self._opponents:
            self._opponents.load_state_dict(state["opponents"])
        for algo in team.members(self.algo).values():
            if isinstance(algo, Algorithm):
                algo._progress_reached = self._progress_reached

    def close(self) -> None:
        with self._opened:
            self.envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _own_torch(self) -> Iterator[None]:
        """This run's thread count and random state. Between rounds, torch's are the caller's."""
        on_cpu, *on_gpu = self._random
        with (
            on_cpu.as_global(),
            on_gpu[0].as_global() if on_gpu else nullcontext(),
            # Last, when it is this thread's turn: a new thread starts from the count that was last set in any.
            devices.threads(self.threads),
        ):
            yield


def _training_collector(
    env: Any, wrappers: Sequence[Wrapper] = (), info_keys: Sequence[str] | None = (), **options: Any
) -> Collector:
    """A collector with no policy yet, with Atari preprocessing and `action_mask` where they apply."""
    if is_atari(env):
        wrappers = [built_in.atari, *wrapper_list(wrappers)]
    kind: Any = ParallelCollector if "actors" in options else Collector
    keys = None if info_keys is None else (*info_keys, *SUCCESS_KEYS, "action_mask")
    collector = kind(env, None, wrappers=wrappers, info_keys=keys, **options)
    if (
        collector.groups
        or "action_mask" not in collector.reset_info
        or observes_mask(collector.observation_space)
    ):
        return collector
    if can_wrap(env) and isinstance(collector.action_space, spaces.Discrete):
        collector.wrap(observe_mask)
    else:
        warnings.warn(
            "The action_mask in this environment's info is not used: a policy sees only observations. "
            'Put briskrl.wrappers.ObserveInfo(["action_mask"]) around each environment.',
            stacklevel=2,
        )
    return collector


def _collector_options(settings: Settings, steps: int) -> dict[str, Any]:
    """What the settings ask of a collector whose rollouts should have `steps` steps."""
    if not settings.actors:
        for name, default in {"sync": True, "backend": "process", "address": None}.items():
            if getattr(settings, name) != default:
                raise ValueError(
                    f"{name}={getattr(settings, name)!r} applies only to actor processes. Set actors to at least 1, "
                    f"or leave {name} out."
                )
        return {"steps": steps, "workers": settings.workers, "overlap": settings.overlap}
    if settings.overlap or settings.learns_from == "dataset":
        what = "overlap" if settings.overlap else "an offline algorithm"
        raise ValueError(f"actors cannot be used with {what}. Leave actors out.")
    if not settings.sync and settings.learns_from == "replay":
        steps = max(steps, _LEAST_ASYNC_STEPS)
    return {
        **{name: getattr(settings, name) for name in ("actors", "sync", "backend", "address")},
        "steps": steps,
        "workers": 0 if settings.workers == "auto" else settings.workers,
        "device": settings.act_device,
    }


def use_jit(policy: Any, settings: Settings) -> None:
    """For the policy of a user's algorithm, which also acts outside the loop: in evaluations, agents and actors."""
    for each in tree.leaves(policy):
        if isinstance(each, ActorPolicy) and (jit := builtin_value(settings, "jit")) != "auto":
            each.step.mode = jit


def use_eval_mode(policy: Any) -> None:
    """For a policy that has finished learning, so that its module gives the actions that it does."""
    for each in tree.leaves(policy):
        if isinstance(each, ActorPolicy):
            each.module.eval()


class _Acting:
    """Gives the collector `envs` its policy, and keeps that up to date with the one that learns on `device`."""

    def __init__(self, envs: Any, policy: Any, device: Any, settings: Settings) -> None:
        self.envs, self.settings, self.updates = envs, settings, -1
        self.copied: tuple[Any, Any] | None = None
        use_jit(policy, settings)
        act_device = devices.resolve(settings.act_device or device)
        if not settings.actors and isinstance(policy, ActorPolicy):
            module = policy.module
            if act_device != device:
                module = copy.deepcopy(module).to(act_device)
                self.copied = module, policy.module
            elif device.type == "cuda" and settings.learns_from == "rollouts":
                envs.device = envs.store_device = device  # so that each observation crosses once
            if self.copied or settings.cuda_graphs:
                policy = ActorPolicy(module, settings.cuda_graphs, builtin_value(settings, "jit"))
        elif not settings.actors and act_device != device:
            raise ValueError(
                "act_device needs actor processes, or an algorithm whose policy is a briskrl.nn.ActorPolicy. Set "
                "actors, or leave act_device out."
            )
        if correlation := builtin_value(settings, "noise_correlation"):
            if type(policy) is not ActorPolicy or not hasattr(policy.module.head, "to_box"):
                raise ValueError(
                    "noise_correlation needs the built-in policy. Leave it out for one of your own."
                )
            policy = CorrelatedPolicy(policy.module, policy.cuda_graphs, policy.step.mode, correlation)
        envs.policy = policy
        # Within a rollout, only a policy that shares the learner's weights sees them change.
        self.can_pause: bool = not (settings.actors or self.copied) and envs.can_pause

    def follow(self, updates: int) -> None:
        """`updates` is the learner's count, which tells whether there are new weights."""
        if updates != self.updates:
            self.updates = updates
            if self.settings.actors:
                self.envs.update_policy()
            elif self.copied:
                self.copied[0].load_state_dict(self.copied[1].state_dict())

    def collect(self, updates: int) -> Rollout:
        self.follow(updates)
        settings = self.settings
        if settings.sync or settings.learns_from != "rollouts":
            return next(self.envs)
        # An update gets as much data as it does in step, and so the actors are about one update behind.
        return join([next(self.envs) for _ in range(settings.actors)])


class _GroupsActing:
    """`_Acting` for several agents."""

    can_pause = False

    def __init__(self, envs: Any, algo: Any, settings: Settings) -> None:
        self.envs = envs
        self._each = {
            group: _Acting(
                SimpleNamespace(can_pause=False),
                own.policy,
                torch.device(getattr(own, "device", "cpu")),
                settings,
            )
            for group, own in algo.members.items()
        }
        envs.policy = {group: acting.envs.policy for group, acting in self._each.items()}

    def collect(self, updates: int) -> Any:
        for acting in self._each.values():
            acting.follow(updates)
        return next(self.envs)


def _check_finite(rollout: Rollout) -> None:
    rollout = rollout.to(None)
    # The earliest is the cause: a NaN observation makes a NaN action, and the other way round.
    for t, _, i, name in sorted(_faults(rollout))[:1]:
        env_id = int(rollout.env_ids[i])
        step = rollout.start_step[i] + rollout.valid[: t + 1, i].sum()
        whose = f" for agent {rollout.agents[i]!r}" if rollout.agents else ""
        if name.startswith("action"):
            raise FloatingPointError(
                f"The policy gave environment {env_id} a NaN {name}{whose} at its step {step:,}: training has "
                "diverged. Try a lower lr, or normalize_obs=True."
            )
        raise EnvError(
            f"Environment {env_id} returned a NaN or infinite {name}{whose} at its step {step:,}, so training "
            "stopped before learning from it. `briskrl check ENV` looks for the cause.",
            [env_id],
        )


def _below(leaf: Any, limit: np.float32) -> bool:
    """False for a NaN too. Integers of up to 16 bits are never large."""
    if isinstance(leaf, np.ndarray):
        never_large = leaf.dtype.kind != "f" and (leaf.itemsize < 4 or leaf.dtype.hasobject)
        return never_large or not leaf.size or np.count_nonzero(abs(leaf) < limit) == leaf.size
    if isinstance(leaf, dict | tuple):
        return all(_below(part, limit) for part in tree.leaves(leaf))
    if leaf.is_cpu and leaf.dtype is torch.float32:  # NumPy takes a third of the time.
        return _below(leaf.numpy(force=True), limit)
    never_large = not leaf.is_floating_point() and leaf.itemsize < 4
    return never_large or bool((leaf.float().abs() < float(limit)).all())


def _finite(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind != "f" or not leaf.size or np.count_nonzero(np.isfinite(leaf)) == leaf.size
    if isinstance(leaf, dict | tuple):
        return all(map(_finite, tree.leaves(leaf)))
    if leaf.is_cpu and leaf.dtype is torch.float32:
        return _finite(leaf.numpy(force=True))
    return bool(leaf.isfinite().all())


def _faults(rollout: Rollout) -> Iterator[tuple[int, int, int, str]]:
    """The step, order within it, column and name of each leaf's first value that is not finite."""
    in_order = [
        ("obs", rollout.obs),
        ("action", rollout.action),
        ("obs", rollout.next_obs),
        ("reward", rollout.reward),
    ]
    for order, (root, data) in enumerate(in_order):
        for path, leaf in tree.flatten(data).items():
            if not _finite(leaf):
                bad = ~np.isfinite(leaf).all(axis=tuple(range(2, leaf.ndim))) & rollout.valid
                yield from ((t, order, i, tree.name(root, path)) for t, i in np.argwhere(bad)[:1])
