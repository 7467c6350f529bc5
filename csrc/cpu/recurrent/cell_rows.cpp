#include "cpu/recurrent/cell_rows.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/activations.h"
#include "math/cells.h"

namespace fastpose::recurrent {
namespace {

// The units from `start`: N whole vectors, or one with `count` lanes.
template <class T, int N>
struct Units {
  using Number = Bundle<T, N>;
  Index start;
  int count = lanes<T>;

  FASTPOSE_MATH Number read(const T* from) const {
    Number value;
    for (int i = 0; i < N; ++i) value.part[i] = load(from + start + i * lanes<T>, count);
    return value;
  }
  FASTPOSE_MATH void write(T* to, const Number& value) const {
    for (int i = 0; i < N; ++i) store(to + start + i * lanes<T>, value.part[i], count);
  }
};

template <class T, class Body>
FASTPOSE_MATH void for_all_units(Index width, const Body& body) {
  constexpr int together = 2;
  Index j = 0;
  for (; j + together * lanes<T> <= width; j += together * lanes<T>) body(Units<T, together>{j});
  for (; j < width; j += lanes<T>) body(Units<T, 1>{j, int(std::min<Index>(lanes<T>, width - j))});
}

template <class Cell, class T>
void forward_row(const Slice<T>& slice, const ForwardRow<T>& arrays) {
  const auto width = slice.width, hidden = slice.hidden;
  const auto row = arrays;
  for_all_units<T>(width, [&](auto units) __attribute__((always_inline)) {
    using V = typename decltype(units)::Number;
    V slot[Cell::slots], peephole[3] = {}, c{}, h_prev{};
#pragma GCC unroll 8
    for (int s = 0; s < Cell::slots; ++s) slot[s] = units.read(row.bias + s * width);
#pragma GCC unroll 8
    for (int g = 0; g < Cell::gates; ++g) {
      slot[g] += units.read(row.input + g * width);
      slot[Cell::recurrent_slot(g)] += units.read(row.recurrent + g * width);
    }
    if (Cell::has_peepholes)
      for (int p = 0; p < 3; ++p) peephole[p] = units.read(slice.peephole + p * width);
    if (Cell::has_cell) c = units.read(row.c);
    if (Cell::reads_h) h_prev = units.read(row.h_prev);
    const V c_prev = c, h = Cell::forward(slot, h_prev, c, peephole);
    units.write(row.h, h);
    if (Cell::has_cell) units.write(row.c, c);
    if (row.y) units.write(row.y, h);
    if (!row.saved) return;
#pragma GCC unroll 8
    for (int s = 0; s < Cell::slots; ++s) units.write(row.saved + s * hidden, slot[s]);
    if (Cell::has_cell) units.write(row.saved + Cell::slots * hidden, c_prev);
  });
}

template <class Cell, class T>
void backward_row(const Slice<T>& slice, const BackwardRow<T>& arrays) {
  const auto width = slice.width, hidden = slice.hidden;
  const auto row = arrays;
  for_all_units<T>(width, [&](auto units) __attribute__((always_inline)) {
    using V = typename decltype(units)::Number;
    V slot[Cell::slots], peephole[3] = {}, dpeephole[3] = {}, c_prev{}, h_prev{}, dc{};
#pragma GCC unroll 8
    for (int s = 0; s < Cell::slots; ++s) slot[s] = units.read(row.saved + s * hidden);
    if (Cell::has_peepholes)
      for (int p = 0; p < 3; ++p) peephole[p] = units.read(slice.peephole + p * width);
    if (Cell::has_cell) c_prev = units.read(row.saved + Cell::slots * hidden), dc = units.read(row.dc);
    if (Cell::reads_h) h_prev = units.read(row.h_prev);
    V dh = units.read(row.dh);
    if (row.dy) dh += units.read(row.dy);
    dh = Cell::backward(slot, h_prev, c_prev, dh, dc, peephole, dpeephole);
    if (Cell::reads_h) units.write(row.dh, dh);
    if (Cell::has_cell) units.write(row.dc, dc);
#pragma GCC unroll 8
    for (int g = 0; g < Cell::gates; ++g) {
      units.write(row.dinput + g * width, slot[g]);
      if (Cell::slots > Cell::gates) units.write(row.drecurrent + g * width, slot[Cell::recurrent_slot(g)]);
    }
#pragma GCC unroll 8
    for (int s = 0; s < Cell::slots + 3 * Cell::has_peepholes; ++s) {
      T* sum = row.sums + s * width;
      units.write(sum, units.read(sum) + (s < Cell::slots ? slot[s] : dpeephole[s - Cell::slots]));
    }
  });
}

template <class Cell, class T>
CellKernels<T> kernels_of() {
  return {Cell::gates,          Cell::slots,          Cell::has_cell,       Cell::reads_h,
          Cell::recurrent_slot, forward_row<Cell, T>, backward_row<Cell, T>};
}

}  // namespace

template <class T>
CellKernels<T> cell_kernels(const std::string& name, bool peepholes) {
  if (name == "lstm") return peepholes ? kernels_of<Lstm<true>, T>() : kernels_of<Lstm<false>, T>();
  if (name == "gru") return kernels_of<Gru, T>();
  if (name == "rnn_tanh") return kernels_of<Rnn<false>, T>();
  if (name == "rnn_relu") return kernels_of<Rnn<true>, T>();
  throw std::invalid_argument("unknown cell " + name);
}

template CellKernels<float> cell_kernels(const std::string&, bool);
template CellKernels<double> cell_kernels(const std::string&, bool);

}  // namespace fastpose::recurrent
