"""Adjoints written by hand in Numba: the limit for loops that keep the order of their sums."""

import math
from functools import partial

import numpy as np
from numba import njit

from rivals.problems import gather, log_sum_exp, sigmoid
from workloads import rates

# With no test for division by zero, LLVM can vectorise more of them.
compiled = njit(error_model="numpy")


@compiled
def rosenbrock(x):
    s, g, carried = 0.0, np.empty(x.size), 0.0
    for i in range(x.size - 1):
        a, b = x[i + 1] - x[i] * x[i], 1.0 - x[i]
        s += 100.0 * a * a + b * b
        g[i] = carried - 400.0 * a * x[i] - 2.0 * b
        carried = 200.0 * a
    g[-1] = carried
    return s, g


@compiled
def garch(p, r):
    """With three parameters in the recurrence, carrying their slopes forwards needs no memory."""
    h, ll = 1.0, 0.0
    h0 = h1 = h2 = g0 = g1 = g2 = g3 = 0.0
    for t in range(1, r.size):
        square = r[t - 1] * r[t - 1]
        h0, h1, h2 = 1.0 + p[2] * h0, square + p[2] * h1, h + p[2] * h2
        h = p[0] + p[1] * square + p[2] * h
        e, inverse = r[t] - p[3], 1.0 / h
        ll += -0.5 * (math.log(h) + e * e * inverse)
        dh = 0.5 * inverse * (e * e * inverse - 1.0)
        g0, g1, g2, g3 = g0 + dh * h0, g1 + dh * h1, g2 + dh * h2, g3 + e * inverse
    return ll, np.array([g0, g1, g2, g3])


@compiled
def logistic(w, features, labels):
    ll, g = 0.0, np.zeros(w.size)
    for i in range(features.shape[0]):
        z = 0.0
        for j in range(w.size):
            z += features[i, j] * w[j]
        odds = math.exp(z)
        ll += labels[i] * z - math.log(1.0 + odds)
        dz = labels[i] - odds / (1.0 + odds)
        for j in range(w.size):
            g[j] += dz * features[i, j]
    return ll, g


@compiled
def lennard_jones(flat):
    x, energy = flat.reshape(-1, 3), 0.0
    g = np.zeros(x.shape)
    for i in range(len(x)):
        xi, yi, zi = x[i, 0], x[i, 1], x[i, 2]
        gx = gy = gz = 0.0
        for j in range(i):
            dx, dy, dz = xi - x[j, 0], yi - x[j, 1], zi - x[j, 2]
            q = 1.0 / (dx * dx + dy * dy + dz * dz)
            q3 = q * q * q
            energy += 4.0 * (q3 * q3 - q3)
            pull = (24.0 - 48.0 * q3) * q3 * q
            gx, gy, gz = gx + pull * dx, gy + pull * dy, gz + pull * dz
            g[j, 0] -= pull * dx
            g[j, 1] -= pull * dy
            g[j, 2] -= pull * dz
        g[i, 0], g[i, 1], g[i, 2] = gx, gy, gz
    return energy, g.ravel()


@compiled
def advection(q0, steps):
    """The steps are linear, so the way back needs none of the states."""
    n, c = q0.size, 0.125
    left, right = 0.5 * c * (1.0 + c), 0.5 * c * (1.0 - c)
    q, flux = q0.copy(), np.empty(n - 1)
    for _ in range(steps):
        for i in range(n - 1):
            flux[i] = left * q[i] + right * q[i + 1]
        for i in range(n - 2):
            q[i + 1] += flux[i] - flux[i + 1]
        q[0], q[n - 1] = q[n - 2], q[1]
    s = 0.0
    for i in range(n):
        s += q[i] * q[i]
        q[i] *= 2.0
    for _ in range(steps):
        q[n - 2] += q[0]
        q[1] += q[n - 1]
        q[0] = q[n - 1] = 0.0
        for i in range(n - 1):
            flux[i] = q[i + 1] - q[i]
        for i in range(n - 2):
            q[i + 1] += right * flux[i] + left * flux[i + 1]
        q[0], q[n - 1] = left * flux[0], right * flux[n - 2]
    return s, q


