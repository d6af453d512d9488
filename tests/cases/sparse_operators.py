"""More of what sparse tensors must do as in PyTorch: selection, gradients, optimizers and text."""

import copy
import pickle

from tests.cases.sparse_layouts import (
    dense,
    duplicated,
    holes,
    noise,
    outcome,
    parts,
    train_embedding,
)


def case_dense_dimensions(torch, compile):
    x = holes(torch, 0, 4, 6)[..., None] * noise(torch, 1, 3)
    a, csr = x.to_sparse(2), x.to_sparse_csr(dense_dim=1)
    f = compile(lambda a: (a + a, a * 2, a.transpose(0, 1), torch.sparse.sum(a, 2), a.select(2, 1)))
    counts = a.sparse_dim(), a.dense_dim(), csr.sparse_dim(), csr.dense_dim()
    sums = [dense(torch.sparse.sum(a, dims)) for dims in ((0,), (0, 1), (1, 2))]
    rest = a.to_sparse_csr(), csr.to_sparse(), x.to_sparse_bsr((2, 3), 1)
    return [parts(each) for each in (*f(a), a, csr, *rest)], counts, sums, a[0, 2], x + a


def case_batches(torch, compile):
    x = holes(torch, 0, 4, 6)
    batch = torch.stack([x, x.flip(0), x.flip(1) * 2])
    forms = batch.to_sparse_csr(), batch.to_sparse_csc(), batch.to_sparse_bsr((2, 2))
    seen = [(parts(a), parts(a.mT), parts(a[1]), parts(a.to_sparse()), a._nnz()) for a in forms]
    sampled = torch.sparse.sampled_addmm(
        forms[0], noise(torch, 1, 3, 4, 5), noise(torch, 2, 3, 5, 6)
    )
    return seen, parts(sampled), outcome(torch.stack([x, x * 0]).to_sparse_csr)


def case_sums_and_products_of_two(torch, compile):
    x, y, full = holes(torch, 0, 4, 6), holes(torch, 1, 4, 6), noise(torch, 2, 4, 6)
    f = compile(lambda a, b: (a + b, a.add(b, alpha=-2), a * b, a * full, full * a, full + a))
    seen = [
        [dense(each) for each in f(getattr(x, way)(), getattr(y, way)())]
        for way in ("to_sparse", "to_sparse_csr")
    ]
    a, b = duplicated(torch), holes(torch, 3, 3, 4).to_sparse()
    loose = [dense(each) for each in (a + b, a - b, a * b, a * a, a * noise(torch, 4, 4), a + a)]
    changed = [a.clone().add_(b), a.clone().sub_(b), a.clone().mul_(b), a.clone().zero_()]
    changed += [noise(torch, 5, 3, 4).add_(a, alpha=2), a.clone().div_(2), a.coalesce().sin_()]
    both = parts(x.to_sparse() + y.to_sparse()), parts(x.to_sparse() * y.to_sparse())
    return seen, loose, both, list(map(dense, changed)), outcome(lambda: a + a.to_dense())


def case_selection(torch, compile):
    a, cube = duplicated(torch), holes(torch, 0, 3, 4, 5).to_sparse()
    picks = torch.tensor([3, 0, 3, 1])
    f = compile(lambda a: (a.index_select(1, picks), a[2], a.narrow_copy(1, 1, 2), a.unsqueeze(1)))
    turned = cube.permute(2, 0, 1), cube.transpose(0, 2), cube.select(1, -1), cube[1, :, 2]
    joined = [torch.cat([a, a * 2], dim) for dim in (0, 1)] + [torch.stack([a, -a], 1)]
    csr = a.to_sparse_csr()
    errors = outcome(a.select, 0, 3), outcome(a.index_select, 1, picks + 1) != "ok"
    seen = [parts(each) for each in (*f(a), *turned, *joined, csr[2], csr.t(), a.t(), *a)]
    return seen, a[2, 1], a[1, 1], csr[2, 1], errors, outcome(a.view, 12), outcome(a.numpy)


def case_masks(torch, compile):
    full, mask = noise(torch, 0, 4, 6).requires_grad_(), holes(torch, 1, 4, 6)
    f = compile(lambda x, mask: x.sparse_mask(mask))
    f(full, mask.to_sparse()).to_dense().square().sum().backward()
    return [parts(f(full, m)) for m in (mask.to_sparse(), mask.to_sparse_csr())], full.grad


def case_softmax(torch, compile):
    seen = []
    for name in ("softmax", "log_softmax"):
        f = compile(getattr(torch.sparse, name))
        values = noise(torch, 0, 5).requires_grad_()
        for dim in (0, 1, 1, 1):
            result = f(duplicated(torch, values), dim).coalesce()
            seen.append((parts(result), torch.autograd.grad(result.values().sin().sum(), values)))
        hybrid = (holes(torch, 1, 3, 4)[..., None] * noise(torch, 2, 2)).to_sparse(2)
        seen += [parts(f(hybrid, dim)) for dim in range(3)]
    return seen


def case_products_with_reductions(torch, compile):
    seen, f = [], compile(torch.sparse.mm)
    for reduce in ("sum", "mean", "amax", "amin"):
        a = holes(torch, 0, 5, 6).to_sparse_csr().requires_grad_()
        x = noise(torch, 1, 6, 3).relu().requires_grad_()  # Its zeros make ties.
        result = f(a, x, reduce)
        (result * noise(torch, 2, 5, 3)).sum().backward()
        seen.append((result, parts(a.grad), x.grad, f(a.detach(), x.detach(), reduce)))
    return seen


