"""Factories, products with sparse matrices, and small results."""

import pytest
import torch
from limited_training import assert_exact_under_limit, model_state, plain_growth, run_limited
from support import ROWS, assert_replays_exactly, batch, budget

import torch_dtr as dtr

FACTORIES = {
    "empty": lambda: torch.empty(64, 64).fill_(2),
    "empty_strided": lambda: torch.empty_strided((64, 64), (1, 64)).normal_(),
    "randn": lambda: torch.randn(64, 64),
    "rand with a generator": lambda: torch.rand(4096, generator=torch.Generator().manual_seed(1)),
    "randint": lambda: torch.randint(9, (64, 64)),
    "randperm": lambda: torch.randperm(4096),
    "arange": lambda: torch.arange(4096),
    "arange with a step": lambda: torch.arange(1, 9, 0.001),
    "linspace": lambda: torch.linspace(0, 1, 4096),
    "eye": lambda: torch.eye(64),
    "tril_indices": lambda: torch.tril_indices(64, 64),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory_is_recomputed_within_a_forward_pass_only(name):
    def program():
        outside = FACTORIES[name]()
        h = batch().requires_grad_().sin()
        inside = FACTORIES[name]()
        assert not dtr.is_checkpoint(outside)
        assert dtr.is_evicted(inside) == dtr.is_evicted(h)
        return outside, inside, h

    assert_replays_exactly(program)


def adjacency(layout):
    edges = torch.randint(ROWS, (2, 4 * ROWS))
    matrix = torch.sparse_coo_tensor(
        edges, torch.rand(4 * ROWS), (ROWS, ROWS), check_invariants=True
    )
    return matrix if layout == "uncoalesced" else matrix.coalesce().to_sparse(layout=layout)


PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "matmul": torch.matmul,
    "addmm": lambda matrix, h: torch.addmm(h, matrix, h, alpha=0.5),
    "from the right": lambda matrix, h: (h.t() @ matrix).t(),
    "mv": lambda matrix, h: torch.mv(matrix, h[:, 0])[:, None] * h,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["uncoalesced", torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_a_sparse_matrix_is_recomputed(name, layout):
    def program():
        matrix, x = adjacency(layout), batch().requires_grad_()
        source = x.sin()
        product = PRODUCTS[name](matrix, source)
        loss = product.square().sum()
        assert dtr.is_evicted(product) == dtr.is_evicted(source) == dtr.is_checkpoint(loss)
        loss.backward()
        return product, x.grad

    assert any(str(name).endswith(".sparse") for name in assert_replays_exactly(program))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_matrix_may_change_after_a_product(layout):
    def program():
        matrix = adjacency(layout)
        product = torch.sparse.mm(matrix, batch().sin())
        matrix.mul_(2)
        (matrix._values() if matrix.is_sparse else matrix.values())[5] = 7
        return product + 1

    assert_replays_exactly(program)


def scan():
    cell, inputs = torch.nn.GRUCell(32, 32), torch.randn(150, 4, 32)

    def step():
        h = torch.zeros(4, 32)
        for x in inputs:
            h = cell(x, h).tanh()
        h.sum().backward()
        return model_state(cell)

    return step


def test_small_results_are_evicted_when_they_make_the_peak():
    assert_exact_under_limit(scan, share=0.3)


def test_an_explicit_min_bytes_holds_whatever_the_peak():
    with pytest.raises(dtr.BudgetExceeded, match="below min_bytes"):
        run_limited(scan, int(0.3 * plain_growth(scan)), min_bytes=4096)


def test_small_results_stay_plain_while_there_is_room():
    with budget("1GiB"):
        scan()()
        assert not dtr.is_checkpoint(torch.ones(4, 32, requires_grad=True).sin())
