"""Newton-Schulz orthogonalization of several batches of matrices, each (batch, rows, columns)."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

# An iteration maps each singular value s to NS_A s + NS_B s^3 + NS_C s^5.
NS_A = 3.4445
NS_B = -4.775
NS_C = 2.0315


def compute_matrix_norms(batches: Sequence[Tensor]) -> Tensor:
    """Return the Frobenius norms of all matrices, shape (matrices, 1, 1)."""
    matrices = [matrix for batch in batches for matrix in batch.unbind()]
    return torch.stack(torch._foreach_norm(matrices)).view(-1, 1, 1)


def split_like(values: Tensor, batches: Sequence[Tensor]) -> list[Tensor]:
    """Split `values`, which has a row for each matrix, into one view for each batch."""
    return list(values.split([len(batch) for batch in batches]))


def normalize_matrices(batches: list[Tensor]) -> None:
    """Scale each matrix in place to a Frobenius norm of 1, which bounds its singular values by 1."""
    torch._foreach_div_(batches, split_like(compute_matrix_norms(batches) + 1e-7, batches))


def orthogonalize(batches: list[Tensor], iterations: int) -> list[Tensor]:
    """Move the singular values toward 1. `normalize_matrices` must have been applied."""
    indices_by_gram_size = defaultdict(list)
    for index, batch in enumerate(batches):
        indices_by_gram_size[min(batch.shape[1:])].append(index)
    results: dict[int, Tensor] = {}
    for indices in indices_by_gram_size.values():
        group_results = _orthogonalize_group([batches[index] for index in indices], iterations)
        results.update(zip(indices, group_results, strict=True))
    return [results[index] for index in range(len(batches))]


def _orthogonalize_group(batches: list[Tensor], iterations: int) -> list[Tensor]:
    """Process shapes with an equal short side. Their Gram matrices form one batch, with no padding."""
    gram_size = min(batches[0].shape[1:])
    grams = batches[0].new_empty(sum(map(len, batches)), gram_size, gram_size)
    # With more iterations or less precision, composing the iterations would amplify rounding errors.
    if grams.dtype == torch.float32 and iterations <= 5:
        _compute_grams(batches, out=grams)
        products = split_like(_compose_iterations(grams, iterations), batches)
        return [torch.bmm(*_order_operands(*pair)) for pair in zip(products, batches, strict=True)]
    for _ in range(iterations):
        _compute_grams(batches, out=grams)
        polynomials = split_like(_evaluate_polynomial(grams), batches)
        batches = [
            torch.baddbmm(batch, *_order_operands(polynomial, batch), beta=NS_A)
            for polynomial, batch in zip(polynomials, batches, strict=True)
        ]
    return batches


def _is_tall(batch: Tensor) -> bool:
    return batch.shape[1] > batch.shape[2]


def _compute_grams(batches: list[Tensor], out: Tensor) -> None:
    """Write the smaller of each matrix's two Gram matrices to `out`."""
    for batch, gram in zip(batches, split_like(out, batches), strict=True):
        wide_batch = batch.mT if _is_tall(batch) else batch
        torch.bmm(wide_batch, wide_batch.mT, out=gram)


def _order_operands(square: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Return the operands of the product that applies `square` along the short side of `batch`."""
    return (batch, square.mT) if _is_tall(batch) else (square, batch)


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return NS_B * gram + NS_C * gram @ gram."""
    return torch.baddbmm(gram, gram, gram, beta=NS_B, alpha=NS_C)


def _compose_iterations(gram: Tensor, iterations: int) -> Tensor:
    """Return one square matrix that applies all iterations, so a wide matrix is multiplied only twice."""
    factor = _compute_factor(gram)
    product = factor
    for _ in range(iterations - 1):
        gram = factor.bmm(gram).bmm(factor)
        factor = _compute_factor(gram)
        product = factor.bmm(product)
    return product


def _compute_factor(gram: Tensor) -> Tensor:
    """Return the square matrix that applies one iteration."""
    factor = _evaluate_polynomial(gram)
    factor.diagonal(dim1=1, dim2=2).add_(NS_A)
    return factor
