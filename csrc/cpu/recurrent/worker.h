// What the forward and backward scans share: how a layer is divided among threads.
//
// A worker owns one direction, one group of batch entries and one slice of the hidden units, with its own packed
// copy of that slice's weights. Workers of different directions or groups never wait for each other. The slices of a
// group form a team, which meets at a barrier once a step. A worker takes its entries a band at a time, and a band's
// steps a chunk at a time, so that whatever passes between the large products and the scan stays in cache.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <stdexcept>

#include "cpu/gemm.h"
#include "cpu/recurrent/cell_rows.h"
#include "cpu/recurrent/schedule.h"
#include "cpu/threads.h"

namespace fastpose::recurrent {

constexpr Index chunk_rows = 192;
constexpr Index slice_granule = 16;

template <class T>
T* array(Address address, Index offset = 0) {
  return address ? reinterpret_cast<T*>(address) + offset : nullptr;
}

// Rows are short, and a call to memcpy costs more than copying them. A null source is zeros.
template <class T>
FASTPOSE_MATH void copy(const T* from, Index count, T* to) {
  for (Index j = 0; j < count; j += lanes<T>) {
    const int n = std::min<Index>(lanes<T>, count - j);
    store(to + j, from ? load(from + j, n) : Vector<T>{}, n);
  }
}

template <class T>
FASTPOSE_MATH void clear(T* to, Index count) {
  copy<T>(nullptr, count, to);
}

template <class T>
FASTPOSE_MATH void add(const T* from, Index count, T* to) {
  for (Index j = 0; from && j < count; j += lanes<T>) {
    const int n = std::min<Index>(lanes<T>, count - j);
    store(to + j, load(to + j, n) + load(from + j, n), n);
  }
}

template <class T>
class Matrix {
 public:
  Matrix(Index rows, Index columns) : stride(padded<T>(columns)), memory_(rows * stride * sizeof(T)) {}
  T* operator[](Index row) const { return memory_.as<T>() + row * stride; }
  Left<T> from(Index row) const { return {(*this)[row], stride}; }
  const Index stride;

 private:
  Workspace memory_;
};

template <class T>
struct Layer {
  Layer(const Shape& shape, Split split, const Weights::value_type* weights, PackedWeights* packed = nullptr)
      : shape(shape),
        split(split),
        weights(weights),
        packed(packed),
        cell(cell_kernels<T>(shape.cell, weights[0][ch])),
        schedule(shape),
        group_size(ceil_div(shape.batch, split.groups)),
        band_size(ceil_div(group_size, ceil_div(group_size, chunk_rows))),
        chunk_size(std::min(chunk_rows, band_size * shape.steps)) {}

  bool has(Weight weight) const { return weights[0][weight]; }

  // A live row saves the cell's activations, the previous c, the previous h and, if projected, h before weight_hr.
  Index saved_h() const { return (cell.slots + cell.has_cell) * shape.hidden; }
  Index saved_width() const { return saved_h() + shape.outputs + has(hr) * shape.hidden; }
  void check_saved(Index size) const {
    if (size != shape.directions * shape.rows * saved_width()) throw std::length_error("saved has the wrong size");
  }

  const Shape& shape;
  const Split split;
  const Weights::value_type* const weights;  // per direction
  PackedWeights* const packed;
  const CellKernels<T> cell;
  const Schedule schedule;
  const Index group_size, band_size, chunk_size;  // the most entries in a group and a band, and rows in a chunk
};

// Steps are counted in the direction's own order. `end` is exclusive.
struct Chunk {
  Index begin, end, rows;
};

template <class T>
class Worker {
 protected:
  Worker(const Layer<T>& layer, int index)
      : layer(layer),
        shape(layer.shape),
        cell(layer.cell),
        schedule(layer.schedule),
        slice(index % layer.split.slices),
        group(index / layer.split.slices % layer.split.groups),
        direction(index / layer.split.slices / layer.split.groups),
        first(slice_start(slice)),
        width(slice_start(slice + 1) - first),
        output_width(layer.has(hr) ? shape.outputs : width),
        peepholes(layer.has(ch), 3 * width),
        inputs(layer.has(ih) ? layer.chunk_size : 0, shape.inputs),
        saved_width_(layer.saved_width()) {
    for (int p = 0; p < 3 * layer.has(ch); ++p)
      copy(weight(ch, p * shape.hidden + first), width, peepholes[0] + p * width);
    rows_.reserve(layer.chunk_size);
  }

  const T* weight(Weight which, Index offset = 0) const { return array<T>(layer.weights[direction][which], offset); }

  // This slice's rows of a weight matrix with `columns` columns: as they are for gradients, else transposed.
  std::optional<Right<T>> gate_rows(Weight which, Index columns, bool transposed, Index products) const {
    if (!layer.has(which)) return std::nullopt;
    const Lines<T> lines{weight(which, first * columns), columns, transposed, width, shape.hidden - width};
    const Index rows = cell.gates * width;
    return operand(lines, transposed ? columns : rows, transposed ? rows : columns, products);
  }

