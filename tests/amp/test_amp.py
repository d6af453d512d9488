import math
import threading

import pytest

import stridewise
from stridewise.testing import assert_close
from stridewise.utils.checkpoint import checkpoint

torch = pytest.importorskip("torch")

EXPRESSIONS = """
    x@x x.double()@x.double() x.long()@x.long() x@h x.mm(h) x@x[0] x.mv(x[0]) x[0].dot(x[0]) x+h
    lib.addmm(x,x,h) x.clone().addmm_(x,x) lib.mm(x,x,out=x.clone()) lib.einsum('ij,jk',x,h)
    lib.einsum('ij->i',x) lib.einsum('ij,ij->ij',x,x) lib.einsum('i,j->ij',x[0],x[0])
    lib.einsum('ij,ij->i',x,x) lib.tensordot(x,x,1) lib.inner(x,x) lib.outer(x[0],x[0])
    lib.linalg.multi_dot([x,x,x]) lib.linalg.matrix_power(x,3) lib.linalg.inv(h) lib.cat([x,h])
    lib.fft.fft(h) lib.cdist(h,h) h.prod() h.sum() h.exp() h.softmax(1)
    F.linear(x,weight=x,bias=x[0]) F.conv1d(x,x[...,None],padding='same') F.embedding(x.long(),h)
    F.layer_norm(h,(4,),x[0],x[0]) F.rms_norm(h,(4,),x[0]) F.cross_entropy(h,x.argmax(1))
    F.mse_loss(h,h) F.pad(h,(1,1)) F.pad(h,(1,1),'reflect') F.pad(h,(1,1),mode='circular')
    F.scaled_dot_product_attention(x[None],x[None],h[None],x) F.interpolate(x[None],7,mode='linear')
    nn.Conv1d(4,2,1)(x) nn.BatchNorm1d(4)(h) nn.GroupNorm(2,4)(h) nn.PReLU()(x) nn.GRU(4,2)(x)[0]
    nn.RNN(4,2)(x)[0] nn.LSTMCell(4,2)(x)[0] nn.MultiheadAttention(4,2)(x,x,x,attn_mask=x)[0]
    nn.TransformerEncoderLayer(4,2,4)(x) nn.Bilinear(4,4,2)(x,x)
"""


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("expression", EXPRESSIONS.split())
def test_result_dtypes_are_pytorchs(expression):
    def dtype(lib):
        x = lib.eye(4) + 1
        names = {"lib": lib, "nn": lib.nn, "F": lib.nn.functional, "x": x, "h": x.bfloat16()}
        with lib.autocast("cpu"):
            return str(eval(expression, names).dtype).partition(".")[2]

    assert dtype(stridewise) == dtype(torch)


def test_the_mode_nests_and_belongs_to_one_thread():
    x, seen = stridewise.ones(2, 2), []

    @stridewise.autocast("cpu", stridewise.float16)
    def look():
        seen.append((x @ x).dtype)

    with stridewise.cpu.amp.autocast():
        look()
        with stridewise.amp.autocast("cpu", enabled=False):
            assert not stridewise.is_autocast_enabled("cpu")
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        with pytest.raises(RuntimeError):
            x @ stridewise.ones(3)
        seen.append((x @ x).dtype)
    assert seen == [stridewise.float16, stridewise.float32, stridewise.bfloat16]
    assert (x @ x).dtype is stridewise.float32


def test_cuda_spellings_do_nothing_without_a_gpu():
    x = stridewise.ones(2, 2)
    with pytest.warns(UserWarning, match="Disabling"), stridewise.cuda.amp.autocast():
        assert (x @ x).dtype is stridewise.float32
        scaler = stridewise.cuda.amp.GradScaler()
    assert scaler.scale(x) is x and scaler.state_dict() == {}


def test_gradients_keep_their_dtype_and_checkpoints_recompute_in_the_same_mode():
    stridewise.manual_seed(0)
    model = stridewise.nn.Sequential(stridewise.nn.Linear(3, 3), stridewise.nn.Tanh())
    x = stridewise.randn(2, 3)
    with stridewise.autocast("cpu"):
        losses = model(x).sum(), checkpoint(model, x).sum()
    (plain,), (recomputed,) = (stridewise.autograd.grad(loss, model[0].weight) for loss in losses)
    assert plain.dtype is stridewise.float32 and plain.equal(recomputed)


def test_custom_functions_choose_their_precision():
    class Square(stridewise.autograd.Function):
        @staticmethod
        @stridewise.amp.custom_fwd(device_type="cpu", cast_inputs=stridewise.float32)
        def forward(ctx, x):
            return x @ x

    with stridewise.autocast("cpu"):
        assert_close(Square.apply(stridewise.eye(2).half()), stridewise.eye(2))


def test_the_scaler_follows_pytorchs():
    def train(lib):
        weight = lib.ones(2, requires_grad=True)
        optimizer, history = lib.optim.SGD([weight], 0.1), []
        scaler = lib.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
        for step, factor in enumerate([1, 2, math.inf, 1, math.nan, 1, 1, 1]):
            optimizer.zero_grad()
            scaler.scale((weight**2).sum() * factor).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            with pytest.raises(RuntimeError, match="already been called"):
                scaler.step(optimizer)
            scaler.update()
            scaler.load_state_dict(scaler.state_dict())
            history += [weight[0].item(), *scaler.state_dict().values()]
        return history

    assert train(stridewise) == pytest.approx(train(torch))
