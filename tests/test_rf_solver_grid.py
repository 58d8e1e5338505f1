"""The flow's time grid, each solver's number of calls, and its order of convergence."""

import math

import pytest
import torch

from lineae.flow.solvers import solve, time_grid

SPREAD = 0.5


def width(t):
    return math.hypot((1 - t) * SPREAD, t)


def best_prediction(x, t):
    """For normal answers. The flow is then x(t) = x(1) * width(t)."""
    return x * (1 - t) * SPREAD**2 / width(t) ** 2


def test_the_grid():
    assert time_grid(4) == pytest.approx([1, 0.9, 0.75, 0.5, 0])
    assert time_grid(1) == [1, 0] and time_grid(2) == [1, 0.75, 0]


@pytest.mark.parametrize(
    ("solver", "expected"),
    [("euler", [1, 0.9, 0.75, 0.5]), ("heun", [1, 0.9, 0.9, 0.75, 0.75, 0.5, 0.5]), ("multistep", [1, 0.9, 0.75, 0.5])],
)
def test_calls_at_four_steps(solver, expected):
    asked = []
    solve(lambda x, t: asked.append(t) or x, torch.ones(1), time_grid(4), solver)
    assert asked == pytest.approx(expected)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2), ("multistep", 2)])
def test_order_of_convergence(solver, order):
    def error(steps):
        return abs(solve(best_prediction, torch.ones((), dtype=torch.float64), time_grid(steps), solver) - width(0))

    # The velocity's 1 / t gives the multistep error a factor of log(steps), so its order nears 2 from below.
    assert math.log2(error(512) / error(1024)) == pytest.approx(order, abs=0.15)


def test_multistep_is_exact_for_a_prediction_that_is_linear_in_time():
    # With x0 = t, the flow x' = x / t - 1 has the solution x = t (c - ln t).
    after_first_step = solve(lambda x, t: 0 * x + t, torch.ones(()), [1, 0.9], "multistep").item()
    exact = 0.5 * (after_first_step / 0.9 + math.log(0.9) - math.log(0.5))
    assert solve(lambda x, t: 0 * x + t, torch.ones(()), [1, 0.9, 0.75, 0.5], "multistep").item() == pytest.approx(
        exact
    )
