"""Seeded random models, each written twice: in mapjax, and as matrices and formulas in float64.

`SHARING` consecutive seeds have one form: the kinds of the parts, the shape, the unit of length and
the precision. So they share a compilation. Everything else is drawn for each seed.
"""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse

import mapjax as mj
from mapjax import likelihoods, operators, priors

from . import newton
from .newton import Affine, Curved, Term, power
from .oracles import differences

SHARING = 5
ACCURACY = 1e-5

# A name that stands twice is twice as likely.
PRIORS = (
    *("Matern", "Matern", "Matern", "Gaussian", "dense Gaussian", "Brownian", "BrownianBridge"),
    *("Besov", "Besov", "Besov", "Besov p=2", "Besov 1<p<2", "Laplace", "Cauchy", "Independent"),
    *("TotalVariation", "TotalVariation", "TotalVariation", "CauchyDifference", "ShiftInvariant"),
)
NONLINEAR = ("tanh of Blur", "Blur of exp", "Darcy")
FORWARDS = (
    *("Identity", "Mask", "Blur", "Blur", "Blur", "Blur", "Downsample", "Upsample", "Heat"),
    *("Points", "Matrix", "Linear", "Foreign", "Radon", "Radon", "FanBeam", "Fourier", "Sense"),
    *NONLINEAR,
)
NOISES = (
    *("Gaussian", "Gaussian", "Gaussian", "Gaussian", "uneven Gaussian", "correlated Gaussian"),
    *("WhiteNoise", "Laplace", "StudentT", "Poisson", "Transmission", "sum", "function"),
)
BOUNDS = {"free": None, "positive": (0, None), "box": (0, 0.8)}
UNKNOWNS = {(20, 250): 0.45, (260, 600): 0.4, (1030, 1300): 0.15}

_ON_GRIDS = ("Identity", "Mask", "Blur", "Downsample", "Upsample", "Heat")
_SIGNED = ("Heat", "Matrix", "Fourier", "Sense", "Darcy")
_WITH_GAIN = ("Blur", "Downsample", "Matrix", "Linear", "Foreign", "Sense")
_DIMENSIONS = {"Radon": (2, 3), "FanBeam": (2,), "Sense": (2, 3), "Darcy": (1, 2)}
_DIMENSIONS |= {"Brownian": (1,), "BrownianBridge": (1,)}


class Form(NamedTuple):
    """What a compiled solve depends on."""

    prior: str
    forward: str
    noise: str
    bounds: str
    masked: bool
    grid: mj.Grid
    precision: str

    @property
    def has_complex_data(self):
        return self.forward in ("Fourier", "Sense")

    @property
    def is_complex(self):
        return self.has_complex_data and self.bounds == "free"

    def __str__(self):
        words = self.prior, self.forward, "masked " * self.masked + self.noise, self.bounds
        return ", ".join([*words, "×".join(map(str, self.grid.shape)), self.precision])