def case_sampled_addmm(torch, compile):
    mask = holes(torch, 0, 4, 6).to_sparse_csr().requires_grad_()
    a, b = noise(torch, 1, 4, 5).requires_grad_(), noise(torch, 2, 5, 6).requires_grad_()
    f = compile(lambda *x: torch.sparse.sampled_addmm(*x, beta=0.5, alpha=2))
    seen = []
    for _ in range(4):
        result = f(mask, a, b)
        by_mask, *others = torch.autograd.grad(result.values().square().sum(), (mask, a, b))
        seen.append((parts(result), parts(by_mask), others))
    return seen


def case_gradients_of_sparse_leaves(torch, compile):
    x = noise(torch, 0, 4, 2)
    loss = compile(lambda a: torch.sparse.mm(a, x).square().sum())
    seen = []
    for a in (duplicated(torch), duplicated(torch).coalesce(), duplicated(torch).to_sparse_csr()):
        a.requires_grad_()
        for _ in range(4):
            loss(a).backward()
            seen.append((dense(a.grad), a.is_leaf))
    a, b = (holes(torch, seed, 4, 4).to_sparse().requires_grad_() for seed in (1, 2))
    torch.sparse.mm(a, b).to_dense().square().sum().backward()
    source = holes(torch, 3, 4, 4).requires_grad_()
    torch.sparse.sum(source.to_sparse() * b.detach()).backward()
    return seen, dense(a.grad), dense(b.grad), source.grad


def case_a_sparse_parameter(torch, compile):
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(holes(torch, 0, 3, 4).to_sparse())
    optimizer, x = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.5), noise(torch, 1, 4, 2)

    @compile
    def step():
        optimizer.zero_grad()
        torch.sparse.mm(layer.weight, x).square().sum().backward()
        optimizer.step()

    seen = [(step(), parts(layer.weight)) for _ in range(5)]
    twin = pickle.loads(pickle.dumps(layer.weight))
    facts = isinstance(twin, torch.nn.Parameter), twin.requires_grad, list(layer.state_dict())
    return (
        seen,
        parts(twin),
        facts,
        str(layer.double().weight.dtype)[-7:],
        parts(copy.deepcopy(twin.data)),
    )


def case_a_custom_function(torch, compile):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, x):
            ctx.save_for_backward(a, x)
            return a @ x

        @staticmethod
        def backward(ctx, grad):
            a, x = ctx.saved_tensors
            return (grad @ x.T).sparse_mask(a), 2 * (a.t() @ grad)

    a, x = (
        holes(torch, 0, 3, 4).to_sparse().requires_grad_(),
        noise(torch, 1, 4, 2).requires_grad_(),
    )
    compile(Product.apply)(a, x).square().sum().backward()
    return parts(a.grad), x.grad


def case_embedding_with_sgd_and_adagrad(torch, compile):
    optim = torch.optim
    return [
        train_embedding(torch, compile, optim.SGD, lr=0.1),
        train_embedding(torch, compile, optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
        train_embedding(torch, compile, optim.Adagrad, lr=0.1, lr_decay=0.1),
        outcome(train_embedding, torch, compile, optim.Adagrad, weight_decay=0.1),
    ]


def case_bags_and_shared_tables(torch, compile):
    bags = torch.nn.EmbeddingBag(8, 3, sparse=True, _weight=noise(torch, 0, 8, 3))
    rows, offsets, table = torch.tensor([1, 5, 5, 2, 7]), torch.tensor([0, 2, 2]), bags.weight
    loss = compile(lambda: bags(rows, offsets).square().sum() + bags(rows[None]).sum())
    seen = [(loss().backward(), parts(table.grad)) for _ in range(4)]
    (loss() + table[:2].sum()).backward()
    seen.append(dense(table.grad))
    table.grad = None
    table.gather(0, torch.tensor([[1, 1, 0], [1, 2, 3]]), sparse_grad=True).sum().backward()
    return seen, parts(table.grad)


def case_rare_products(torch, compile):
    a, x = duplicated(torch), noise(torch, 0, 4, 2)
    mask, csr = holes(torch, 1, 3, 2).to_sparse(), holes(torch, 2, 4, 4).to_sparse_csr()
    bands = torch.sparse.spdiags(noise(torch, 3, 3, 4), torch.tensor([0, -1, 2]), (5, 4))
    seen = torch.smm(a, x), torch.hspmm(a, x), torch.sspaddmm(mask, a, x, beta=2), bands
    added = torch.addmm(csr, csr, csr, beta=2), torch.addmv(x[:, 0], csr, x[:, 1], alpha=3)
    whole = a.to(torch.int64) @ (x * 9).long(), torch.sparse.addmm(x[0], a, x), a.norm()
    return [dense(each) for each in (*seen, *added, *whole)]


def case_sparse_text(torch, compile):
    x = holes(torch, 0, 4, 6)
    tensors = duplicated(torch), x.to_sparse_csr(), x.to_sparse_bsc(2), x.to_sparse(1)
    tensors += (x * 0).to_sparse(), x.to_sparse().requires_grad_(), torch.eye(2000).to_sparse()
    tensors += torch.zeros(2, 3, layout=torch.sparse_csr), torch.nn.Parameter(x.to_sparse())
    return list(map(str, tensors))
