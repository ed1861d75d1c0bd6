"""A test for each private name of torch. Its name says what breaks if a new torch drops that."""

import io
import pickletools
import re
import zipfile
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from imr_fast.core import torch_compat

ONE = torch.ones(1)


def asked_within(transform, question):
    answers = []
    transform(lambda x: answers.append(question()) or x.sum())(ONE)
    return answers[0]


def test_rollouts_under_torch_func_avoid_kernels_and_recomputation():
    assert asked_within(torch.func.grad, torch_compat.is_transformed)
    assert not torch_compat.is_transformed()


def test_a_random_start_under_torch_func_can_read_the_generator():
    def read():
        return torch_compat.bytes_of(torch.get_rng_state())

    assert asked_within(torch.func.grad, read) == torch.get_rng_state().numpy().tobytes()


def test_an_exported_rollout_keeps_no_recomputation():
    class Asks(nn.Module):
        def forward(self, x):
            return x + torch_compat.is_exporting()

    assert torch.export.export(Asks(), (ONE,)).module()(ONE) == 2 and Asks()(ONE) == 1


def test_no_cuda_graph_hides_operators_from_autograd_or_a_dispatch_mode():
    class Mode(TorchDispatchMode):
        pass

    with torch.no_grad():
        assert not torch_compat.operators_are_observed()
        for observer in (forward_ad.dual_level, Mode, torch.enable_grad):
            with observer():
                assert torch_compat.operators_are_observed()


def test_recomputation_notices_a_weight_that_changed():
    tensor = torch.ones(1)
    before = torch_compat.tensor_version(tensor)
    assert torch_compat.tensor_version(tensor.add_(1)) > before


def test_recomputation_gives_its_verdict_at_the_end_of_the_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: torch_compat.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_updates_and_loops_write_many_tensors_in_one_launch():
    targets = [torch.ones(1), torch.ones(1)]
    torch_compat.foreach_add_(targets, 1)
    torch_compat.foreach_add_(targets, [ONE, 2 * ONE])
    assert targets == [3, 4]
    torch_compat.foreach_zero_(targets)
    torch_compat.foreach_copy_(targets[:1], [ONE])
    assert targets == [1, 0]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch with CUDA")
@pytest.mark.parametrize(
    "function",
    [
        torch_compat.end_allocating_to_pool,
        torch_compat.release_pool,
        torch_compat.clear_cublas_workspaces,
    ],
)
def test_a_capture_can_clean_up_and_keep_its_cublas_workspace(function):
    """They need a GPU to run, so this only looks them up."""
    assert callable(getattr(torch._C, function.__code__.co_names[-1]))


def test_the_choice_of_kernels_breaks_no_compiled_graph():
    @torch_compat.mark_constant
    def untraceable():
        return len(re.findall("a", str(io.StringIO("aa").read())))

    assert torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)(ONE) == 2


def test_a_compiled_model_can_be_saved_and_trained():
    layer = nn.Linear(1, 1)
    assert torch_compat.uncompiled(torch.compile(layer)) is layer is torch_compat.uncompiled(layer)


def test_lyapunov_exponents_run_compiled_steps_eagerly():
    graphs = []
    with torch_compat.eager():
        torch.compile(lambda x: x.cos(), backend=lambda graph, _: graphs.append(graph))(ONE)
    assert not graphs


def test_a_steps_own_draws_can_be_intercepted():
    class Arguments(torch_compat.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.given = torch_compat.named_arguments(operator, args)
            return operator(*args)

    values = torch.zeros(1)
    with Arguments() as mode:
        values.uniform_(-1)
    assert (mode.given["from"], mode.given["to"]) == (-1, 1)


def test_a_compiled_rollout_compiles_its_step_with_the_callers_backend():
    graphs = []

    def run(compiler, x):
        return compiler(lambda x: x.sin())(x)

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compile(lambda x: torch_compat.outside_graph(run, x), backend=backend)(ONE)
    assert any("sin" in code for code in graphs)


def test_a_state_may_be_any_pytree_and_an_output_is_one():
    point = namedtuple("Point", "x y")
    children, rebuild = torch_compat.open_node(point(1, [2]))
    assert children == [1, [2]] and rebuild([3, 4]) == point(3, 4)
    assert torch_compat.open_node("leaf") is None

    class Box:
        pass

    torch_compat.register_node(Box, lambda _: ([ONE], None), lambda *_: Box(), "tests.Box")
    assert tree_leaves(Box()) == [ONE]


def test_a_module_can_adopt_and_recomputation_can_restore_its_buffers():
    module, child, weight = nn.Module(), nn.Tanh(), nn.Parameter(ONE)
    torch_compat.child_table(module)["child"] = child
    torch_compat.parameter_table(module)["weight"] = weight
    torch_compat.buffer_table(module)["buffer"] = ONE
    module.gain = 2
    assert list(module.state_dict()) == ["weight", "buffer"] and list(module.children()) == [child]
    assert torch_compat.plain_attributes(module) == {"gain": 2}


def test_a_module_owns_what_its_hooks_use():
    module = nn.Module()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert torch_compat.forward_hooks(module) == [min, max]


def test_a_closures_tensors_follow_to():
    class Counts(torch_compat.ConvertibleModule):
        calls = 0

        def convert(self, convert_tensors):
            self.calls += 1
            convert_tensors()

    assert nn.Sequential(Counts()).double().to("cpu")[0].calls == 2


def test_other_projects_checkpoints_can_be_read():
    with_state = nn.Parameter(ONE)
    with_state.note = 1
    torch.save([ONE, nn.Parameter(ONE), with_state], "saved.pt")
    pickled = zipfile.ZipFile("saved.pt").read("saved/data.pkl")
    operations = pickletools.genops(pickled)
    names = {tuple(text.split()) for code, text, _ in operations if code.name == "GLOBAL"}
    assert {torch_compat.REBUILD_TENSOR, *torch_compat.REBUILD_PARAMETER} <= names