@njit(inline="always")
def rates_back(p, u, v, da, db, g):
    g = g[0] + da * u, g[1] - da * u * v, g[2] + db * u * v, g[3] - db * v
    return da * (p[0] - p[1] * v) + db * (p[2] * v), db * (p[2] * u - p[3]) - da * (p[1] * u), g


@compiled
def predator_prey(parameters, steps):
    p = parameters[0], parameters[1], parameters[2], parameters[3]
    u, v, h, s, stages = 1.0, 0.5, 0.002, 0.0, np.empty((steps, 9))
    for t in range(steps):
        at = stages[t]
        at[0], at[1] = u, v
        a, b = rates(p, u, v)
        at[2], at[3] = u + 0.5 * h * a, v + 0.5 * h * b
        c, d = rates(p, at[2], at[3])
        at[4], at[5] = u + 0.5 * h * c, v + 0.5 * h * d
        e, f = rates(p, at[4], at[5])
        at[6], at[7] = u + h * e, v + h * f
        g, k = rates(p, at[6], at[7])
        u += h / 6.0 * (a + 2.0 * c + 2.0 * e + g)
        v += h / 6.0 * (b + 2.0 * d + 2.0 * f + k)
        s += (u - 1.0) * (u - 1.0)
        at[8] = 2.0 * (u - 1.0)
    du, dv, dp = 0.0, 0.0, (0.0, 0.0, 0.0, 0.0)
    for t in range(steps - 1, -1, -1):
        at = stages[t]
        du += at[8]
        su, sv = h / 6.0 * du, h / 6.0 * dv
        a, b, dp = rates_back(p, at[6], at[7], su, sv, dp)
        c, d, dp = rates_back(p, at[4], at[5], 2.0 * su + h * a, 2.0 * sv + h * b, dp)
        e, f, dp = rates_back(p, at[2], at[3], 2.0 * su + 0.5 * h * c, 2.0 * sv + 0.5 * h * d, dp)
        g, k, dp = rates_back(p, at[0], at[1], su + 0.5 * h * e, sv + 0.5 * h * f, dp)
        du, dv = du + a + c + e + g, dv + b + d + f + k
    return s, np.array(dp)


@compiled
def gaussian_mixture(p, points, k):
    """The points are the innermost loop, or the long side of a product, so that it is SIMD."""
    n, d = points.shape
    width, g, total = d * (d + 1) // 2, np.zeros(p.size), 0.0
    matrices, terms = np.zeros((k, d, d)), np.empty((k, n))
    centred, z = np.empty((d, n)), np.empty((k, d, n))
    for c in range(k):
        first, offset = k + k * d + c * width, p[c]
        entry = first + d
        for j in range(d):
            offset += p[first + j]
            matrices[c, j, j] = math.exp(p[first + j])
            for m in range(j):
                matrices[c, j, m] = p[entry]
                entry += 1
            for i in range(n):
                centred[j, i] = points[i, j] - p[k + c * d + j]
        np.dot(matrices[c], centred, z[c])
        for i in range(n):
            terms[c, i] = offset
        for j in range(d):
            for i in range(n):
                terms[c, i] -= 0.5 * z[c, j, i] * z[c, j, i]
    for i in range(n):
        top, norm = terms[0, i], 0.0
        for c in range(k):
            top = max(top, terms[c, i])
        for c in range(k):
            terms[c, i] = math.exp(terms[c, i] - top)
            norm += terms[c, i]
        total += top + math.log(norm)
        for c in range(k):
            terms[c, i] /= norm
    log_norm, ones = log_sum_exp(p[:k]), np.ones(n)
    for c in range(k):
        first, share = k + k * d + c * width, np.dot(terms[c], ones)
        g[c] = share - n * math.exp(p[c] - log_norm)
        for j in range(d):
            for i in range(n):
                z[c, j, i] *= terms[c, i]
        moments, sums, entry = np.dot(z[c], points), np.dot(z[c], ones), first + d
        for j in range(d):
            for m in range(j + 1):
                value = matrices[c, j, m]
                total += 0.5 * value * value
                g[k + c * d + m] += value * sums[j]
                slope = value - moments[j, m] + sums[j] * p[k + c * d + m]
                if m < j:
                    g[entry] = slope
                    entry += 1
                else:
                    g[first + j] = share + slope * value
    return total - n * log_norm, g


