"""Gradient training of one initialization, with annealing and an augmented Lagrangian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from scorequant_jax._base.errors import RefusalError
from scorequant_jax._kernels.blocks import scatter
from scorequant_jax._kernels.linalg import dot
from scorequant_jax._kernels.prng import Seed, fold_in
from scorequant_jax.solvers.base import Problem
from scorequant_jax.solvers.soft.initialization import InitialCenters
from scorequant_jax.solvers.soft.objective import Objective
from scorequant_jax.solvers.soft.sample import TrainingSample
from scorequant_jax.solvers.soft.sums import BinSums

MAX_SNAPSHOTS = 16  # of the parameters; each costs one hard evaluation for the trace
_INITIAL_TEMPERATURE = 0.3  # neighboring bins overlap, so distant rows contribute gradients
_FINAL_TEMPERATURE = 0.025  # low enough that hardening changes the objective little
_MIN_TEMPERATURE = 1e-6  # equivalent to the argmax, but with finite logits
_EMA_DECAY = 0.95  # averages the minibatch corrections over about 20 steps
_PENALTY = 0.5  # quadratic coefficient of the augmented Lagrangian for the bin constraints
_MULTIPLIER_RATE = 0.1  # damps the update of its multipliers, which happens at every step
_FINAL_RATE_FRACTION = 0.05  # of `learning_rate`, so that boundaries still move in the last steps
_ADAM_B2 = 0.99  # below the default, because the gradient scale changes with the temperature
_NOISE_PAIRS = 8  # per step; few suffice because every step draws new noise
_NOISE_STREAM = 2**30  # above every minibatch row's stream index


type Schedule = Callable[[Array], ArrayLike]


class TrainingOptions(eqx.Module):
    """The settings of one run. Numbers are leaves, so that another value compiles nothing.

    Attributes:
        temperature: A fixed temperature, or 0 for a schedule.
        step_capacity: The length of a run's history, at least `max_iter`.
    """

    max_iter: Any
    learning_rate: Any
    temperature: Any
    step_capacity: int = eqx.field(static=True)
    optimizer: Any = eqx.field(static=True)
    rate_schedule: Schedule | None = eqx.field(static=True)
    temperature_schedule: Schedule | None = eqx.field(static=True)

    def create_optimizer(self) -> Any:
        """Return the user's optimizer, or Adam. It accepts extra arguments."""
        import optax  # deferred, so that other solvers avoid its import time

        decay = optax.cosine_decay_schedule(self.learning_rate, 1, _FINAL_RATE_FRACTION)
        rate: Any = self.rate_schedule or (lambda count: decay(count / self.max_iter))
        return optax.with_extra_args_support(self.optimizer or optax.adam(rate, b2=_ADAM_B2))

    def compute_temperature(self, step: Int[Array, ""]) -> ArrayLike:
        """Return the temperature at `step`."""
        if self.temperature_schedule is not None:
            return self.temperature_schedule(step)
        progress = (step + 1).astype(jnp.float32) / jnp.float32(self.max_iter)
        default = _INITIAL_TEMPERATURE * (_FINAL_TEMPERATURE / _INITIAL_TEMPERATURE) ** progress
        fixed = jnp.asarray(self.temperature, float)
        return jnp.where(fixed > 0, fixed, default.astype(fixed.dtype))

    def get_snapshot_steps(self) -> Int[Array, " snapshots"]:
        """Return the evenly spaced step counts after which the parameters are stored."""
        max_iter = jnp.int32(self.max_iter)
        count = jnp.minimum(MAX_SNAPSHOTS, max_iter)
        return -(
            jnp.arange(1, MAX_SNAPSHOTS + 1, dtype=jnp.int32).clip(max=count) * -max_iter // count
        )


def update_parameters(
    optimizer: Any, params: Array, state: Any, loss: Array, grad: Array, compute_loss: Any
) -> tuple[Array, Any]:
    """Apply `optimizer` once, with the extra arguments that optax's line searches take."""
    extra_args = {"value": loss, "grad": grad, "value_fn": compute_loss}
    try:
        updates, state = optimizer.update(grad, state, params, **extra_args)
    except (TypeError, AttributeError) as error:
        raise RefusalError(
            "optimizer must update one array, and can take only the extra arguments "
            f"{', '.join(extra_args)}. Its update raised {type(error).__name__}: {error}"
        ) from error
    return params + jnp.asarray(updates, params.dtype), state


