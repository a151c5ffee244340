// Defines what rows of the op table need beyond CUDA's own mathematical functions.

__device__ double infinity() { return __longlong_as_double(0x7ffLL << 52); }

// Whole numbers stand for counts and indices, and CUDA's pow can miss them by an ulp or two.
__device__ double exact_power(double x, double y) {
    if (y == 2.0) return x * x;
    if (x == rint(x) && y == rint(y) && y >= 0.0 && y <= 64.0) {
        double product = 1.0;
        for (int k = 0; k < y; k++) product *= x;
        if (fabs(product) <= 9007199254740992.0) return product;
    }
    return pow(x, y);
}

// These two compute Python's % and //, whose remainder has the divisor's sign.
__device__ double floored_remainder(double x, double y) {
    const double rest = fmod(x, y);
    return rest == 0.0 ? copysign(0.0, y) : (rest < 0.0) != (y < 0.0) ? rest + y : rest;
}

__device__ double floored_quotient(double x, double y) {
    if (y == 0.0) return x / y;
    const double rest = fmod(x, y);
    const double whole = (x - rest) / y - (rest != 0.0 && (rest < 0.0) != (y < 0.0));
    return whole == 0.0 ? copysign(0.0, x / y) : floor(whole) + (whole - floor(whole) > 0.5);
}

__device__ double times_power_of_two(double x, double y) {
    return ldexp(x, (int)fmax(-1e4, fmin(y, 1e4)));
}

__device__ double mantissa_of(double x) {
    int exponent;
    return frexp(x, &exponent);
}

__device__ double log_gamma(double x) { return x == -infinity() ? x : lgamma(x); }  // as SciPy

// Computes digamma by reflection, recurrence and then Stirling's series.
__device__ double psi(double x) {
    const double pi = 3.141592653589793;
    if (x == 0.0) return -1.0 / x;
    double total = 0.0;
    if (x < 0.0) {
        if (x == rint(x)) return infinity() - infinity();
        total = -pi / tan(pi * (x - rint(x)));
        x = 1.0 - x;
    }
    for (; x < 12.0; x += 1.0) total -= 1.0 / x;
    const double u = 1.0 / (x * x);
    const double tail = 1.0 / 240 - u * (1.0 / 132 - u * (691.0 / 32760 - u / 12));
    return total + (log(x) - 0.5 / x - u * (1.0 / 12 - u * (1.0 / 120 - u * (1.0 / 252 - u * tail))));
}
