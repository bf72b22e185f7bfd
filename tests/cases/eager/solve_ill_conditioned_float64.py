"""One float64 system with a condition number of 1e10, solved by LU and by Cholesky. Both methods
are backward stable, and their answers agree to only about eight digits."""

import torch

SOURCE = None
VERDICT = "rounding"
WHERE = []
PHASE = None


def by_lu(matrix, rhs):
    return torch.linalg.solve(matrix, rhs)


def by_cholesky(matrix, rhs):
    return torch.cholesky_solve(rhs, torch.linalg.cholesky(matrix))


def case():
    torch.manual_seed(0)
    index = torch.arange(8, dtype=torch.float64)
    args = 1 / (index[:, None] + index + 1), torch.randn(8, 4, dtype=torch.float64)
    return {"reference": by_lu, "candidate": by_cholesky, "args": args}
