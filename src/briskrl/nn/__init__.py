"""The parts that the algorithms' networks are built from."""

from briskrl.compiler import graphed
from briskrl.nn.actor import Actor, ActorPolicy
from briskrl.nn.actor_critic import ActorCritic
from briskrl.nn.adam import Adam
from briskrl.nn.critics import Ensemble, Target
from briskrl.nn.encoders import encoder
from briskrl.nn.exploration import Deterministic, EpsilonGreedy, SquashedGaussian
from briskrl.nn.heads import ActionHead, masked
from briskrl.nn.layers import mlp
from briskrl.nn.normalizers import ObsNormalizer, ReturnNormalizer
from briskrl.nn.placement import choose_device
from briskrl.nn.randomness import Randomness, seeded
from briskrl.nn.recurrent import RecurrentCore
from briskrl.nn.trunk import Trunk

__all__ = [
    "ActionHead",
    "Actor",
    "ActorCritic",
    "ActorPolicy",
    "Adam",
    "Deterministic",
    "Ensemble",
    "EpsilonGreedy",
    "ObsNormalizer",
    "Randomness",
    "RecurrentCore",
    "ReturnNormalizer",
    "SquashedGaussian",
    "Target",
    "Trunk",
    "choose_device",
    "encoder",
    "graphed",
    "masked",
    "mlp",
    "seeded",
]