def form_of(seed):
    rng = np.random.default_rng([0, seed // SHARING])

    def pick(names):
        return str(rng.choice(list(names)))

    # The lists take turns, so that every name is met. Only what `solve` cannot mean is redrawn.
    prior = PRIORS[seed // SHARING % len(PRIORS)]
    forward = FORWARDS[seed // SHARING * 8 % len(FORWARDS)]
    while not (ndims := _dimensions(prior, forward)):
        forward = pick(FORWARDS)
    while not _suits(noise := pick(NOISES), forward):
        pass
    bounds = str(rng.choice(list(BOUNDS), p=(0.7, 0.2, 0.1)))
    masked, precision = rng.random() < 0.25 and noise != "function", pick(("float32", "float64"))
    form = Form(prior, forward, noise, bounds, masked, None, precision)
    low, high = np.array(rng.choice(list(UNKNOWNS), p=list(UNKNOWNS.values())))
    ndim, shape = rng.choice(ndims), ()
    while not low <= math.prod(shape) * (1 + form.is_complex) <= high:
        shape = rng.integers(3, 2 * high ** (1 / ndim), ndim)
        shape += shape % 2 * (forward == "Downsample")
    cells = rng.uniform(1, 2, ndim) if rng.random() < 0.2 else 1
    return form._replace(grid=mj.Grid(shape, _unit(rng) * cells / max(shape)))


def _dimensions(prior, forward):
    ndims = set(_DIMENSIONS.get(prior, (1, 2, 3))) & set(_DIMENSIONS.get(forward, (1, 2, 3)))
    return sorted(ndims & {1} if (prior, forward) == ("TotalVariation", "Points") else ndims)


def _suits(noise, forward):
    if noise in ("Poisson", "Transmission"):
        return forward not in _SIGNED
    if noise == "function":
        return forward not in ("Fourier", "Sense")
    return noise != "WhiteNoise" or forward in _ON_GRIDS


def _unit(rng):
    return 10 ** rng.uniform(-8, 8)


class Verdict(NamedTuple):
    """How a solution compares with the minimum, relative to that."""

    excess: float
    rounding: float
    """The excess of the minimiser itself, once it is rounded to the solution's precision."""
    verified: bool
    """Whether the value is that of the coefficients, and the minimum is certain if convex."""

    @property
    def holds(self):
        return self.verified and abs(self.excess) <= ACCURACY + 2 * self.rounding


class Model:
    """Build and solve it under `jax.enable_x64(form.precision == "float64")`."""

    def __init__(self, seed):
        self.form = form = form_of(seed)
        self.grid, self.dtype = form.grid, np.dtype(form.precision)
        self.fixed = np.random.default_rng([1, seed // SHARING])
        self.rng = rng = np.random.default_rng([2, seed])
        self.level, self.strength = 10 ** rng.uniform(-3, -1), 10 ** rng.uniform(-2, 2)
        self.unit, truth = _unit(rng), self._scene()
        # The data's unit is the peak of their values, except that counts have their own.
        peak = {"Poisson": self.level**-2, "Transmission": 2}.get(form.noise, _unit(rng))
        forward, self.predict = self._forward(truth, peak)
        self.truth = self._real(self.unit * truth.ravel(), form.is_complex)
        self.mean = self._held(self.unit * rng.choice([0, 0.3]))
        potential, self.misfits = self._potential(forward)
        prior, self.synthesis, self.energies = self._prior()
        self.bounds = BOUNDS[form.bounds] and tuple(
            end and self._held(end * self.unit) for end in BOUNDS[form.bounds]
        )
        self.posterior = mj.Posterior(prior, potential, self.bounds)

    def verdict(self, solution):
        """The prior's part of I is taken from the coefficients, and Φ from the value."""
        value = self._real(np.asarray(solution.value), self.form.is_complex)
        x = self._standardised(solution)
        terms, to_value, start = self.problem(x)
        inside = _nearest(to_value, 0.4 * self.unit) if self._has_walls else start
        local = bool(solution.local)
        best, solved = newton.minimise(terms, start, inside, 12 if local else 60)
        least, ours = newton.total(terms, best), self._objective(x, value)
        least = min(least, ours) if local else least
        rounded = self._held(to_value(best))
        kept = best if self.synthesis is not None else rounded
        rounding = self._objective(kept, rounded) / newton.total(terms, best) - 1
        slack = 100 * np.finfo(self.dtype).eps * max(np.max(abs(value)), self.mean)
        consistent = np.max(abs(to_value(start) - value)) <= max(slack, 1e-10 * self.unit)
        low, high = self.bounds or (None, None)
        feasible = np.all(value == np.clip(value, low, high))
        verified = bool(consistent and feasible and (solved or local))
        return Verdict(float(ours / least - 1), float(max(rounding, 0)), verified)

    def problem(self, x):
        """The terms of I, the map from their variable to u, and that variable for these ξ."""
        parts, matrix = 1 + self.form.is_complex, self.synthesis
        if matrix is None:
            to_value = Affine(scipy.sparse.eye_array(len(x), format="csr"), np.zeros(len(x)))
        else:
            if matrix.shape[1] > len(matrix):  # A padded field has more coefficients than matter.
                basis, root = scipy.linalg.qr(matrix.T, mode="economic")
                matrix, x = root.T, (x.reshape(parts, -1) @ basis).ravel()
            to_value = Affine(self._each_part(matrix), self._mean_value())
        terms = [term._replace(image=term.image.after(to_value)) for term in self.misfits]
        for sign, end in zip((1, -1), self.bounds or (), strict=False):
            if end is not None:
                moves = abs(to_value.matrix).sum(1) > 0
                gap = Affine(sign * to_value.matrix[moves], sign * (to_value.offset[moves] - end))
                terms.append(Term(newton.Wall(), gap))
        return [*self.energies(len(x)), *terms], to_value, x

    @property
    def _has_walls(self):
        return self.bounds is not None or self.form.noise == "Poisson"

    def _objective(self, x, value):
        return newton.total(self.energies(len(x)), x) + newton.total(self.misfits, value)

    def _standardised(self, solution):
        if self.synthesis is None:
            return self._real(np.asarray(solution.value), self.form.is_complex)
        scales = np.asarray(_coefficient_scales(self.posterior.prior), float)
        return self._real(np.asarray(solution.coefficients) / scales, self.form.is_complex)

    def _scene(self):
        """Boxes and a bump on a dark ground, from 0 to 1."""
        rng, places = self.rng, self.grid.centres / self.grid.extent
        scene = np.zeros(self.grid.shape)
        for _ in range(4):
            offsets = abs(places - rng.uniform(0.2, 0.8, self.grid.ndim))
            scene += rng.uniform(0.2, 1) * np.all(offsets < rng.uniform(0.1, 0.3), -1)
        scene += np.maximum(1 - 4 * np.sum((places - rng.uniform(0.3, 0.7)) ** 2, -1), 0) ** 2
        return scene / scene.max() * (np.exp(3j * places[..., 0]) if self.form.is_complex else 1)

    def _forward(self, truth, peak):
        """The forward map and its twin. Where it has no gain, that sets the unit of u."""
        if self.form.forward in NONLINEAR:
            return self._nonlinear(peak)
        operator = self._operator(self.form.forward, peak / self.unit)
        matrix = _tabulated(_applied, operator, self.grid.shape).T
        gain = np.max(abs(matrix @ truth.ravel()))
        if self.form.noise in ("Poisson", "Transmission") or self.form.forward in _WITH_GAIN:
            self.unit = peak / gain
        else:
            self.unit = np.clip(self.unit, 1e-8 / gain, 1e8 / gain)
        self.data_shape = operator.output_shape
        if self.form.has_complex_data:
            columns = np.hstack([matrix, 1j * matrix]) if self.form.is_complex else matrix
            matrix = np.vstack([columns.real, columns.imag])
        return operator, Affine(newton.compact(matrix))

    def _operator(self, name, gain):
        grid, fixed, rng = self.grid, self.fixed, self.rng
        share, longest = fixed.uniform(0.2, 1.2), max(grid.shape[-2:])
        rows = max(int(share * grid.size), 3)
        match name:
            case "Identity":
                return operators.Identity(grid)
            case "Mask":
                return operators.Mask(grid, self._some(grid.shape, rng.uniform(0.3, 0.9)))
            case "Blur":
                boundary = str(fixed.choice(["reflect", "periodic", "zero", "valid"]))
                return operators.Blur(grid, gain * self._psf(), boundary)
            case "Downsample":
                return operators.Downsample(grid, 2) @ operators.Blur(grid, gain * self._psf())
            case "Upsample":
                return operators.Upsample(grid, (2, 1, 1)[: grid.ndim])
            case "Heat":
                boundary = str(fixed.choice(["neumann", "dirichlet", "periodic"]))
                return operators.Heat(grid, (rng.uniform(0.5, 2) * grid.spacing[0]) ** 2, boundary)
            case "Points":
                return operators.Points(grid, self._places(rows // 2 + 1))
            case "Matrix":
                return operators.Matrix(gain * rng.normal(size=(rows, grid.size)) / rows**0.5, grid)
            case "Linear":
                weights = jnp.asarray(gain * rng.uniform(0.5, 1.5, grid.shape) / grid.shape[0])
                return operators.Linear(lambda u: jnp.cumsum(weights * u, 0), grid)
            case "Foreign":
                matrix = scipy.sparse.random_array(
                    (rows, grid.size), density=5 / grid.size, format="csr", rng=fixed
                )
                matrix.data = (gain * rng.random(matrix.nnz) / 3).astype(self.dtype)
                return operators.Foreign(matrix, grid)
            case "Radon" | "FanBeam":
                count, span = int(share * longest) + 2, np.pi * rng.choice([1, 1, 2 / 3])
                angles, reach = np.arange(count) * span / count, 2 * max(grid.extent)
                if name == "Radon":
                    return operators.Radon(grid, angles, longest + 1)
                return operators.FanBeam(
                    grid, 2 * angles, longest + 1, source=reach, detector=reach
                )
        places = grid.centres / grid.extent
        kept = self._some(grid.shape, rng.uniform(0.2, 0.7))
        kept |= np.all(abs(places - 0.5) < 0.15, -1)
        if name == "Fourier":
            return operators.Fourier(grid, kept)
        turns = rng.uniform(-3, 3, (2, 3, grid.ndim))
        sizes, phases = np.einsum("kcd,...d->kc...", turns, places)
        return operators.Sense(grid, gain * (1.2 + np.cos(sizes)) * np.exp(1j * phases) / 2, kept)

    def _nonlinear(self, peak):
        grid, name = self.grid, self.form.forward
        if name == "Darcy":
            self.unit, rate = 1.0, peak / max(grid.extent) ** 2
            forward = operators.Darcy(grid, self._places(20), 10 * rate, flux={"left": 0.0})
            self.data_shape = forward.output_shape

            def in_float64(function, u):
                with jax.enable_x64():
                    return np.asarray(function(_doubled(forward), u.reshape(grid.shape)))

            pressures = functools.partial(in_float64, _jitted_call)
            return forward, Curved(pressures, lambda u: in_float64(_slopes, u).reshape(20, -1))
        blur = self._operator("Blur", 1)
        matrix, self.data_shape = _tabulated(_applied, blur, grid.shape).T, blur.output_shape
        a, b = self._held(peak), self._held(1 / self.unit)
        outer, inner = jnp.asarray(a), jnp.asarray(b)
        if name == "Blur of exp":
            return lambda u: outer * blur(jnp.exp(inner * u - 1)), Curved(
                lambda u: a * (matrix @ np.exp(b * u - 1)),
                lambda u: matrix * (a * b * np.exp(b * u - 1)),
            )
        return lambda u: outer * (1 + jnp.tanh(blur(inner * u))) / 2, Curved(
            lambda u: a * (1 + np.tanh(matrix @ (b * u))) / 2,
            lambda u: matrix * (a * b / 2 / np.cosh(matrix @ (b * u)) ** 2)[:, None],
        )

    def _psf(self):
        shape = [self.fixed.integers(2, min(n - 1, 9) + 1) for n in self.grid.shape]
        if self.fixed.random() < 0.5:
            psf = self.rng.random(shape)
        else:
            bells = [np.exp(-self.rng.uniform(1, 4) * np.linspace(-1, 1, n) ** 2) for n in shape]
            psf = functools.reduce(np.multiply.outer, bells)
        return psf / psf.sum()

    def _potential(self, forward):
        name, rng, shape = self.form.noise, self.rng, self.data_shape
        clean = self.predict(self.truth).reshape(1 + self.form.has_complex_data, -1)
        seen = self._some(clean.shape[1], 0.7 if self.form.masked else 1)
        mask = {"mask": seen.reshape(shape)} if self.form.masked else {}
        rows = scipy.sparse.eye_array(len(seen), format="csr")[seen]

        def term(law, data, weights):
            """law(weights · (prediction − data)), on the data that count."""
            matrix = scipy.sparse.block_diag([weights] * len(clean), format="csr")
            outer, inner = Affine(matrix, -(matrix @ data.ravel())), self.predict
            if isinstance(inner, Affine):
                image = Affine(newton.compact(matrix @ inner.matrix), outer.offset)
            else:
                image = Curved(lambda u: outer(inner(u)), lambda u: matrix @ inner.jacobian(u))
            return Term(law, image, len(clean))

        def given(data):
            data = data.astype(self.dtype)
            return (data[0] + 1j * data[1] if len(data) == 2 else data).reshape(shape)

        if name == "Poisson":
            background = self._held(rng.choice([0, 0.01]) * clean.max())
            counts = rng.poisson(np.maximum(clean, 0) + background).astype(float)
            seen &= self.predict(np.full(self.grid.size, self.unit)) + background > 1e-9
            rows = scipy.sparse.eye_array(len(seen), format="csr")[seen]
            twin = term(newton.Emitted(counts[0, seen]), 0 * clean - background, rows)
            return likelihoods.Poisson(forward, given(counts), background, **mask), [twin]
        if name == "Transmission":
            beam = self._held(np.array([1, rng.choice([0, 0.01])]) / self.level**2)
            counts = rng.poisson(beam[0] * np.exp(-clean) + beam[1]).astype(float)
            twin = term(newton.Transmitted(counts[0, seen], *beam), 0 * clean, rows)
            return likelihoods.Transmission(forward, given(counts), *beam, **mask), [twin]

        std, errors = self._held(self.level * np.max(abs(clean))), rng.normal(size=clean.shape)
        law, weights, spread = power(2), rows / std, {"std": std}
        if name == "uneven Gaussian":
            stds = self._held(std * 10 ** rng.uniform(0, 1, len(seen)))
            errors, weights, spread = errors * stds / std, rows / stds, {"std": stds.reshape(shape)}
        elif name == "correlated Gaussian":
            correlation = scipy.linalg.toeplitz(rng.uniform(0.2, 0.9) ** np.arange(len(seen)))
            covariance = self._held(std**2 * correlation)
            errors = errors @ np.linalg.cholesky(correlation).T
            root = np.linalg.cholesky(covariance[seen][:, seen])
            weights, spread = np.linalg.inv(root) @ rows, {"covariance": covariance}
            weights = scipy.sparse.csr_array(weights * (abs(weights) > 1e-12 / std))
        elif name in ("Laplace", "StudentT"):
            errors = rng.standard_t(3, clean.shape)
        data = self._held(clean + std * errors)

        if name == "Laplace":
            potential, law = likelihoods.Laplace(forward, given(data), std, **mask), power(1)
        elif name == "StudentT":
            potential = likelihoods.StudentT(forward, given(data), std, **mask)
            law, weights = newton.lorentzian(2.5), weights / 2
        elif name == "WhiteNoise":
            strength = std * math.prod(forward.output_grid.spacing) ** 0.5
            potential = likelihoods.WhiteNoise(forward, given(data), strength, **mask)
        elif name == "function":
            y, sigma = jnp.asarray(given(data)), jnp.asarray(std)

            def potential(u):
                return jnp.sum(((forward(u) - y) / sigma) ** 2) / 2
        else:
            potential = likelihoods.Gaussian(forward, given(data), **spread, **mask)
        twins = [term(law, data, weights)]
        if name == "sum":
            data = self._held(clean + 4 * std * rng.normal(size=clean.shape))
            potential += likelihoods.Gaussian(forward, given(data), 4 * std, **mask)
            twins.append(term(law, data, weights / 4))
        return potential, twins

    def _prior(self):
        """The prior, its S as a matrix if it has one, and its terms for a variable of any size.

        The scale is that which suits the truth, over the `strength`.
        """
        name, parts = self.form.prior, 1 + self.form.is_complex
        build, law, p = self._family()
        deviation = self.truth - self._mean_value()
        if name in ("TotalVariation", "CauchyDifference", "ShiftInvariant"):
            terms = self._analysis(build(1.0), law)
            size = np.mean(np.concatenate([abs(term.image(deviation)) for term in terms]))
            scale = self._held(size / self.strength)
            images = [Affine(term.image.matrix / scale) for term in terms]
            images = [Affine(k.matrix, -k(self._mean_value())) for k in images]
            terms = [term._replace(image=k) for term, k in zip(terms, images, strict=True)]
            return build(scale), None, lambda _: terms

        def matrix_of(prior):
            return _tabulated(_synthesised, _synthesis(prior), self.grid.shape)

        size = 0.4 * self.unit
        if p is not None:  # S has orthogonal columns.
            matrix = matrix_of(build(1.0))
            x = deviation.reshape(parts, -1) @ matrix / np.sum(matrix**2, 0)
            size = np.mean(np.linalg.norm(x, axis=0) ** p) ** (1 / p)
        prior = build(self._held(size / self.strength))

        def energies(size):
            return [Term(law, Affine(scipy.sparse.eye_array(size, format="csr")), parts)]

        return prior, matrix_of(prior), energies

    def _family(self):
        """The prior for each scale, its law, and the power whose mean estimates that scale."""
        name, grid, fixed, rng, mean = self.form.prior, self.grid, self.fixed, self.rng, self.mean
        side, uneven = max(grid.extent), self._held(10 ** rng.uniform(-0.5, 0.5, grid.shape))
        p = {"Besov p=2": 2, "Besov 1<p<2": float(self._held(rng.uniform(1.05, 1.95)))}.get(name, 1)
        smoothness = rng.uniform(1, 2) + (self.form.forward == "Points") * (grid.ndim / p - 0.9)
        besov = functools.partial(
            priors.Besov,
            grid,
            smoothness,
            p=p,
            wavelet=str(fixed.choice(["haar", "db2", "db4", "sym4"])),
            mean=mean,
            boundary=str(fixed.choice(["free", "free", "periodic"])),
        )
        match name:
            case "Matern":
                boundary = str(fixed.choice(["free", "free", "periodic", "neumann", "dirichlet"]))
                nu, length = rng.choice([0.5, 1, 1.5, 2.5]), side * rng.uniform(0.03, 0.25)
                options = {"mean": mean, "boundary": boundary, "max_length": side / 4}
                return lambda s: priors.Matern(grid, nu, length, s, **options), power(2), None
            case "Gaussian":
                return lambda s: priors.Gaussian((s * uneven) ** 2, mean), power(2), None
            case "dense Gaussian":
                places = grid.centres.reshape(-1, grid.ndim) / side / rng.uniform(0.03, 0.25)
                kernel = np.exp(-np.linalg.norm(places[:, None] - places, axis=-1))
                means = np.full(grid.shape, mean)
                return (
                    lambda s: priors.Gaussian(None, means, covariance=s**2 * kernel),
                    power(2),
                    None,
                )
            case "Brownian" | "BrownianBridge":
                times = np.linspace(0, 1, grid.size) if rng.random() < 0.5 else grid.axes[0] / side
                return lambda s: getattr(priors, name)(times, s, mean), power(2), None
            case "Laplace":
                return lambda s: priors.Laplace(uneven / s, mean), power(1), 1
            case "Cauchy":
                return lambda s: priors.Cauchy.like(besov(s)), newton.lorentzian(), 1
            case "Independent":
                energy, law = _OWN_LAWS[fixed.integers(2)]
                return lambda s: priors.Independent.like(besov(s), energy), law, 1
            case "TotalVariation":
                return lambda s: priors.TotalVariation(grid, s, mean), power(1), None
            case "CauchyDifference":
                return lambda s: priors.CauchyDifference(grid, s, mean), newton.lorentzian(), None
            case "ShiftInvariant":
                return lambda s: priors.ShiftInvariant(besov(s, levels=2)), power(1), None
        return besov, power(p), p

    def _analysis(self, prior, law):
        """The terms in u − mean of a prior without draws, at the scale 1."""
        parts, grid = 1 + self.form.is_complex, self.grid
        if isinstance(prior, priors.ShiftInvariant):
            return [
                Term(law, Affine(self._each_part(_tabulated(_bands, prior, grid.shape).T)), parts)
            ]
        slopes = np.vstack(differences(grid))
        if isinstance(prior, priors.TotalVariation):
            slopes, parts = slopes * math.prod(grid.spacing), parts * grid.ndim
        return [Term(law, Affine(self._each_part(slopes)), parts)]

    def _each_part(self, matrix):
        return newton.compact(np.kron(np.eye(1 + self.form.is_complex), matrix))

    def _mean_value(self):
        return self._real(np.full(self.grid.size, self.mean), self.form.is_complex)

    def _some(self, shape, share):
        chosen = self.rng.random(shape) < share
        chosen.flat[chosen.size // 2] = True
        return chosen

    def _places(self, count):
        return self.rng.uniform(0.02, 0.98, (count, self.grid.ndim)) * self.grid.extent

    def _held(self, x):
        """In float64, the numbers that the solve's precision holds."""
        return np.asarray(x, self.dtype).astype(float)[()]

    @staticmethod
    def _real(z, paired):
        return np.concatenate([z.real, z.imag] if paired else [z], None, dtype=float)


_OWN_LAWS = (
    (
        lambda x: jnp.sqrt(1 + x * x),
        newton.Radial(
            lambda s: s * s / (np.hypot(1, s) + 1),
            lambda s: s / np.hypot(1, s),
            lambda s: np.hypot(1, s) ** -3,
        ),
    ),
    (
        lambda x: 3 * jnp.log1p(abs(x)),
        newton.Radial(lambda s: 3 * np.log1p(s), lambda s: 3 / (1 + s), lambda s: 0),
    ),
)


def _nearest(to_value, level):
    """A variable whose u is close to this constant."""
    matrix = to_value.matrix
    gram = matrix @ matrix.T
    gram = gram.toarray() if scipy.sparse.issparse(gram) else gram
    gram = gram + 1e-13 * np.trace(gram) * np.eye(len(gram))
    return matrix.T @ np.linalg.solve(gram, level - to_value.offset)


def _doubled(part):
    def doubled(x):
        return x.astype(np.result_type(x.dtype, float)) if eqx.is_inexact_array(x) else x

    return jax.tree.map(doubled, part)


def _tabulated(function, part, shape):
    """A row for each cell: the linear `function(part, u)` there, in float64."""
    with jax.enable_x64():
        units = np.eye(math.prod(shape)).reshape(-1, *shape)
        if isinstance(part, operators.Linear):  # Its function would be compiled for each model.
            return np.asarray(jax.vmap(part.fn)(units)).reshape(len(units), -1)
        rows = np.asarray(_on_each(function, part, units))
    return rows * (abs(rows) > 1e-14 * np.max(abs(rows), 0))


@eqx.filter_jit
def _on_each(function, part, units):
    return jax.vmap(lambda u: function(_doubled(part), u).ravel())(units)


def _applied(operator, u):
    return operator(u)


def _synthesised(synthesis, u):
    return synthesis.adjoint(u)


@eqx.filter_jit
def _synthesis(prior):
    """In the precision of the solve, since the rounding of its scales is part of the model."""
    return prior.synthesis()


def _bands(prior, u):
    split = prior.split()
    bands = zip(split.penalties, split.images(u), strict=True)
    return jnp.concatenate([(g.factor * g.weights * z).ravel() for g, z in bands])


@eqx.filter_jit
def _coefficient_scales(prior):
    return prior.coefficient_scales()


_jitted_call = eqx.filter_jit(_applied)
_slopes = eqx.filter_jit(lambda forward, u: jax.jacrev(forward)(u))


def outcome(seed):
    """What a solve with default settings does, as plain values. A model may `fail`, but not lie."""
    form = form_of(seed)
    with jax.enable_x64(form.precision == "float64"):
        model = Model(seed)
        facts = {"seed": seed, "noise": model.level, "strength": model.strength}
        try:
            solution = mj.solve(model.posterior, progress=False)
        except mj.SolveError as error:
            return facts | {
                "result": "failed",
                "steps": int(error.solution.steps),
                "why": str(error),
            }
        verdict = model.verdict(solution)
    result = "converged" if verdict.holds else "false"
    return facts | {"result": result, "steps": int(solution.steps), **verdict._asdict()}
