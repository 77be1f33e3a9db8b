"""Reductions, sorting, factories and random draws against the real kernels."""

from support.rules import agrees, cases, refuses


@cases("""
    x.sum(), x.sum((0, -1), keepdim=True), x.prod(1), x.any(0), x.all(dim=()), x.count_nonzero(1) | a b c: int
    x.mT.mean(1), x.sum(dtype=torch.half), x.nansum(0), x.nanmean(1), x.logsumexp(0), x.std(False) | a b
    torch.var_mean(x, 1, keepdim=True), x.var(0, correction=0), x.norm(), x.norm(1, 1) | a b: cfloat
    torch.linalg.norm(x, dim=1), torch.linalg.vector_norm(x, float("inf"), 0, True), aten._is_all_true(x > 0) | a b
    x.max(), x.max(1), x.min(x), x.amax((0, 1)), x.argmin(0, True), x.aminmax(dim=0), x.median(1), x.mode() | a b
    x.mT.cumsum(0), x.clone().cumprod_(1), x.cummax(0), x.float().logcumsumexp(1), x.median() | a b: int
    x.mT.sort(0), x.argsort(), x.topk(3), x.kthvalue(2, 0), x.histc(x.shape[0]) | a b
    torch.histogram(x, 4), torch.histogram(x, x.new_ones(3).cumsum(0)), torch.histogramdd(x, (2, 3)) | a 2
    x.diag(1), x[:, 0].diag(-1), x.diag_embed(2, 0, 2), x.trace(), x.pinverse(), torch.geqrf(x) | a b
    torch.linalg.solve_triangular(x, y, upper=True), torch.cholesky_solve(y, x) | a a | 2 b c
    torch.block_diag(x, x[0]), x.clone().fill_diagonal_(0), torch.hann_window(x.shape[0]) | a b
    torch.linalg.lstsq(x, y) | a b | a c
    x.topk(y.shape[0], 0) | a | b
    torch.searchsorted(x, y), torch.bucketize(y, x[0], out_int32=True), torch.isin(x, y) | a b | c 2
    torch.zeros(x.shape), torch.ones(2, x.shape[0], dtype=bool), torch.full(x.shape, 1), torch.eye(*x.shape) | a b
    torch.zeros_like(x.mT), torch.full_like(x[:, ::2], 2), x.new_ones(3), x.new_full(x.shape, 1) | a b: half
    torch.empty_strided(x.shape, (1, x.shape[0])), x.new_empty_strided((2,), (3,)), torch.scalar_tensor(1) | a b
    torch.arange(x.shape[0]), torch.arange(0, x.shape[0], 3), torch.arange(x.shape[0], 0, -2) | a
    torch.arange(2, x.shape[0]), torch.arange(0.5, x.shape[0], 0.25), torch.arange(x.shape[0], dtype=x.dtype) | a
    torch.arange(5), torch.arange(0, 5, 2), torch.arange(0, 1, 0.25), torch.arange(0, 1, 0.1) | a
    torch.linspace(0, 1, x.shape[0]), torch.logspace(0, 1j, x.shape[0]), torch.zeros(x.shape[0] - 2) | a
    torch.rand(x.shape), torch.randn_like(x.mT), torch.randint(5, x.shape), torch.randint_like(x, 1, 3) | a b
    torch.randperm(x.shape[0]), torch.normal(x, 1), torch.normal(0, 1, x.shape), torch.poisson(x) | a b
    x.clone().normal_().uniform_().random_(3).exponential_().cauchy_().log_normal_().geometric_(0.5).bernoulli_(x) | a
    x.bernoulli(), x.multinomial(3), x.multinomial(9, True) | a b
""")
def test_holds_wherever_torch_runs(function, operands):
    agrees(function, *operands)


@cases("""
    x.mean() | 2: long
    x.sum(2) | 2 3
    x.sum((0, 0)) | 2 3
    x.max() | 0
    x.argmax(1) | 2 0
    x.argmax() | 2: bool
    x.var() | 2: long
    x.topk(4) | 3
    x.norm() | 2: long
    torch.zeros(-1) | 1
    torch.arange(3, 0) | 1
    torch.arange(0, 3, 0) | 1
    torch.rand(2, dtype=torch.long) | 1
    torch.randint(3, 3, (2,)) | 1
    x.uniform_(2, 1) | 2
    x.bernoulli_(1.5) | 2
""")
def test_refuses_what_torch_refuses(function, operands):
    refuses(function, *operands)
