"""Scientific programs that between them use most of Numba's language."""

import cmath
import copyreg
import math
from collections import namedtuple

import numpy as np
from numba import float64, njit, prange, stencil, vectorize
from numba.experimental import jitclass
from numba.typed import Dict, List

from .program import programs

# --- target_tracking

StateSpace = namedtuple("StateSpace", ["F", "Q", "H", "R"])
Belief = namedtuple("Belief", ["mean", "cov"])


@njit
def kalman_step(model, belief, y):
    m = model.F @ belief.mean
    P = model.F @ belief.cov @ model.F.T + model.Q
    v = y - np.dot(model.H, m)
    S = model.H @ P @ model.H.T + model.R
    S_inv = np.linalg.inv(S)
    K = P @ model.H.T @ S_inv
    loglik = -0.5 * (np.log(np.linalg.det(2 * np.pi * S)) + v @ S_inv @ v)
    return Belief(mean=m + K @ v, cov=P - K @ S @ K.T), loglik


@njit
def target_tracking(x, fixes, dt):
    """Kalman likelihood of position fixes of a target that turns and feels drag."""
    turn, drag, q, sx, sy, rho = x
    c, s = math.cos(turn * dt), math.sin(turn * dt)
    F = np.eye(4)
    F[0, 2] = F[1, 3] = dt
    F[2:, 2:] = math.exp(-drag * dt) * np.array([[c, -s], [s, c]])
    Q = q**2 * np.kron(np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]]), np.eye(2))
    R = np.array([[sx * sx, rho * sx * sy], [rho * sx * sy, sy * sy]])
    model = StateSpace(F, Q, np.eye(2, 4), R)
    belief = Belief(np.zeros(4), np.diag(np.array([4.0, 4.0, 1.0, 1.0])))
    total = 0.0
    for y in fixes:
        belief, loglik = kalman_step(model, belief, y)
        total -= loglik
    return total


# --- universal_kriging


@njit
def matern52(r, amplitude=1.0):
    s = math.sqrt(5.0) * r
    return amplitude**2 * (1.0 + s + s * s / 3.0) * math.exp(-s)


@njit
def covariance(kernel, z, amplitude, nugget=0.0, jitter=1e-8):
    n = len(z)
    K = np.empty((n, n))
    for i in range(n):
        K[i, i] = kernel(0.0, amplitude) + nugget**2 + jitter
        for j in range(i):
            K[i, j] = K[j, i] = kernel(np.linalg.norm(z[i] - z[j]), amplitude=amplitude)
    return K


@njit
def universal_kriging(x, kernel, sites, y, restricted=True):
    """Restricted likelihood of an anisotropic Gaussian process with a linear trend."""
    amplitude, nugget = np.exp(x[:2])
    c, s = np.cos(x[4]), np.sin(x[4])
    z = sites @ np.array([[c, -s], [s, c]]) / np.exp(x[2:4])
    L = np.linalg.cholesky(covariance(kernel, z, amplitude, nugget=nugget))
    trend = np.linalg.solve(L, np.hstack((np.ones((len(y), 1)), sites)))
    white = np.linalg.solve(L, y)
    information = trend.T @ trend
    resid = white - trend @ np.linalg.solve(information, trend.T @ white)
    nll = 0.5 * np.dot(resid, resid) + np.log(np.diag(L)).sum()
    if restricted:
        _, logdet = np.linalg.slogdet(information)
        nll += 0.5 * logdet
    return nll


# --- reactor_control


@jitclass
class Controller:
    kp: float
    ki: float
    kd: float
    integral: float
    previous: float

    def __init__(self, kp, ki, kd):
        self.kp, self.ki, self.kd = kp, ki, kd
        self.integral = 0.0
        self.previous = 0.0

    def update(self, error, dt):
        self.integral += error * dt
        slope = (error - self.previous) / dt
        self.previous = error
        return self.kp * error + self.ki * self.integral + self.kd * slope


@jitclass([("state", float64[:]), ("activation", float64)])
class Reactor:
    def __init__(self, concentration, temperature, activation):
        self.state = np.array([concentration, temperature])
        self.activation = activation

    @property
    def temperature(self):
        return self.state[1]

    def advance(self, coolant, feed, dt):
        c, T = self.state
        rate = 7.2e10 * math.exp(-self.activation / T) * c
        self.state[0] += dt * (1.0 - c - rate)
        self.state[1] += dt * (feed - T + 209.0 * rate + 2.09 * (coolant - T))


