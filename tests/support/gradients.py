"""Judging gradients by central differences."""

import numpy as np

import sardonyx as sx


def gradient_values(model, output, names, feeds, device="reference"):
    with_gradients = sx.grad(model, output, names)
    wanted = [value.name for value in with_gradients.graph.output[-len(names) :]]
    return sx.Evaluator(with_gradients, device).run(wanted, feeds)


def assert_matches_differences(model, output, feeds, gradients):
    """Each of `gradients`, by input name, gives the slope of `sum(output)` along a random direction."""
    evaluator = sx.Evaluator(model, "reference")
    generator = np.random.default_rng(0)
    for name, gradient in gradients.items():
        point = feeds[name]
        assert (gradient.dtype, gradient.shape) == (point.dtype, point.shape), name
        direction = np.asarray(generator.uniform(-1, 1, point.shape))

        def slope(step, name=name, point=point, direction=direction):
            ends = [np.asarray(point + side * direction, point.dtype) for side in (step, -step)]
            above, below = (evaluator.run([output], {**feeds, name: end})[0].astype(np.float64) for end in ends)
            return np.sum(above - below) / (2 * step)

        claimed = np.sum(gradient * direction)
        scale = 1 + np.linalg.norm(gradient)
        measured, tolerance = slope(1e-6), 1e-6
        # Some operators compute in float32 whatever they are given. Tiny steps then disagree with each other.
        if point.dtype != np.float64 or abs(measured - slope(2.7e-6)) > tolerance * scale:
            measured, tolerance = slope(2e-3), 5e-3
        assert np.isfinite(claimed), f"the gradient of {name} is not finite"
        assert abs(claimed - measured) <= tolerance * scale, f"{name}: rule {claimed}, differences {measured}"