@compiled
def bundle_adjustment(p, seen, features, cameras):
    """Without the branch for no rotation, which is never taken."""
    values, blocks, row = np.empty(features.shape), np.zeros((len(seen), 2, 15)), np.empty(15)
    for i in range(len(seen)):
        gather(p, seen, cameras, i, row)
        a, b, c, weight = row[0], row[1], row[2], row[14]
        x, y, z = row[11] - row[3], row[12] - row[4], row[13] - row[5]
        cx, cy, cz = b * z - c * y, c * x - a * z, a * y - b * x
        square, dot = a * a + b * b + c * c, a * x + b * y + c * z
        angle, inverse = math.sqrt(square), 1.0 / square
        cosine, sinc = math.cos(angle), math.sin(angle) * angle * inverse
        bend = (1.0 - cosine) * inverse
        along = dot * bend
        near = 1.0 / (z * cosine + cz * sinc + c * along)
        u = (x * cosine + cx * sinc + a * along) * near
        v = (y * cosine + cy * sinc + b * along) * near
        r2 = u * u + v * v
        stretch = 1.0 + r2 * (row[9] + row[10] * r2)
        zoom = row[6] * stretch
        for k in range(2):
            own, g = v if k else u, blocks[i, k]
            g[14] = own * zoom + row[7 + k] - features[i, k]
            values[i, k], dzoom = weight * g[14], weight * own
            g[6], g[7 + k] = dzoom * stretch, weight
            g[9], g[10] = dzoom * row[6] * r2, dzoom * row[6] * r2 * r2
            radial = 2.0 * dzoom * row[6] * (row[9] + 2.0 * row[10] * r2)
            dx = near * (radial * u + (1 - k) * weight * zoom)
            dy = near * (radial * v + k * weight * zoom)
            dz = -dx * u - dy * v
            dcosine, dsinc = dx * x + dy * y + dz * z, dx * cx + dy * cy + dz * cz
            dalong = dx * a + dy * b + dz * c
            ddot = dalong * bend
            turn = inverse * (dsinc * (cosine - sinc) + dalong * dot * (sinc - 2.0 * bend))
            turn -= dcosine * sinc
            g[0] = dx * along + ddot * x + sinc * (y * dz - z * dy) + turn * a
            g[1] = dy * along + ddot * y + sinc * (z * dx - x * dz) + turn * b
            g[2] = dz * along + ddot * z + sinc * (x * dy - y * dx) + turn * c
            g[11] = dx * cosine + ddot * a + sinc * (dy * c - dz * b)
            g[12] = dy * cosine + ddot * b + sinc * (dz * a - dx * c)
            g[13] = dz * cosine + ddot * c + sinc * (dx * b - dy * a)
            g[3], g[4], g[5] = -g[11], -g[12], -g[13]
    return values, blocks