@njit
def reactor_control(x, setpoint, feed, dt):
    """Tracking error and effort of a PID loop cooling an exothermic stirred tank."""
    pid = Controller(x[0], x[1], x[2])
    tank = Reactor(0.88, setpoint[0], 8750.0)
    cost = 0.0
    for target, inlet in zip(setpoint, feed):  # noqa: B905
        error = target - tank.temperature
        action = 25.0 * math.tanh(pid.update(error, dt) / 25.0)
        tank.advance(x[3] + action, inlet, dt)
        cost += (error**2 + 0.01 * action**2) * dt
    return cost


# --- flood_routing


@jitclass([("stage", float64[::1]), ("storage", float64[::1]), ("crest", float64)])
class Reservoir:
    def __init__(self, stage, storage, crest):
        self.stage = stage
        self.storage = storage
        self.crest = crest

    def level(self, volume):
        return np.interp(volume, self.storage, self.stage)

    def spill(self, volume, width):
        head = self.level(volume) - self.crest
        return 1.7 * width * head**1.5 if head > 0 else 0.0


@njit
def releases(lake, inflow, volume, width, dt):
    for q_in in inflow:
        q_out = lake.spill(volume + 0.5 * dt * (q_in - lake.spill(volume, width)), width)
        volume += dt * (q_in - q_out)
        yield q_out


@njit
def flood_routing(x, lake, knots, gauge, dt):
    """Misfit at a gauge below a dam; x is the weir width, the reach, then the hydrograph."""
    width, lag, weight = x[:3]
    inflow = np.interp(dt * np.arange(len(gauge)), knots, x[3:])
    d = lag * 3600 * (1 - weight) + 0.5 * dt  # Muskingum coefficients
    c0, c1 = (0.5 * dt - lag * 3600 * weight) / d, (0.5 * dt + lag * 3600 * weight) / d
    flow = before = gauge[0]
    misfit = 0.0
    for t, q in enumerate(releases(lake, inflow, 2.2e6, width, dt)):
        flow = c0 * q + c1 * before + (1 - c0 - c1) * flow
        before = q
        misfit += (flow - gauge[t]) ** 2
    return math.sqrt(misfit / len(gauge))


# --- optical_coating

LAYER = np.dtype([("n", "f8"), ("k", "f8"), ("cauchy", "f8"), ("thickness", "f8"), ("free", "?")])


@njit("complex128(complex128, float64)")
def cos_refracted(index, sin_incident):
    return cmath.sqrt(1 - (sin_incident / index) ** 2)


@njit
def reflectance(stack, wavelength, angle, substrate=1.52):
    b, c = 1.0 + 0j, substrate * cos_refracted(substrate, math.sin(angle))
    for layer in stack[::-1]:
        index = complex(layer.n + layer.cauchy / wavelength**2, -layer.k)
        eta = index * cos_refracted(index, math.sin(angle))
        phase = 2 * np.pi * eta * layer["thickness"] / wavelength
        cos, sin = np.cos(phase), np.sin(phase)
        b, c = cos * b + 1j * sin * c / eta, 1j * eta * sin * b + cos * c
    r = (math.cos(angle) * b - c) / (math.cos(angle) * b + c)
    return (r * r.conjugate()).real


@njit
def optical_coating(x, layers, wavelengths, target):
    """Merit of an edge filter in s-polarised light; x is the free thicknesses, then the tilt."""
    stack = layers.copy()
    used = 0
    for i in range(len(stack)):
        if stack[i].free:
            stack[i].thickness = x[used]
            used += 1
    spectrum = np.array([reflectance(stack, w, angle=x[-1]) for w in wavelengths])
    return np.mean((spectrum - target) ** 2) + 0.01 * stack["thickness"].sum()


# --- peierls_chain


@vectorize
def fermi(energy, mu, kT):
    return 1.0 / (1.0 + math.exp((energy - mu) / kT))


@njit
def peierls_chain(x, onsite, kT, hopping=2.5, coupling=4.1, spring=21.0):
    """Grand potential and charging energy of a tight-binding chain with displacements x."""
    stretch = np.diff(x)
    t = hopping * np.exp(-coupling * stretch / hopping)
    H = np.diag(onsite) - np.diag(t, 1) - np.diag(t, -1)
    levels, orbitals = np.linalg.eigh(H)
    charge = 2 * (orbitals**2 * fermi(levels, 0.0, kT)).sum(axis=1) - 1
    band = -2 * kT * np.sum(np.logaddexp(0.0, -levels / kT))
    elastic = 0.5 * spring * np.linalg.norm(stretch) ** 2
    return band + elastic + 2.0 * np.dot(charge, charge)


