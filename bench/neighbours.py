"""What a thread's gradients cost while another thread waits inside a transform or a setting."""

import threading
from contextlib import contextmanager

import numpy as np
from numba import njit

import flattape as ft
from measure import best_time, figure, print_table

X, DATA = np.ones(3), np.ones(1000)


def passive_loop(x):
    return x[0] * sum(DATA[i] * DATA[i] for i in range(len(DATA)))


def small_arrays(x):
    for _ in range(50):
        x = np.sin(x) * DATA[:3] + 1.0
    return np.sum(x)


def in_config(wait):
    with ft.config(max_bytes=10**9):
        wait()


def borrowing(wait):
    def f(p):
        work = np.zeros(2)
        work[0] = p
        wait()
        return work[0]

    ft.grad(f)(1.0)


def checking_nans(wait):
    with ft.config(debug_nans=True):
        ft.grad(lambda p: p * wait())(1.0)


@contextmanager
def beside(neighbour):
    arrived, released = threading.Event(), threading.Event()
    thread = threading.Thread(target=neighbour, args=(lambda: arrived.set() or released.wait(),))
    thread.start()
    arrived.wait()
    try:
        yield
    finally:
        released.set()
        thread.join()


def main():
    functions = njit(lambda x: np.sum(x * x)), passive_loop, small_arrays
    gradients, rows = list(map(ft.grad, functions)), []
    for name, neighbour in {
        "nothing": lambda wait: wait(),
        "a config block": in_config,
        "a borrowed array": borrowing,
        "debug_nans": checking_nans,
    }.items():
        with beside(neighbour):
            rows.append([name, *(figure(1e6 * best_time(g, X)) for g in gradients)])
    header = ["the other thread has", "tiny @njit", "passive loop", "small arrays"]
    print_table("Microseconds for a gradient", header, rows)


if __name__ == "__main__":
    main()