class TrainingRun(NamedTuple):
    """An initialization, its parameters at the snapshot steps, and each step's objective."""

    init: InitialCenters
    trajectory: Float[Array, "snapshots k m+1"]
    values: Float[Array, " steps"]
    temperatures: Float[Array, " steps"]

    @classmethod
    def allocate(cls, n_bins: int, width: int, n_steps: int, dtype: np.dtype) -> TrainingRun:
        """Return a placeholder for a run on `width` routing coordinates."""
        centers, history = jnp.zeros((n_bins, width), dtype), jnp.zeros(n_steps, dtype)
        init = InitialCenters(
            centers, centers, centers[:, 0], centers, centers[:, 0], centers[0, 0]
        )
        return cls(init, jnp.zeros((MAX_SNAPSHOTS, n_bins, width + 1), dtype), history, history)


def train_init(
    options: TrainingOptions,
    problem: Problem,
    sample: TrainingSample,
    objective: Objective,
    init: InitialCenters,
    run_seed: Seed,
) -> TrainingRun:
    """Take `options.max_iter` gradient steps from `init`."""
    dtype, leaves, measure = problem.table.dtype, sample.leaves, problem.criterion.training_measure
    optimizer, snapshot_steps = options.create_optimizer(), options.get_snapshot_steps()

    def train_step(step: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        run, params, ema, multipliers, opt_state = carry
        seed = fold_in(run_seed, step)
        temperature = jnp.asarray(options.compute_temperature(step), dtype).clip(_MIN_TEMPERATURE)
        batch = sample.draw_batch(problem, seed)

        def compute_loss(params: Array) -> tuple[Array, tuple[Array, Array, Array]]:
            slopes, offsets = init.compute_affine(params)
            logit_scale = 1 / (init.mean_gap * temperature)
            coefficients = logit_scale * jnp.column_stack([slopes, offsets])

            def assign_soft(columns: Array) -> Array:
                logits = dot(coefficients, jnp.pad(columns, ((0, 1), (0, 0)), constant_values=1))
                return _softmax(jnp.where(problem.bin_mask[:, None], logits, -jnp.inf))

            sums = BinSums.from_terms(problem, leaves.sum_soft(assign_soft, problem))
            correction = batch.sum_soft(assign_soft, problem)
            # Straight-through estimator: the moving average's value, this batch's gradient.
            correction += _EMA_DECAY * lax.stop_gradient(ema - correction)
            is_valid = correction[:, -1:] > -sums.moments[:, -1:] / 2
            sums = sums._replace(moments=sums.moments + jnp.where(is_valid, correction, 0))
            factor = objective.compute_shrunk_factor(problem, sums)
            noise_seed = fold_in(seed, _NOISE_STREAM)
            value = objective.average_noise(problem, measure, factor, noise_seed, _NOISE_PAIRS)
            violations = objective.compute_violations(problem, sums)
            targets = jnp.maximum(multipliers + _PENALTY * violations, 0)
            return (targets**2).sum() / (2 * _PENALTY) - value, (value, correction, targets)

        (loss, aux), grad = jax.value_and_grad(compute_loss, has_aux=True)(params)
        value, ema, targets = aux
        grad = jnp.where(jnp.isfinite(grad), grad, 0)
        params, opt_state = update_parameters(
            optimizer, params, opt_state, loss, grad, lambda x: compute_loss(x)[0]
        )
        multipliers += _MULTIPLIER_RATE * (targets - multipliers)
        trajectory = jnp.where((step < snapshot_steps)[:, None, None], params[None], run.trajectory)
        index = jnp.where(step < options.max_iter, step, len(run.values))  # a backend may overrun
        values = scatter(run.values, index, value)
        run = TrainingRun(init, trajectory, values, scatter(run.temperatures, index, temperature))
        return run, params, ema, multipliers, opt_state

    run = TrainingRun.allocate(
        problem.bin_capacity, init.centers.shape[1], options.step_capacity, dtype
    )
    run = run._replace(init=init)
    empty = BinSums.from_terms(
        problem, jnp.zeros((problem.bin_capacity, leaves.terms.shape[1]), dtype)
    )
    params, multipliers = (
        run.trajectory[0],
        jnp.zeros_like(objective.compute_violations(problem, empty)),
    )
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats
        carry = run, params, empty.moments, multipliers, optimizer.init(params)
        return problem.table.backend.fori_loop(jnp.int32(options.max_iter), train_step, carry)[0]


@jax.custom_jvp
def _softmax(logits: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """Return `jax.nn.softmax(logits, 0)` and its derivative with one division for each point."""
    terms = jnp.exp(logits - logits.max(0, keepdims=True))
    return terms * (1 / terms.sum(0, keepdims=True))


_softmax.defjvps(lambda change, shares, _: shares * (change - (shares * change).sum(0)[None]))