# --- phylogeny


@njit
def partial_likelihood(node, children, transitions, pattern):
    if node < len(pattern):
        tip = np.zeros(4)
        tip[pattern[node]] = 1.0
        return tip
    partial = np.ones(4)
    for child in children[node - len(pattern)]:
        below = partial_likelihood(child, children, transitions, pattern)
        partial *= transitions[child] @ below
    return partial


@njit
def phylogeny(x, children, alignment):
    """Felsenstein pruning under Kimura's model; x is the branch lengths, then kappa."""
    kappa = x[-1]
    transitions = List()
    for length in x[:-1]:
        e1 = math.exp(-4 * length / (kappa + 2))
        e2 = math.exp(-2 * length * (kappa + 1) / (kappa + 2))
        P = np.full((4, 4), 0.25 - 0.25 * e1)
        for base in range(4):
            P[base, base] = 0.25 + 0.25 * e1 + 0.5 * e2
            P[base, base ^ 1] = 0.25 + 0.25 * e1 - 0.5 * e2
        transitions.append(P)
    seen = Dict()  # most site patterns repeat
    total = 0.0
    for pattern in alignment:
        key = 0
        for base in pattern:
            key = 4 * key + base
        if key not in seen:
            root = partial_likelihood(len(transitions), children, transitions, pattern)
            seen[key] = math.log(root.mean())
        total -= seen[key]
    return total


# --- gray_scott


@stencil
def laplacian(a):
    return a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1] - 4.0 * a[0, 0]


@vectorize
def huber(r, delta):
    return 0.5 * r * r if abs(r) < delta else delta * (abs(r) - 0.5 * delta)


@njit(fastmath=True)
def gray_scott(x, seed, image, nsteps):
    """Robust misfit of a reaction-diffusion pattern to an image."""
    du, dv, feed, kill, dose = x
    u, v = 1.0 - 2.0 * dose * seed, dose * seed
    for _ in range(nsteps):
        reaction = u * v**2
        u += du * laplacian(u) - reaction + feed * (1.0 - u)
        v += dv * laplacian(v) + reaction - (feed + kill) * v
    return huber(v - image, 0.2).sum()


# --- expected_shortfall


@njit
def expected_shortfall(x, drift, cov, nscenarios, level=0.95, dof=6.0, seed=7):
    """Tail loss of a softmax portfolio over Student t scenarios, net of its mean return."""
    np.random.seed(seed)
    weights = np.exp(x - x.max())
    weights /= weights.sum()
    shocks = np.random.randn(nscenarios, len(x)) @ np.linalg.cholesky(cov).T
    losses = np.empty(nscenarios)
    for s in range(nscenarios):
        mixing = math.sqrt(dof / np.random.chisquare(dof))
        losses[s] = -np.dot(weights, np.expm1(drift + mixing * shocks[s]))
    tail = np.sort(losses)[int(level * nscenarios) :]
    largest = weights[np.argsort(-weights)[:3]]
    return tail.mean() + losses.mean() + 0.05 * largest.sum() ** 2


# --- star_photometry


@njit("float64(float64, float64)", fastmath=True)
def pixel_share(offset, sigma):
    scale = 1.0 / (math.sqrt(2.0) * sigma)
    return 0.5 * (math.erf((offset + 0.5) * scale) - math.erf((offset - 0.5) * scale))


@njit(parallel=True, fastmath=True)
def star_photometry(x, counts):
    """Negative binomial fit of a crowded field; x is seeing, sky, dispersion, then the stars."""
    sigma, sky, k = x[0], x[1], x[2]
    stars = x[3:].reshape(-1, 3)
    flux = 10.0 ** (-0.4 * stars[:, 2])
    nll = 0.0
    for i in prange(counts.shape[0]):
        for j in range(counts.shape[1]):
            mu = sky
            for s in range(len(stars)):
                share = pixel_share(i - stars[s, 0], sigma) * pixel_share(j - stars[s, 1], sigma)
                mu += flux[s] * share
            n = counts[i, j]
            ways = math.lgamma(n + k) - math.lgamma(k) - math.lgamma(n + 1.0)
            nll -= ways + k * math.log(k / (k + mu)) + n * math.log(mu / (k + mu))
    return nll


