// Discrete Fourier transforms short enough for registers, from which the kernels build their long ones.
// The number type is a float, a double, or a SIMD vector of either.
#pragma once

#include "math/inline.h"

namespace fastpose::fft {

template <class V, class = void>
struct ElementOf {
  using type = V;
};
template <class V>
struct ElementOf<V, decltype(void(V{}[0]))> {
  using type = decltype(+V{}[0]);
};
template <class V>
using Element = typename ElementOf<V>::type;

template <class V>
struct Complex {
  V re, im;
};

template <class V>
FASTPOSE_MATH Complex<V> operator+(Complex<V> a, Complex<V> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class V>
FASTPOSE_MATH Complex<V> operator-(Complex<V> a, Complex<V> b) {
  return {a.re - b.re, a.im - b.im};
}

// In the products, b may be a scalar where a is a vector.
template <class V, class W>
FASTPOSE_MATH Complex<V> operator*(Complex<V> a, Complex<W> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class V, class W>
FASTPOSE_MATH Complex<V> times_conjugate(Complex<V> a, Complex<W> b) {
  return {a.re * b.re + a.im * b.im, a.im * b.re - a.re * b.im};
}

// The sign of the exponent.
constexpr int forward = -1, inverse = 1;

// cos(2 pi k / n) at compile time, for k >= 0.
FASTPOSE_MATH constexpr double cosine(int k, int n) {
  k %= n;
  if (2 * k > n) k = n - k;
  const bool obtuse = 4 * k > n;
  const double angle = 3.141592653589793 * (obtuse ? n - 2 * k : 2 * k) / n;
  double series = 1;
  for (int term = 24; term > 0; term -= 2) series = 1 - series * angle * angle / (term * (term - 1));
  return obtuse ? -series : series;
}

FASTPOSE_MATH constexpr double sine(int k, int n) { return cosine(4 * k + 3 * n, 4 * n); }

// z * exp(Sign * 2 pi i * K / N)
template <int K, int N, int Sign, class V>
FASTPOSE_MATH Complex<V> rotate(Complex<V> z) {
  constexpr int k = (Sign * K % N + N) % N;
  constexpr Element<V> c = cosine(k, N), s = sine(k, N);
  if constexpr (k == 0) return z;
  else if constexpr (4 * k == N) return {-z.im, z.re};
  else if constexpr (2 * k == N) return {-z.re, -z.im};
  else if constexpr (4 * k == 3 * N) return {z.im, -z.re};
  else return z * Complex<Element<V>>{c, s};
}

// The factor of n that `dft` splits off; n itself if it is prime. Coprime factors come first: they need no twiddles.
FASTPOSE_MATH constexpr int first_factor(int n) {
  int prime = 2;
  while (n % prime) ++prime;
  int power = prime;
  while (n % (power * prime) == 0) power *= prime;
  return power < n ? power : prime == 2 && n > 4 ? 4 : prime;
}

template <int N, int Sign, class V>
FASTPOSE_MATH void dft(Complex<V>* z);

// Adds terms j and N - j of an odd transform to its output K, as a cosine part and a sine part.
template <int N, int K, int J, class V>
FASTPOSE_MATH void add_terms(const Complex<V>* sum, const Complex<V>* difference, Complex<V>& even, Complex<V>& odd) {
  constexpr Element<V> c = cosine(J * K, N), s = sine(J * K, N);
  even = {even.re + sum[J].re * c, even.im + sum[J].im * c};
  if constexpr (J == 1) odd = {difference[J].re * s, difference[J].im * s};
  else odd = {odd.re + difference[J].re * s, odd.im + difference[J].im * s};
  if constexpr (J < N / 2) add_terms<N, K, J + 1>(sum, difference, even, odd);
}

template <int N, int Sign, int K = 1, class V>
FASTPOSE_MATH void odd_outputs(Complex<V> first, const Complex<V>* sum, const Complex<V>* difference, Complex<V>* z) {
  Complex<V> even = first, odd{};
  add_terms<N, K, 1>(sum, difference, even, odd);
  z[Sign > 0 ? K : N - K] = {even.re - odd.im, even.im + odd.re};
  z[Sign > 0 ? N - K : K] = {even.re + odd.im, even.im - odd.re};
  if constexpr (K < N / 2) odd_outputs<N, Sign, K + 1>(first, sum, difference, z);
}

template <int N, int Sign, int J = 1, class V>
FASTPOSE_MATH void odd_dft(Complex<V> total, Complex<V>* sum, Complex<V>* difference, Complex<V>* z) {
  if constexpr (J <= N / 2) {
    sum[J] = z[J] + z[N - J], difference[J] = z[J] - z[N - J];
    odd_dft<N, Sign, J + 1>(total + sum[J], sum, difference, z);
  } else {
    odd_outputs<N, Sign>(z[0], sum, difference, z);
    z[0] = total;
  }
}

// A transform of length P * Q as Q of length P, then P of length Q: Good-Thomas if they are coprime, else
// Cooley-Tukey. The recursions over I stand for loops whose indices must be constants.
template <int P, int Q, int Sign>
struct Split {
  static constexpr int n = P * Q;
  static constexpr bool coprime = P % 2 == 0 ? Q % 2 != 0 : Q % first_factor(P) != 0;

  static FASTPOSE_MATH constexpr int input(int p, int q) { return coprime ? (Q * p + P * q) % n : Q * p + q; }

  static FASTPOSE_MATH constexpr int output(int p, int q) {
    int k = p;
    while (coprime ? k % Q != q : k / P != q) k += P;
    return k;
  }

  template <int I = 0, class V>
  static FASTPOSE_MATH void first_pass(const Complex<V>* z, Complex<V>* columns) {
    constexpr int p = I % P, from = input(p, I / P);
    columns[I] = z[from];
    if constexpr (p == P - 1) dft<P, Sign>(columns + I - p);
    if constexpr (I + 1 < n) first_pass<I + 1>(z, columns);
  }

  template <int I = 0, class V>
  static FASTPOSE_MATH void second_pass(const Complex<V>* columns, Complex<V>* rows) {
    constexpr int p = I / Q, q = I % Q;
    rows[I] = rotate<coprime ? 0 : p * q, n, Sign>(columns[q * P + p]);
    if constexpr (q == Q - 1) dft<Q, Sign>(rows + I - q);
    if constexpr (I + 1 < n) second_pass<I + 1>(columns, rows);
  }

  template <int I = 0, class V>
  static FASTPOSE_MATH void reorder(const Complex<V>* rows, Complex<V>* z) {
    constexpr int to = output(I / Q, I % Q);
    z[to] = rows[I];
    if constexpr (I + 1 < n) reorder<I + 1>(rows, z);
  }
};

// z[k] = sum over j of z[j] * exp(Sign * 2 pi i * j * k / N), in place, in natural order and unscaled, for any N.
template <int N, int Sign, class V>
FASTPOSE_MATH void dft(Complex<V>* z) {
  if constexpr (N == 2) {
    const Complex<V> sum = z[0] + z[1];
    z[1] = z[0] - z[1], z[0] = sum;
  } else if constexpr (N > 2) {
    constexpr int factor = first_factor(N);
    if constexpr (factor == N) {
      Complex<V> sum[N / 2 + 1], difference[N / 2 + 1];
      odd_dft<N, Sign>(z[0], sum, difference, z);
    } else {
      using Passes = Split<factor, N / factor, Sign>;
      Complex<V> columns[N], rows[N];
      Passes::first_pass(z, columns);
      Passes::second_pass(columns, rows);
      Passes::reorder(rows, z);
    }
  }
}

}  // namespace fastpose::fft
