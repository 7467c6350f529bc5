#include "cpu/recurrent/cell_rows.h"

#include <stdexcept>

#include "cpu/activations.h"
#include "math/cells.h"

namespace fastpose::recurrent {
namespace {

template <class T, class Body>
FASTPOSE_MATH void for_each_vector(Index width, const Body& body) {
  Index j = 0;
  for (; j + lanes<T> <= width; j += lanes<T>) body(j, lanes<T>);
  if (j < width) body(j, int(width - j));
}

template <class Cell, class T>
void forward_row(const Slice<T>& slice, const ForwardRow<T>& arrays) {
  using V = Vector<T>;
  const auto width = slice.width, hidden = slice.hidden;
  const auto row = arrays;
  for_each_vector<T>(width, [&](Index j, int n) __attribute__((always_inline)) {
    V slot[Cell::slots], peephole[3] = {}, c{}, h_prev{};
    for (int s = 0; s < Cell::slots; ++s) slot[s] = load(row.bias + s * width + j, n);
    for (int g = 0; g < Cell::gates; ++g) {
      slot[g] += load(row.input + g * width + j, n);
      slot[Cell::recurrent_slot(g)] += load(row.recurrent + g * width + j, n);
    }
    if (Cell::has_peepholes)
      for (int p = 0; p < 3; ++p) peephole[p] = load(slice.peephole + p * width + j, n);
    if (Cell::has_cell) c = load(row.c + j, n);
    if (Cell::reads_h) h_prev = load(row.h_prev + j, n);
    const V c_prev = c, h = Cell::forward(slot, h_prev, c, peephole);
    store(row.h + j, h, n);
    if (Cell::has_cell) store(row.c + j, c, n);
    if (row.y) store(row.y + j, h, n);
    if (!row.saved) return;
    for (int s = 0; s < Cell::slots; ++s) store(row.saved + s * hidden + j, slot[s], n);
    if (Cell::has_cell) store(row.saved + Cell::slots * hidden + j, c_prev, n);
  });
}

template <class Cell, class T>
void backward_row(const Slice<T>& slice, const BackwardRow<T>& arrays) {
  using V = Vector<T>;
  const auto width = slice.width, hidden = slice.hidden;
  const auto row = arrays;
  for_each_vector<T>(width, [&](Index j, int n) __attribute__((always_inline)) {
    V slot[Cell::slots], peephole[3] = {}, dpeephole[3] = {}, c_prev{}, h_prev{}, dc{};
    for (int s = 0; s < Cell::slots; ++s) slot[s] = load(row.saved + s * hidden + j, n);
    if (Cell::has_peepholes)
      for (int p = 0; p < 3; ++p) peephole[p] = load(slice.peephole + p * width + j, n);
    if (Cell::has_cell) c_prev = load(row.saved + Cell::slots * hidden + j, n), dc = load(row.dc + j, n);
    if (Cell::reads_h) h_prev = load(row.h_prev + j, n);
    V dh = load(row.dh + j, n);
    if (row.dy) dh += load(row.dy + j, n);
    dh = Cell::backward(slot, h_prev, c_prev, dh, dc, peephole, dpeephole);
    if (Cell::reads_h) store(row.dh + j, dh, n);
    if (Cell::has_cell) store(row.dc + j, dc, n);
    for (int g = 0; g < Cell::gates; ++g) {
      store(row.dinput + g * width + j, slot[g], n);
      if (Cell::slots > Cell::gates) store(row.drecurrent + g * width + j, slot[Cell::recurrent_slot(g)], n);
    }
    for (int s = 0; s < Cell::slots + 3 * Cell::has_peepholes; ++s) {
      T* sum = row.sums + s * width + j;
      store(sum, load(sum, n) + (s < Cell::slots ? slot[s] : dpeephole[s - Cell::slots]), n);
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
