// Several vectors handled as one number. Each operation is issued for all of them in turn, which gives the processor
// independent work during the long dependent chains of the gate functions.
#pragma once

#include "cpu/vector.h"

namespace fastpose {

template <class T, int N>
struct Bundle {
  Vector<T> part[N];

  T operator[](int lane) const { return part[lane / lanes<T>][lane % lanes<T>]; }
  template <class Other>
  FASTPOSE_MATH void operator+=(const Other& other) {
    *this = *this + other;
  }
  template <class Other>
  FASTPOSE_MATH void operator*=(const Other& other) {
    *this = *this * other;
  }
};

template <class X>
constexpr bool is_bundle = false;
template <class T, int N>
constexpr bool is_bundle<Bundle<T, N>> = true;

template <class T, class X>
FASTPOSE_MATH Vector<T> part_of(const X& x, int i) {
  if constexpr (is_bundle<X>) return x.part[i];
  else return splat(T(x));
}

// f applied to each vector of the arguments, which are single vectors, or a bundle followed by bundles and scalars.
template <class F, class V, class... Rest>
FASTPOSE_MATH V each(const F& f, const V& first, const Rest&... rest) {
  if constexpr (is_bundle<V>) {
    V result;
#pragma GCC unroll 4
    for (int i = 0; i < int(std::extent_v<decltype(V::part)>); ++i)
      result.part[i] = f(first.part[i], part_of<Scalar<V>>(rest, i)...);
    return result;
  } else {
    return f(first, rest...);
  }
}

#define FASTPOSE_OPERATOR(op)                                                             \
  template <class A, class B, class = std::enable_if_t<is_bundle<A> || is_bundle<B>>>     \
  FASTPOSE_MATH auto operator op(const A& a, const B& b) {                                \
    if constexpr (is_bundle<A>) return each([](auto x, auto y) { return x op y; }, a, b); \
    else return each([](auto y, auto x) { return x op y; }, b, a);                        \
  }
FASTPOSE_OPERATOR(+)
FASTPOSE_OPERATOR(-)
FASTPOSE_OPERATOR(*)
FASTPOSE_OPERATOR(/)
#undef FASTPOSE_OPERATOR

}  // namespace fastpose
