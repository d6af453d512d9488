import copy
import gc
import inspect
import pickle
import weakref
from collections import OrderedDict

import pytest

import stridewise
from stridewise import nn
from stridewise.testing import assert_close


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.scale = nn.Parameter(stridewise.ones(()))
        self.register_buffer("steps", stridewise.zeros((), dtype=stridewise.int64))
        self.cache = nn.Buffer(stridewise.zeros(2), persistent=False)

    def forward(self, x, shift=0.0):
        return self.second(self.first(x)) * self.scale + shift


@pytest.fixture
def net():
    stridewise.manual_seed(0)
    return Net()


def test_members_are_named_in_order_and_tied_ones_once(net):
    names = ["scale", "first.weight", "first.bias", "second.bias"]
    assert list(dict(net.named_parameters())) == names
    assert list(dict(net.named_buffers())) == ["steps", "cache"]
    assert list(net.state_dict()) == ["scale", "steps", *names[1:3], "second.weight", names[3]]
    assert net.get_parameter("second.weight") is net.first.weight


def test_parameter_shares_memory_and_yields_plain_tensors():
    data = stridewise.zeros(2)
    parameter = nn.Parameter(data)
    data += 1
    assert parameter.tolist() == [1, 1] and parameter.is_leaf and not data.requires_grad
    assert type(parameter * 2) is type(parameter[0]) is type(parameter.data) is stridewise.Tensor
    assert repr(parameter) == "Parameter containing:\ntensor([1., 1.], requires_grad=True)"


def test_tables_and_attributes_stay_in_step(net):
    plain = stridewise.ones(())
    net._parameters["scale"] = plain
    assert net.scale is plain
    net._modules.pop("first")
    assert not hasattr(net, "first")
    net._modules = OrderedDict(third=net.second)
    assert list(net.children()) == [net.third] and not hasattr(net, "second")
    net.steps = nn.Parameter(plain)
    assert "steps" in net._parameters and "steps" not in net._buffers
    net.cache = plain
    assert net._buffers["cache"] is plain and "cache" not in net.state_dict()
    del net.cache
    assert not net._buffers and not hasattr(net, "cache")


def test_wrong_assignments_are_refused(net):
    with pytest.raises(TypeError, match="as parameter 'scale'"):
        net.scale = stridewise.ones(())
    with pytest.raises(TypeError, match="as module 'first'"):
        net.first = 3
    with pytest.raises(KeyError, match="already exists"):
        net.register_buffer("scale", None)
    with pytest.raises(AttributeError, match=r"before Module\.__init__"):
        Net.__new__(Net).child = net


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_are_independent_and_keep_ties(net, clone):
    twin = clone(net)
    assert type(twin.scale) is nn.Parameter and twin.scale.requires_grad
    assert twin.first.weight is twin.second.weight is twin.first._parameters["weight"]
    twin.first.weight.data.zero_()
    twin._parameters["scale"] = None
    assert twin.scale is None and net.scale == 1 and net.first.weight.any()


def test_a_copy_of_a_compiled_module_uses_its_own_weights(net):
    x = stridewise.ones(2)
    expected = net(x)
    net.compile()
    twin = copy.deepcopy(net)
    twin.scale.data.zero_()
    assert_close(net(x), expected)
    assert not twin(x).any()


def test_a_dropped_module_is_freed_without_the_collector():
    gc.disable()
    try:
        scale = weakref.ref(Net().scale)
        assert scale() is None
    finally:
        gc.enable()


def test_conversion_keeps_parameters_and_integers(net):
    weight = net.first.weight
    net(stridewise.ones(2)).sum().backward()
    net.to("cpu", stridewise.float64)
    assert net.first.weight is weight and net.steps.dtype is stridewise.int64
    assert weight.dtype is weight.grad.dtype is net.cache.dtype is stridewise.float64
    net(stridewise.ones(2).double()).sum().backward()
    net.zero_grad(set_to_none=False)
    assert not weight.grad.any()


def test_a_model_built_on_meta_is_filled_later(net):
    with stridewise.device("meta"):
        assigned, copied = Net(), Net()
    assigned.load_state_dict(net.state_dict(), assign=True)
    copied.to_empty(device="cpu").load_state_dict(net.state_dict())
    assert assigned.scale.data_ptr() == net.scale.data_ptr() and assigned.scale.requires_grad
    assert_close(copied(stridewise.ones(2)), net(stridewise.ones(2)))


