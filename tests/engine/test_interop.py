"""torch.compile and DistributedDataParallel."""

import copy
import gc
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import imr_fast
from imr_fast import distributed
from tests.helpers import (
    assert_same,
    batch_for,
    error,
    gloo_threads,
    gradients,
    lively_dt,
    python,
    small_eqr,
)


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, state, x):
        return self.layer(state + x).tanh()


def module(**options):
    head = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    return imr_fast.ImR(Step(), head, depth=6, **options)


def compiled_nodes(model, *arguments, fullgraph=False, **options):
    nodes = []

    def compiler(graph, _):
        nodes.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    out = torch.compile(model, backend=compiler, fullgraph=fullgraph)(*arguments, **options)
    out.mean_logits.sum().backward()
    return nodes


def test_the_step_is_compiled_and_the_loop_is_not():
    x, state = torch.randn(2, 3, 4)
    shallow, deep = (compiled_nodes(module(), x, state, depth=d) for d in (8, 300))
    assert "tanh" in shallow and len(deep) == len(shallow)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_eqr_is_one_graph_of_one_size(backend):
    model = small_eqr().train()
    options = {"fullgraph": True, "grad_steps": 1, "backend": backend}
    shallow, deep = (compiled_nodes(model, batch_for(model), depth=d, **options) for d in (3, 40))
    assert len(deep) == len(shallow)


@pytest.mark.parametrize(
    ("build", "compiler"),
    [(module, "inductor"), (small_eqr, "aot_eager"), (lambda: lively_dt(4), "aot_eager")],
)
def test_compiled_results_and_gradients(build, compiler):
    torch.compiler.reset()
    model = build()
    compiled = torch.compile(model, backend=compiler)
    for batch in (3, 5):  # the second makes the batch size symbolic
        inputs = tuple(torch.randn(2, batch, 4)) if build is module else (batch_for(model, batch),)
        options = {
            "depth": 4,
            "grad_steps": 1,
            "burn_in": 1,
            "noise": 0.01,
            "seeds": torch.arange(batch),
        }
        out, expected = compiled(*inputs, **options), model(*inputs, **options)
        assert error(out.mean_logits, expected.mean_logits) < 1e-5
        assert_same(gradients(model, out), gradients(model, expected), 1e-4)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build", [small_eqr, lambda: lively_dt(16)])
def test_an_exported_program_is_right_and_of_one_size(build, strict):
    model, sizes = build(), []
    for depth in (3, 9):
        options = {"depth": depth, "burn_in": 1, "noise": 0.05, "seeds": torch.arange(3)}
        program = torch.export.export(model, (batch_for(model),), options, strict=strict)
        sizes.append(len(program.graph.nodes))
    torch.export.save(program, "program.pt2")
    x = batch_for(model)
    found, truth = torch.export.load("program.pt2").module()(x, **options), model(x, **options)
    assert sizes[0] == sizes[1]
    for name in ("mean_logits", "last_logits"):
        assert error(getattr(found, name), getattr(truth, name)) < 1e-5


def test_exporting_a_module_unrolls_it():
    model, inputs = module(), tuple(torch.randn(2, 3, 4))
    found = torch.export.export(model, inputs).module()(*inputs)
    torch.testing.assert_close(found.mean_logits, model(*inputs).mean_logits)


def test_ddp_with_parameters_that_get_no_gradient():
    assert python(__file__, processes=2).count("agreed") == 2


def three_updates_under_ddp(model, inputs, find_unused, **options):
    plain = copy.deepcopy(model)
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=find_unused)
    for net, share in ((wrapped, slice(dist.get_rank(), None, 2)), (plain, slice(None))):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            out = net(
                *(part[share] for part in inputs), depth=4, seeds=torch.arange(4)[share], **options
            )
            out.mean_logits.square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu")):
        torch.manual_seed(0)
        for find_unused in (False, True):
            for grad_steps in (0, 2):
                three_updates_under_ddp(
                    module(), torch.randn(2, 4, 4), find_unused, grad_steps=grad_steps
                )
            # The projection gets no gradient, nor does the halting head.
            for model in (lively_dt(4), small_eqr()):
                three_updates_under_ddp(model, [batch_for(model, 4)], find_unused, grad_steps=1)
        gc.collect()  # the wrappers hold the group
    dist.destroy_process_group()
    assert not gloo_threads()
    sys.stdout.write("agreed\n")
