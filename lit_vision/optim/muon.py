"""Muon (Jordan et al., 2024): SGD with momentum, whose update to each matrix is approximately orthogonal."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lit_vision.optim.newton_schulz import compute_matrix_norms, normalize_matrices, orthogonalize, split_like
from lit_vision.support.errors import require, require_range


class Muon(torch.optim.AdamW):
    """Muon for the parameter groups that have `muon` set, and AdamW for the others.

    It is a single optimizer because Lightning clips and accumulates gradients for only one. The Muon classes
    of torch and timm always compute in bfloat16, which is many times slower on most CPUs.

    Operator dispatch bounds a small model on a GPU. So the parameters of one shape form a stack, which is
    multiplied as a batch, and each elementwise operation is one `torch._foreach_*` call over all stacks.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        momentum: float = 0.9,
        iterations: int = 5,
        even_rows: bool = False,
        kernel_rate: float | None = None,
        bf16: bool = False,
        fused: bool | None = None,
    ) -> None:
        """Create the optimizer.

        Args:
            groups: The parameter groups, each with its own `lr` and `weight_decay`.
            momentum: The Nesterov momentum.
            iterations: The number of Newton-Schulz iterations. Fewer are faster but less orthogonal.
            even_rows: Normalize each row of the update by its running norm (NorMuon; Li et al., 2025).
            kernel_rate: The learning rate multiplier for convolutions. If set, their filters are rescaled to
                an RMS norm of 1 instead of being decayed, so a batch norm must follow each convolution.
            bf16: Orthogonalize in bfloat16 on a CPU too.
            fused: Passed to AdamW.
        """
        super().__init__(groups, fused=fused)
        require_range(0, 0.999, momentum=momentum)
        require(
            isinstance(iterations, int) and iterations > 0, f"iterations must be above 0, not {iterations}"
        )
        require_range(0, kernel_rate=kernel_rate)
        self.momentum = momentum
        self.iterations = iterations
        self.normalize_rows = even_rows
        self.conv_lr_scale = kernel_rate
        self.bf16 = bf16

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if group.get("muon") and (stacks := _group_by_shape(group["params"])):
                with torch.no_grad():
                    updates = self._compute_updates(stacks)
                    self._apply_updates(stacks, updates, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _compute_updates(self, stacks: list[list[Any]]) -> list[Tensor]:
        """Consume the gradients, and return a (parameters, rows, columns) update for each stack."""
        buffer = _take_gradients(stacks)
        gradients = _split_buffer(buffer, stacks)
        states = [self.state[stack[0]] for stack in stacks]  # the first parameter holds its stack's state
        for state, stack in zip(states, stacks, strict=True):
            if not state:  # AdamW requires `step` when it loads a state
                momentum = buffer.new_zeros(len(stack), *_view_in_memory_order(stack[0]).shape)
                state.update(momentum=momentum, step=torch.tensor(0.0))
        momenta = [
            state["momentum"].view_as(gradient) for state, gradient in zip(states, gradients, strict=True)
        ]
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        torch._foreach_lerp_(gradients, momenta, self.momentum)  # Nesterov

        normalize_matrices(gradients)
        use_bf16 = self.bf16 if buffer.is_cpu else torch.cuda.is_bf16_supported(including_emulation=False)
        if use_bf16:
            updates = gradients
            bf16_gradients = _split_buffer(buffer.bfloat16(), stacks)
            torch._foreach_copy_(updates, orthogonalize(bf16_gradients, self.iterations))
        else:
            updates = orthogonalize(gradients, self.iterations)
        if self.normalize_rows:
            _normalize_rows(updates, states)
        return updates

    def _apply_updates(
        self, stacks: list[list[Any]], updates: list[Tensor], lr: float, weight_decay: float
    ) -> None:
        rescaled_weights: list[Tensor] = []
        decayed_weights: list[Tensor] = []
        weights_by_step_size: dict[float, list[Tensor]] = defaultdict(list)
        updates_by_step_size: dict[float, list[Tensor]] = defaultdict(list)
        for stack, update in zip(stacks, updates, strict=True):
            weights = [_view_in_memory_order(parameter) for parameter in stack]
            _, row_count, column_count = update.shape
            step_size = lr * max(1, row_count / column_count) ** 0.5
            if self.conv_lr_scale and weights[0].ndim == 4:
                step_size *= self.conv_lr_scale
                rescaled_weights += weights
            else:
                decayed_weights += weights
            weights_by_step_size[step_size] += weights
            updates_by_step_size[step_size] += update.reshape(-1, *weights[0].shape).unbind()

        if rescaled_weights:
            _rescale_filters(rescaled_weights)
        if decayed_weights and weight_decay:
            torch._foreach_mul_(decayed_weights, 1 - lr * weight_decay)
        for step_size, weights in weights_by_step_size.items():
            torch._foreach_add_(weights, updates_by_step_size[step_size], alpha=-step_size)


def _group_by_shape(parameters: list[Tensor]) -> list[list[Any]]:
    """Return the parameters that have a gradient, in one stack for each shape."""
    parameters_by_shape = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            parameters_by_shape[parameter.shape].append(parameter)
    return list(parameters_by_shape.values())


def _take_gradients(stacks: list[list[Any]]) -> Tensor:
    """Move all gradients into one flat buffer. AdamW then skips these parameters."""
    parameters = [parameter for stack in stacks for parameter in stack]
    buffer = torch.cat([_view_in_memory_order(parameter.grad).flatten() for parameter in parameters])
    for parameter in parameters:
        parameter.grad = None
    return buffer


def _split_buffer(buffer: Tensor, stacks: list[list[Any]]) -> list[Tensor]:
    """Return a (parameters, rows, columns) view of `buffer` for each stack."""
    parts = buffer.split([len(stack) * stack[0].numel() for stack in stacks])
    return [part.view(len(stack), len(stack[0]), -1) for part, stack in zip(parts, stacks, strict=True)]


def _view_in_memory_order(weight: Tensor) -> Tensor:
    """Permute the axes of a channels-last kernel to memory order, so that it flattens without a copy."""
    return weight.permute(0, 2, 3, 1) if weight.ndim == 4 and not weight.is_contiguous() else weight


def _rescale_filters(kernels: list[Tensor]) -> None:
    """Scale each kernel in place, so that its filters have an RMS norm of 1."""
    scales = torch._foreach_norm(kernels)
    torch._foreach_clamp_min_(scales, 1e-7)
    torch._foreach_reciprocal_(scales)
    torch._foreach_mul_(scales, [len(kernel) ** 0.5 for kernel in kernels])
    torch._foreach_mul_(kernels, scales)


def _normalize_rows(updates: list[Tensor], states: list[dict[str, Tensor]]) -> None:
    """Divide each row by its running norm, in place, preserving the Frobenius norm of each matrix."""
    row_norms = [update.norm(dim=2, keepdim=True) for update in updates]
    for state, norms in zip(states, row_norms, strict=True):
        if "row_squares" not in state:
            state["row_squares"] = torch.zeros_like(norms)
    running_squares = [state["row_squares"] for state in states]
    torch._foreach_lerp_(running_squares, torch._foreach_mul(row_norms, row_norms), 0.05)
    scales = torch._foreach_add(running_squares, 1e-12)
    torch._foreach_rsqrt_(scales)
    scaled_norms = compute_matrix_norms(torch._foreach_mul(row_norms, scales))
    corrections = compute_matrix_norms(row_norms) / scaled_norms.clamp(min=1e-6)
    torch._foreach_mul_(scales, split_like(corrections, updates))
    torch._foreach_mul_(updates, scales)
