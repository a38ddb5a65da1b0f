"""The rule, over the modules and optimizers that torch tests itself with. `-m slow` takes all, rather than a sample."""

import warnings

import pytest
import torch
from helpers import assert_same, in_process
from rule import assert_restores, comparable, scrambled
from torch import nn


def check_modules(path, every):
    from torch.testing._internal.common_modules import module_db

    warnings.simplefilter("ignore")
    count = 0
    for info in module_db:
        samples = list(info.module_inputs_func(info, "cpu", torch.float32, False, True))
        for sample in samples[::every] if every == 1 else samples[:1]:
            made = sample.constructor_input
            source, target = (info.module_cls(*made.args, **made.kwargs) for _ in range(2))
            if source.state_dict():
                if any(map(nn.parameter.is_lazy, source.state_dict().values())):
                    source(*sample.forward_input.args, **sample.forward_input.kwargs)
                assert_restores(scrambled(source), target, path)
                count += 1
    return count


def step(optimizer, info, seed):
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def closure():
        for parameter in parameters:
            gradient = parameter.detach() * (seed + 1) + 0.5
            parameter.grad = gradient.to_sparse() if info.only_supports_sparse_grads else gradient
        return sum(parameter.detach().float().square().sum() for parameter in parameters)

    closure()
    optimizer.step(closure) if info.step_requires_closure else optimizer.step()
    return parameters


def check_optimizers(path, every):
    from torch.testing._internal.common_optimizers import optim_db

    warnings.simplefilter("ignore")
    cases = [
        (info, sample.kwargs, dtype, steps_before)
        for info in optim_db
        for sample in info.optim_inputs_func(device="cpu")
        for dtype in (torch.float32, torch.bfloat16, torch.float64)
        for steps_before in (0, 1)
    ]
    for info, options, dtype, steps_before in cases[::every]:
        source, target = (
            info.optim_cls([nn.Parameter(torch.rand(3, 2).to(dtype)) for _ in range(2)], **comparable(options))
            for _ in range(2)
        )
        for seed in range(2):
            ours = step(source, info, seed)
        for seed in range(steps_before):
            step(target, info, seed)
        try:
            assert_restores(source, target, path)
            for saved, fresh in zip(ours, target.param_groups[0]["params"], strict=True):
                fresh.detach().copy_(saved)
            assert_same(step(target, info, 2), step(source, info, 2))
        except Exception as error:
            raise AssertionError(f"{info.name} {options} {dtype} after {steps_before} steps") from error
    return len(cases[::every])


def check_tables(path, every):
    torch.manual_seed(0)
    return check_modules(path, every), check_optimizers(path, every)


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_torchs_modules_and_optimizers_are_restored(path, every):
    pytest.importorskip("expecttest")
    modules, optimizers = in_process(
        check_tables, path, every, timeout=600
    )  # importing the tables changes torch's flags
    print(f"{modules} modules and {optimizers} optimizers")
    assert modules >= 25 and optimizers >= 50
