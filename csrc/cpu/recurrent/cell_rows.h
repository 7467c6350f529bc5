// A cell applied to a slice of one row's hidden units. This is the only code compiled once per cell.
#pragma once

#include <string>

#include "cpu/vector.h"

namespace fastpose::recurrent {

// Per-gate arrays of a slice lie `width` apart, except in `saved`, where they lie `hidden` apart.
template <class T>
struct Slice {
  Index width, hidden;
  const T* peephole;  // (3, width)
};

template <class T>
struct ForwardRow {
  const T *input, *recurrent;  // (gates, width): the two projections
  const T* bias;               // (slots, width)
  const T* h_prev;
  T *h, *c;
  T* y;      // a second copy of h, or null
  T* saved;  // (slots + has_cell, hidden): the activations, then the previous cell; or null
};

template <class T>
struct BackwardRow {
  const T *saved, *h_prev;
  const T* dy;    // added to dh, or null
  T *dh, *dc;     // become the previous step's, short of what passes through weight_hh
  T* dinput;      // (gates, width)
  T* drecurrent;  // the same array, unless the cell has more slots than gates
  T* sums;        // (slots + 3, width): running gradients of the biases and peepholes
};

template <class T>
struct CellKernels {
  int gates, slots;
  bool has_cell, reads_h;
  int (*recurrent_slot)(int gate);
  void (*forward)(const Slice<T>&, const ForwardRow<T>&);
  void (*backward)(const Slice<T>&, const BackwardRow<T>&);
};

template <class T>
CellKernels<T> cell_kernels(const std::string& name, bool peepholes);

}  // namespace fastpose::recurrent