# --- data (synthetic; RandomState streams are frozen across NumPy versions)


def _cases():
    rs = np.random.RandomState(3)
    heading = 0.1 * np.arange(100)
    velocity = np.column_stack([np.cos(heading), np.sin(heading)]) + 0.2 * rs.randn(100, 2)
    fixes = np.cumsum(0.5 * velocity, axis=0) + 0.3 * rs.randn(100, 2)
    yield target_tracking, [0.15, 0.05, 0.3, 0.35, 0.25, 0.2], (fixes, 0.5)

    sites = rs.uniform(0, 6, (80, 2))
    y = 0.3 * sites[:, 0] + np.sin(sites @ [1.0, 0.6]) + 0.1 * rs.randn(80)
    yield universal_kriging, [-0.2, -1.9, 0.3, 0.8, 0.3], (matern52, sites, y)

    t = 0.005 * np.arange(2000)
    setpoint = 324.5 + 12 * (1 - np.exp(-t)) + 3 * np.sin(1.5 * t)
    feed = 350 + np.cumsum(0.1 * rs.randn(2000))
    yield reactor_control, [4.0, 2.5, 0.05, 299.0], (setpoint, feed, 0.005)

    stage = np.linspace(0, 16, 9)
    lake = Reservoir(stage, 2e4 * stage**2, 10.0)
    # Jitclass instances cannot be deep-copied without this.
    copyreg.pickle(type(lake), lambda r: (Reservoir, (r.stage, r.storage, r.crest)))
    hours = np.arange(288) / 6
    gauge = 15 + 110 * np.exp(-(((hours - 21) / 8) ** 2)) + 2 * rs.randn(288)
    x = [22.0, 1.8, 0.15, 14.0, 25.0, 75.0, 140.0, 90.0, 45.0, 24.0, 17.0, 13.0]
    yield flood_routing, x, (lake, 3600 * np.linspace(0, 48, 9), gauge, 600.0)

    pair = [(2.25, 2e-3, 0.03, 0.06, True), (1.45, 0.0, 0.004, 0.095, True)]
    layers = np.array([(1.38, 0.0, 0.002, 0.02, False), *pair * 6], dtype=LAYER)
    wavelengths = np.linspace(0.45, 0.85, 80)
    x = np.append(layers["thickness"][1:] * rs.uniform(0.9, 1.1, 12), 0.35)
    yield optical_coating, x, (layers, wavelengths, 1.0 * (wavelengths < 0.62))

    x = 0.04 * (-1.0) ** np.arange(32) + 0.015 * rs.randn(32)
    yield peierls_chain, x, (0.4 * rs.randn(32), 0.1)

    children = np.arange(14).reshape(7, 2)  # a balanced tree: tips 0 to 7, root 14
    sequences = np.empty((15, 300), dtype=np.int8)
    sequences[14] = rs.randint(0, 4, 300)
    for node in range(13, -1, -1):
        change = rs.choice(4, 300, p=[0.92, 0.05, 0.015, 0.015])
        sequences[node] = sequences[8 + node // 2] ^ change
    x = np.append(rs.uniform(0.05, 0.2, 14), 2.5)
    yield phylogeny, x, (children, sequences[:8].T.copy())

    i, j = np.indices((24, 24))
    r = np.hypot(i - 11.3, j - 12.4)
    image = 0.3 * np.exp(-((r - 4) ** 2) / 6) + 0.02 * rs.randn(24, 24)
    yield gray_scott, [0.16, 0.08, 0.035, 0.06, 0.3], (np.exp(-(r**2) / 16), image, 60)

    loadings = 0.03 * rs.randn(10, 3) + [0.04, 0, 0]
    cov = loadings @ loadings.T + np.diag(rs.uniform(0.02, 0.05, 10) ** 2)
    yield expected_shortfall, 0.5 * rs.randn(10), (rs.uniform(0, 0.015, 10), cov, 600)

    stars = np.column_stack([rs.uniform(4, 28, (6, 2)), rs.uniform(-9, -7, 6)])
    i, j = np.indices((32, 32))
    light = sum(
        10 ** (-0.4 * mag) / (8 * np.pi) * np.exp(-((i - a) ** 2 + (j - b) ** 2) / 8)
        for a, b, mag in stars
    )
    x = np.append([1.8, 21.0, 30.0], stars + 0.2 * rs.randn(6, 3))
    yield star_photometry, x, (rs.poisson(20 + light),)


PROGRAMS = programs(_cases())
