// The gate equations, for one hidden unit per lane of the number type V: a SIMD vector on CPU, a scalar in CUDA.
// Include this after the header that gives V its sigmoid(x), tanh(x), relu(x) and if_active(y, d), which is 0
// where y <= 0 and d elsewhere.
//
// A cell has `slots` sums. Gate g of the input projection (with bias_ih) is added to slot g, and gate g of the
// recurrent projection (with bias_hh) to slot recurrent_slot(g).
//   forward   returns h, updates c, and turns the sums into the activations that backward needs.
//   backward  turns those activations into the sums' gradients and dc into the previous cell's gradient, and
//             returns the part of the previous h's gradient that does not pass through weight_hh.
#pragma once

#include "math/inline.h"

namespace fastpose {

template <int Gates>
struct CellDefaults {
  static constexpr int gates = Gates, slots = Gates;
  static constexpr bool has_cell = false, has_peepholes = false, reads_h = false;
  static FASTPOSE_MATH constexpr int recurrent_slot(int gate) { return gate; }
};

// Slots: i, f, g, o. Peepholes: i, f, o.
template <bool Peepholes>
struct Lstm : CellDefaults<4> {
  static constexpr bool has_cell = true, has_peepholes = Peepholes;

  template <class V>
  static FASTPOSE_MATH V forward(V* slot, V /*h_prev*/, V& c, const V* peephole) {
    const V i = sigmoid(Peepholes ? slot[0] + peephole[0] * c : slot[0]);
    const V f = sigmoid(Peepholes ? slot[1] + peephole[1] * c : slot[1]);
    const V g = tanh(slot[2]);
    c = f * c + i * g;
    const V o = sigmoid(Peepholes ? slot[3] + peephole[2] * c : slot[3]);
    slot[0] = i, slot[1] = f, slot[2] = g, slot[3] = o;
    return o * tanh(c);
  }

  // This step's terms are added to dpeephole.
  template <class V>
  static FASTPOSE_MATH V backward(V* slot, V /*h_prev*/, V c_prev, V dh, V& dc, const V* peephole, V* dpeephole) {
    const V i = slot[0], f = slot[1], g = slot[2], o = slot[3];
    const V c = f * c_prev + i * g, squashed = tanh(c);
    slot[3] = dh * squashed * o * (1 - o);
    dc += dh * o * (1 - squashed * squashed);
    if (Peepholes) dc += slot[3] * peephole[2];
    slot[0] = dc * g * i * (1 - i);
    slot[1] = dc * c_prev * f * (1 - f);
    slot[2] = dc * i * (1 - g * g);
    dc *= f;
    if (Peepholes) {
      dc += slot[0] * peephole[0] + slot[1] * peephole[1];
      dpeephole[0] += slot[0] * c_prev;
      dpeephole[1] += slot[1] * c_prev;
      dpeephole[2] += slot[3] * c;
    }
    return V{};
  }
};

// Slots: r, z, the input's share of n, the state's share of n (which r scales).
struct Gru : CellDefaults<3> {
  static constexpr int slots = 4;
  static constexpr bool reads_h = true;
  static FASTPOSE_MATH constexpr int recurrent_slot(int gate) { return gate == 2 ? 3 : gate; }

  template <class V>
  static FASTPOSE_MATH V forward(V* slot, V h_prev, V& /*c*/, const V*) {
    const V r = sigmoid(slot[0]), z = sigmoid(slot[1]), n = tanh(slot[2] + r * slot[3]);
    slot[0] = r, slot[1] = z, slot[2] = n;
    return n + z * (h_prev - n);
  }

  template <class V>
  static FASTPOSE_MATH V backward(V* slot, V h_prev, V /*c_prev*/, V dh, V& /*dc*/, const V*, V*) {
    const V r = slot[0], z = slot[1], n = slot[2];
    slot[2] = dh * (1 - z) * (1 - n * n);
    slot[1] = dh * (h_prev - n) * z * (1 - z);
    slot[0] = slot[2] * slot[3] * r * (1 - r);
    slot[3] = slot[2] * r;
    return dh * z;
  }
};

template <bool Relu>
struct Rnn : CellDefaults<1> {
  template <class V>
  static FASTPOSE_MATH V forward(V* slot, V /*h_prev*/, V& /*c*/, const V*) {
    return slot[0] = Relu ? relu(slot[0]) : tanh(slot[0]);
  }

  template <class V>
  static FASTPOSE_MATH V backward(V* slot, V /*h_prev*/, V /*c_prev*/, V dh, V& /*dc*/, const V*, V*) {
    slot[0] = Relu ? if_active(slot[0], dh) : dh * (1 - slot[0] * slot[0]);
    return V{};
  }
};

}  // namespace fastpose