@compiled
def lstm(p, text, start):
    (n, d), layers = text.shape, len(start)
    g, split, scale = np.zeros(p.size), 8 * layers * d, 1.0 / ((n - 1) * d)
    gates, outer = p[:split].reshape(layers, 8, d), p[split:].reshape(3, d)
    dgates, douter = g[:split].reshape(layers, 8, d), g[split:].reshape(3, d)
    saved, dtop = np.empty((n - 1, layers, d, 8)), np.empty((n - 1, d))
    state, x, odds, total = start.copy(), np.empty(d), np.empty(d), 0.0
    for t in range(n - 1):
        for j in range(d):
            x[j] = text[t, j] * outer[0, j]
        for layer in range(layers):
            w = gates[layer]
            for j in range(d):
                hidden, cell, s = state[layer, 0, j], state[layer, 1, j], saved[t, layer, j]
                s[0] = sigmoid(x[j] * w[0, j] + w[4, j])
                s[1] = sigmoid(hidden * w[1, j] + w[5, j])
                s[2] = sigmoid(x[j] * w[2, j] + w[6, j])
                s[3] = math.tanh(hidden * w[3, j] + w[7, j])
                state[layer, 1, j] = cell * s[0] + s[1] * s[3]
                s[4], s[5], s[6], s[7] = x[j], hidden, cell, math.tanh(state[layer, 1, j])
                x[j] = state[layer, 0, j] = s[2] * s[7]
        norm, bits = 2.0, 0.0
        for j in range(d):
            y = x[j] * outer[1, j] + outer[2, j]
            odds[j] = math.exp(y)
            norm, bits, total = norm + odds[j], bits + text[t + 1, j], total - text[t + 1, j] * y
        total += bits * math.log(norm)
        for j in range(d):
            dy = scale * (odds[j] * (bits / norm) - text[t + 1, j])
            douter[1, j] += dy * x[j]
            douter[2, j] += dy
            dtop[t, j] = dy * outer[1, j]
    dstate = np.zeros(start.shape)
    for t in range(n - 2, -1, -1):
        for layer in range(layers - 1, -1, -1):
            w, dw = gates[layer], dgates[layer]
            for j in range(d):
                s, dhidden = saved[t, layer, j], dtop[t, j] + dstate[layer, 0, j]
                dcell = dstate[layer, 1, j] + dhidden * s[2] * (1.0 - s[7] * s[7])
                forget = dcell * s[6] * s[0] * (1.0 - s[0])
                admit = dcell * s[3] * s[1] * (1.0 - s[1])
                emit = dhidden * s[7] * s[2] * (1.0 - s[2])
                change = dcell * s[1] * (1.0 - s[3] * s[3])
                for i, slope in enumerate((forget, admit, emit, change)):
                    dw[i, j] += slope * s[4 + i % 2]
                    dw[4 + i, j] += slope
                dtop[t, j] = forget * w[0, j] + emit * w[2, j]
                dstate[layer, 0, j] = admit * w[1, j] + change * w[3, j]
                dstate[layer, 1, j] = dcell * s[0]
        for j in range(d):
            douter[0, j] += dtop[t, j] * text[t, j]
    return total * scale, g


@compiled
def minor(a, row, after, weight, g):
    """A minor's adjoint, `weight`, is known on the way down, so one pass does it all."""
    n = len(a)
    if row == n - 2:
        i = after[n]
        j = after[i]
        g[row, i] += weight * a[row + 1, j]
        g[row, j] -= weight * a[row + 1, i]
        g[row + 1, i] -= weight * a[row, j]
        g[row + 1, j] += weight * a[row, i]
        return a[row, i] * a[row + 1, j] - a[row, j] * a[row + 1, i]
    total, before, sign = 0.0, n, 1.0
    for _ in range(n - row):
        column = after[before]
        after[before] = after[column]
        rest = sign * minor(a, row + 1, after, weight * sign * a[row, column], g)
        after[before] = column
        total += a[row, column] * rest
        g[row, column] += weight * rest
        before, sign = column, -sign
    return total


@compiled
def determinant(entries, n):
    after, g = np.arange(1, n + 2), np.zeros((n, n))
    after[n] = 0
    return minor(entries.reshape(n, n), 0, after, 1.0, g), g.ravel()


def prepare(problem):
    return partial(globals()[problem.name], problem.x, *problem.args)
