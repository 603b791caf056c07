"""The parts that the algorithms' networks are built from."""

from briskrl.compiler import graphed
from briskrl.nn.actor import Actor, ActorCritic, ActorPolicy
from briskrl.nn.critics import Ensemble, Target
from briskrl.nn.encoders import encoder
from briskrl.nn.heads import ActionHead, Deterministic, EpsilonGreedy, SquashedGaussian, has_mask, masked
from briskrl.nn.layers import RecurrentCore, mlp
from briskrl.nn.normalizers import ObsNormalizer, ReturnNormalizer
from briskrl.nn.optim import Adam
from briskrl.nn.randomness import Randomness, seeded
from briskrl.nn.trunk import Trunk, choose_device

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
    "has_mask",
    "masked",
    "mlp",
    "seeded",
]
