"""Enters a library's training loop in a race. Nothing heavy is imported until a contender is built."""

import importlib

from benchmarks.tables import cuda


def training(library, workload, threads=None, validate=False, **options):
    """A contender's `build`. Each turn gets its own `threads` and its own checks in `torch.distributions`.

    Both are global, and importing TorchRL turns the checks off for every library.
    """

    def build(stack):
        import torch

        on_cuda = options.get("device") == "cuda"
        if on_cuda:
            cuda()
        module = importlib.import_module(f"benchmarks.trainers.{library}")
        loop, usual = module.training(stack, workload, **options), torch.get_num_threads()

        def work():
            torch.distributions.Distribution.set_default_validate_args(validate)
            torch.set_num_threads(threads or usual)
            try:
                return loop()
            finally:
                torch.set_num_threads(usual)
                if on_cuda:
                    torch.cuda.synchronize()

        advance(work, workload.warmup_steps)
        return work

    return build


def advance(work, steps):
    while steps > 0:
        steps -= work()