  std::optional<Right<T>> operand(Lines<T> lines, Index depth, Index columns, Index products) const {
    const bool narrow = shape.allows_bfloat16;
    if (!layer.packed) return std::make_optional<Right<T>>(lines, depth, columns, products, total_rows(), narrow);
    const std::lock_guard lock(layer.packed->mutex);
    auto& kept = layer.packed->slices[{Address(lines.data), depth, columns, narrow}];
    if (!kept) kept = std::make_shared<Right<T>>(lines, depth, columns, narrow);
    return std::make_optional<Right<T>>(*static_cast<const Right<T>*>(kept.get()), typename Right<T>::Borrow{});
  }
  Index total_rows() const { return layer.group_size * shape.steps; }
  Index total_steps() const { return ceil_div(layer.group_size, layer.band_size) * shape.steps; }
  Index total_chunks() const { return ceil_div(total_rows(), layer.chunk_size); }

  template <class Visit>
  void for_each_band(const Visit& visit) {
    for (first_rank_ = group * (rank_step_ > 1 ? 1 : layer.group_size); first_rank_ < end_rank_;
         first_rank_ += layer.band_size * rank_step_) {
      entries = among(shape.batch);
      steps = schedule.length(entry(0));
      visit();
    }
  }
  Index entry(Index i) const { return schedule.entry(first_rank_ + i * rank_step_); }
  Index time(Index step) const { return direction ? steps - 1 - step : step; }
  Index live(Index step) const { return among(schedule.live(time(step))); }
  Index state_row(Index i) const { return direction * shape.batch + entry(i); }
  T* saved_row(Address saved, Index t, Index i) const {
    const Index row = schedule.live_before(t) + first_rank_ + i * rank_step_;
    return array<T>(saved, (direction * shape.rows + row) * saved_width_);
  }

  // The longest chunk that starts at `step` (sign 1) or ends there (sign -1). Lists the caller's rows in it.
  Chunk take_chunk(Index step, int sign) {
    Chunk chunk{step, step, 0};
    for (Index& edge = sign > 0 ? chunk.end : chunk.begin; edge != (sign > 0 ? steps : 0); edge += sign) {
      const Index rows = live(edge - (sign < 0));
      if (chunk.rows + rows > layer.chunk_size) break;
      chunk.rows += rows;
    }
    rows_.clear();
    for (Index s = chunk.begin; s < chunk.end; ++s)
      for (Index i = 0, count = live(s); i < count; ++i) rows_.push_back(schedule.row(time(s), entry(i)));
    return chunk;
  }
  Index row(Index in_chunk) const { return rows_[in_chunk]; }

  void gather_inputs(Address x) {
    for (std::size_t r = 0; r < rows_.size(); ++r) copy(array<T>(x, rows_[r] * shape.inputs), shape.inputs, inputs[r]);
  }

  // Where this slice starts in a row that holds `size` numbers per direction.
  Index offset(Index row, Index size) const { return (row * shape.directions + direction) * size + first; }
  Slice<T> cell_slice() const { return {width, shape.hidden, peepholes[0]}; }

  const Layer<T>& layer;
  const Shape& shape;
  const CellKernels<T>& cell;
  const Schedule& schedule;
  const int slice, group, direction;
  const Index first, width, output_width;  // a projected layer has a single slice
  const Matrix<T> peepholes, inputs;
  Index entries = 0, steps = 0;  // of the current band

 private:
  Index slice_start(Index k) const {
    return std::min(shape.hidden, ceil_div(shape.hidden, slice_granule) * k / layer.split.slices * slice_granule);
  }
  // How many of the band's entries rank below `ranks`.
  Index among(Index ranks) const {
    const Index span = std::min(ranks, end_rank_) - first_rank_;
    return std::min(layer.band_size, rank_step_ == 1 ? span : ceil_div(span, rank_step_));
  }

  const Index saved_width_;
  // Groups take turns at ranks, which evens out their lengths. Equal lengths come in runs instead, since a core's
  // prefetcher would keep taking its neighbour's rows.
  const Index rank_step_ = shape.lengths ? layer.split.groups : 1;
  const Index end_rank_ = shape.lengths ? shape.batch : std::min(shape.batch, (group + 1) * layer.group_size);
  Index first_rank_ = 0;
  std::vector<Index> rows_;
};

// Destroys its members last to first, so that the pool hands each the same, still cached, memory next time.
template <class Member>
struct Crew : std::vector<std::unique_ptr<Member>> {
  ~Crew() {
    while (!this->empty()) this->pop_back();
  }
};

// Runs every worker, then finish(thread, threads). Returns false, having done nothing, if OpenMP grants too few
// threads for the teams to meet.
template <class Member, class Finish>
bool run_workers(const Crew<Member>& workers, Split split, const Finish& finish) {
  const int count = workers.size();
  bool granted = true;
  Barrier done;
  parallel(split.threads, [&](int thread, int threads) {
    if (split.slices > 1 && threads < count) {
      if (thread == 0) granted = false;
      return;
    }
    [[maybe_unused]] const FlushSubnormals flush;
    for (int w = thread; w < count; w += threads) workers[w]->run();
    done.wait(threads);
    finish(thread, threads);
  });
  return granted;
}

}  // namespace fastpose::recurrent