def test_loading_reports_every_problem(net):
    state = net.state_dict()
    state["first.extra"] = state["other.bias"] = state.pop("scale")
    assert net.load_state_dict(state, strict=False) == (["scale"], ["other.bias", "first.extra"])
    state["first.bias"] = stridewise.ones(3)
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*Unexpected.*mismatch for first\.bias"):
        net.load_state_dict(state)


def test_state_hooks_and_extra_state():
    class Counter(nn.Module):
        def get_extra_state(self):
            return {"count": 3}

        def set_extra_state(self, state):
            self.loaded = state

    def rename(state, prefix, *rest):
        state[prefix + "_extra_state"] = state.pop(prefix + "old")

    model = nn.Sequential(Counter())
    assert model.state_dict() == {"0._extra_state": {"count": 3}}
    model[0]._register_load_state_dict_pre_hook(rename)
    model.register_load_state_dict_post_hook(lambda module, keys: keys.unexpected_keys.clear())
    model.load_state_dict({"0.old": 7, "junk": 0})
    assert model[0].loaded == 7


def test_batch_norm_loads_a_state_without_its_counter():
    state = dict(nn.BatchNorm1d(2).state_dict())
    del state["num_batches_tracked"]
    assert repr(nn.BatchNorm1d(2).load_state_dict(state)) == "<All keys matched successfully>"


def test_forward_hooks_change_arguments_and_outputs(net):
    x = stridewise.ones(2)
    expected, plain = -(net(2 * x, shift=5.0) + 1), net(x)
    handles = [
        net.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        net.register_forward_pre_hook(lambda _, args, kw: (args, {"shift": 5.0}), with_kwargs=True),
        net.register_forward_hook(lambda module, args, output: -output),
        net.register_forward_hook(lambda module, args, output: output + 1, prepend=True),
    ]
    assert_close(net(x), expected)
    for handle in handles:
        handle.remove()
    assert_close(net(x), plain)


def test_only_some_hooks_run_after_an_error(net):
    calls = []
    net.register_forward_hook(lambda *_: calls.append("usual"))
    net.register_forward_hook(lambda *_: calls.append("always"), always_call=True)
    with pytest.raises(RuntimeError):
        net(stridewise.ones(3))
    assert calls == ["always"]


def test_backward_hooks_see_and_replace_gradients(net):
    x, seen = stridewise.ones(2, requires_grad=True), []
    (plain,) = stridewise.autograd.grad(net(x).sum(), x)
    net.register_full_backward_pre_hook(lambda module, outputs: (3 * outputs[0],))
    net.register_full_backward_hook(lambda module, *gradients: seen.append(gradients))
    net.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0], None))
    net(x, 1.0).sum().backward()
    assert_close(seen, [((3 * plain, None), (stridewise.full((2,), 3.0),))])
    assert_close(x.grad, -3 * plain)


def test_lists_renumber_and_slice():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.SiLU()
    modules = nn.ModuleList([a, b]).insert(1, c)
    del modules[0]
    assert list(modules.named_children()) == [("0", c), ("1", b)] and not hasattr(modules, "2")
    assert list(modules[::-1] + modules[:1]) == [b, c, c]
    named = nn.Sequential(OrderedDict(a=a, b=b, c=c))
    assert list(named[1:].named_children()) == [("b", b), ("c", c)] and named[-1] is named.c
    assert repr(nn.ModuleList([a, a])) == "ModuleList(\n  (0-1): 2 x ReLU()\n)"


def test_dicts_and_parameter_containers():
    modules = nn.ModuleDict({"b": nn.ReLU(), "a": nn.Linear(1, 1)})
    assert list(modules) == ["b", "a"] and modules.pop("a") and "a" not in modules
    values = nn.ParameterList([stridewise.ones(1), "kept"]).append(stridewise.ones(2)).double()
    assert list(values.state_dict()) == ["0", "2"] and values[1] == "kept"
    named = nn.ParameterDict({"b": values[0], "a": values[-1]})
    assert list(named) == ["a", "b"] and named["b"] is named.b is values[0]


def test_declared_settings_make_a_true_signature():
    assert list(inspect.signature(nn.LeakyReLU).parameters) == ["negative_slope", "inplace"]
    layer = nn.Softplus()
    layer.beta = nn.Parameter(stridewise.ones(()))
    assert list(layer.state_dict()) == ["beta"]
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert nn.MSELoss(size_average=False).reduction == "sum"
