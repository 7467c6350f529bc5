#include "cpu/recurrent/worker.h"

namespace fastpose::recurrent {
namespace {

// A slice holds some terms of every sum over the gates, so a team adds up its members' partial products.
template <class T>
struct Team {
  explicit Team(const Layer<T>& layer)
      : dh(layer.split.slices > 1 ? 2 * layer.split.slices * layer.band_size : 0, layer.shape.outputs) {}

  const Matrix<T> dh;
  std::vector<const Matrix<T>*> dx;  // each member's `inputs`, which it fills only once the chunk's dx is written
  Barrier barrier;
};

// The first group writes its weight gradients, and the first direction its dx, where the caller wants them. The
// others' shares are added afterwards, in a fixed order.
template <class T>
class Totals {
 public:
  Totals(const Layer<T>& layer, const Weights& dweights, const Backward& io)
      : layer_(layer),
        shape_(layer.shape),
        dweights_(dweights),
        dx_(io.dx),
        starts_(weight_starts(layer)),
        later_groups_(dweights.size() * (layer.split.groups - 1), starts_[weight_count]),
        reverse_dx_(io.dx && layer.has(ih) && shape_.directions == 2 ? shape_.rows : 0, shape_.inputs) {}

  bool needs_dweights() const { return !dweights_.empty(); }

  T* dweight(int direction, int group, int which) const {
    if (group == 0 || !dweights_[direction][which]) return array<T>(dweights_[direction][which]);
    return later_groups_[direction * (layer_.split.groups - 1) + group - 1] + starts_[which];
  }

  T* dx(int direction, Index row) const { return direction ? reverse_dx_[row] : array<T>(dx_, row * shape_.inputs); }

  void add_up(int thread, int threads) const {
    for (int direction = 0; direction < int(dweights_.size()); ++direction)
      for (int which = 0; which < weight_count; ++which) {
        const Index size = starts_[which + 1] - starts_[which];
        const Index begin = size * thread / threads, count = size * (thread + 1) / threads - begin;
        for (int group = 1; count && group < layer_.split.groups; ++group)
          add(dweight(direction, group, which) + begin, count, dweight(direction, 0, which) + begin);
      }
    const bool two_shares = layer_.has(ih) && shape_.directions == 2;
    if (!dx_ || !(two_shares || layer_.schedule.has_padding())) return;
    layer_.schedule.for_each_row(thread, threads, [&](Index row, bool is_live) {
      if (!is_live) clear(dx(0, row), shape_.inputs);
      if (is_live && two_shares) add(dx(1, row), shape_.inputs, dx(0, row));
    });
  }

 private:
  static std::array<Index, weight_count + 1> weight_starts(const Layer<T>& layer) {
    const Shape& s = layer.shape;
    const Index gates = layer.cell.gates * s.hidden;
    const Index sizes[] = {gates * s.inputs, gates * s.outputs, gates, gates, s.outputs * s.hidden, 3 * s.hidden};
    std::array<Index, weight_count + 1> starts{};
    for (int w = 0; w < weight_count; ++w) starts[w + 1] = starts[w] + layer.has(Weight(w)) * sizes[w];
    return starts;
  }

  const Layer<T>& layer_;
  const Shape& shape_;
  const Weights& dweights_;
  const Address dx_;
  const std::array<Index, weight_count + 1> starts_;
  const Matrix<T> later_groups_, reverse_dx_;
};

template <class T>
class BackwardWorker : Worker<T> {
  using W = Worker<T>;
  using W::layer, W::shape, W::cell, W::schedule, W::direction, W::slice, W::first, W::width, W::output_width,
      W::entries, W::steps, W::entry, W::time, W::live, W::state_row, W::row, W::offset;

 public:
  BackwardWorker(const Layer<T>& layer, int index, Team<T>& team, const Totals<T>& totals, const Backward& io)
      : W(layer, index),
        team_(team),
        totals_(totals),
        io_(io),
        recurrent_start_(cell.slots > cell.gates ? cell.gates * width : 0),
        input_weights_(io.dx ? W::gate_rows(ih, shape.inputs, false, W::total_chunks()) : std::nullopt),
        recurrent_weights_(W::gate_rows(hh, shape.outputs, false, W::total_steps())),
        dgates_(layer.chunk_size, recurrent_start_ + cell.gates * width),
        previous_(layer.chunk_size, shape.outputs),
        dh_(layer.band_size, output_width),
        dc_(layer.band_size, width),
        sums_(2, (cell.slots + 3) * width),
        doutputs_(layer.has(hr) ? layer.chunk_size : 0, shape.outputs),
        unprojected_(layer.has(hr) ? layer.chunk_size : 0, width),
        dunprojected_(layer.has(hr) ? layer.band_size : 0, width) {
    team.dx.push_back(&this->inputs);
    if (layer.has(hr))
      output_weights_.emplace(Lines<T>{W::weight(hr), width}, shape.outputs, width, W::total_steps(), W::total_rows());
    const auto prepare = [&](Weight which, const Matrix<T>& factor, Index columns) {
      if (!totals.needs_dweights() || !layer.has(which)) return;
      const Lines<T> lines{factor[0], factor.stride};
      factors_[which].emplace(lines, layer.chunk_size, columns, gate_runs(), width, shape.allows_bfloat16);
    };
    prepare(ih, W::inputs, shape.inputs), prepare(hh, previous_, shape.outputs), prepare(hr, unprojected_, width);
  }

  void run() {
    clear(sums_[0], 2 * sums_.stride);
    W::for_each_band([&] {
      read_final_gradients();
      for (Index step = steps; step > 0;) {
        const Chunk chunk = W::take_chunk(step, -1);
        for (Index r = chunk.rows; step > chunk.begin; --step) retreat(step - 1, r -= live(step - 1));
        if (io_.dx) write_dx(chunk);
        if (totals_.needs_dweights()) add_dweights(chunk);
      }
      write_initial_gradients();
      team_.barrier.wait(layer.split.slices);
    });
    if (totals_.needs_dweights()) finish_dweights();
  }

 private:
  void read_final_gradients() {
    for (Index i = 0; i < entries; ++i) {
      copy(array<T>(io_.dhn, state_row(i) * shape.outputs + first), output_width, dh_[i]);
      copy(array<T>(io_.dcn, state_row(i) * shape.hidden + first), width, dc_[i]);
    }
  }

  void write_initial_gradients() {
    for (Index i = 0; i < entries; ++i) {
      if (schedule.starts_fresh(direction, entry(i))) clear(dh_[i], output_width), clear(dc_[i], width);
      if (io_.dh0) copy(dh_[i], output_width, array<T>(io_.dh0, state_row(i) * shape.outputs + first));
      if (io_.dc0) copy(dc_[i], width, array<T>(io_.dc0, state_row(i) * shape.hidden + first));
    }
  }

  // One step, whose rows start at `r` in the chunk.
  void retreat(Index step, Index r) {
    const Index t = time(step), count = live(step);
    const auto dy = [&](Index i) { return array<T>(io_.dy, offset(row(r + i), shape.outputs)); };
    for (Index i = 0; shape.reset && i < count; ++i)
      if (schedule.cut_after(direction, t, entry(i))) clear(dh_[i], output_width), clear(dc_[i], width);
    if (output_weights_) {
      for (Index i = 0; i < count; ++i)
        copy(dh_[i], output_width, doutputs_[r + i]), add(dy(i), output_width, doutputs_[r + i]);
      output_weights_->multiply(doutputs_.from(r), count, dunprojected_[0], dunprojected_.stride);
    }
    for (Index i = 0; i < count; ++i) {
      const T* saved = W::saved_row(io_.saved, t, i);
      if (factors_[hh]) copy(saved + layer.saved_h(), shape.outputs, previous_[r + i]);
      if (factors_[hr]) copy(saved + layer.saved_h() + shape.outputs, width, unprojected_[r + i]);
      add(array<T>(io_.dcells, offset(row(r + i), shape.hidden)), width, dc_[i]);
      cell.backward(W::cell_slice(), {saved + first, saved + layer.saved_h() + first, output_weights_ ? nullptr : dy(i),
                                      output_weights_ ? dunprojected_[i] : dh_[i], dc_[i], dgates_[r + i],
                                      dgates_[r + i] + recurrent_start_, sums_[0]});
    }
    // Going backwards in time, entries begin at different steps; but step 0 is a beginning for all that take it.
    if (recurrent_weights_ && (step > 0 || io_.dh0)) pass_to_previous(step, r, count);
  }

  void pass_to_previous(Index step, Index r, Index count) {
    const Left<T> dgates{dgates_[r] + recurrent_start_, dgates_.stride};
    const int slices = layer.split.slices;
    if (slices == 1) return recurrent_weights_->multiply(dgates, count, dh_[0], dh_.stride, cell.reads_h);
    const auto partial = [&](int of, Index i) { return team_.dh[(step % 2 * slices + of) * layer.band_size + i]; };
    recurrent_weights_->multiply(dgates, count, partial(slice, 0), team_.dh.stride);
    team_.barrier.wait(slices);
    for (Index i = 0; i < count; ++i) {
      if (!cell.reads_h) clear(dh_[i], width);
      for (int of = 0; of < slices; ++of) add(partial(of, i) + first, width, dh_[i]);
    }
  }

  void write_dx(const Chunk& chunk) {
    if (!input_weights_) {
      for (Index r = 0; r < chunk.rows; ++r)
        for (int g = 0; g < cell.gates; ++g)
          copy(dgates_[r] + g * width, width,
               array<T>(io_.dx, offset(row(r), cell.gates * shape.hidden) + g * shape.hidden));
      return;
    }
    const int slices = layer.split.slices;
    const auto partial = [&](int of, Index r) { return (*team_.dx[of])[r]; };
    input_weights_->multiply(dgates_.from(0), chunk.rows, W::inputs[0], W::inputs.stride);
    team_.barrier.wait(slices);
    for (Index r = chunk.rows * slice / slices; r < chunk.rows * (slice + 1) / slices; ++r) {
      T* dx = totals_.dx(direction, row(r));
      copy(partial(0, r), shape.inputs, dx);
      for (int of = 1; of < slices; ++of) add(partial(of, r), shape.inputs, dx);
    }
    team_.barrier.wait(slices);
  }

  // A slice's rows of a weight are one run for each gate. Unsliced they are a single run, whose one product need not
  // keep its packed factor; but products in bfloat16 take their rows in several passes anyway.
  int gate_runs() const { return layer.split.slices > 1 || shape.allows_bfloat16 ? cell.gates : 1; }
  T* dweight(Weight which) const { return totals_.dweight(direction, W::group, which); }
  T* gate_dweight(Weight which, int gate, Index columns) const {
    return dweight(which) + (gate * shape.hidden + first) * columns;
  }

  void add_dweights(const Chunk& chunk) {
    for (auto& factor : factors_)
      if (factor) factor->reload(chunk.rows);
    if (factors_[ih]) W::gather_inputs(io_.x);
    const auto add_product = [&](Weight which, const T* dgates, Index columns) {
      for (int g = 0; factors_[which] && g < gate_runs(); ++g)
        factors_[which]->multiply({dgates + g * width, 1, dgates_.stride}, cell.gates / gate_runs() * width,
                                  gate_dweight(which, g, columns), columns, started_);
    };
    add_product(ih, dgates_[0], shape.inputs);
    add_product(hh, dgates_[0] + recurrent_start_, shape.outputs);
    if (factors_[hr])
      factors_[hr]->multiply({doutputs_[0], 1, doutputs_.stride}, shape.outputs, dweight(hr), width, started_);
    // Summing a chunk at a time keeps the round-off of a long sequence small.
    add(sums_[0], sums_.stride, sums_[1]), clear(sums_[0], sums_.stride);
    started_ = true;
  }

  void finish_dweights() {
    for (int g = 0; g < cell.gates; ++g) {
      if (layer.has(bias_ih)) copy(sums_[1] + g * width, width, gate_dweight(bias_ih, g, 1));
      if (layer.has(bias_hh)) copy(sums_[1] + cell.recurrent_slot(g) * width, width, gate_dweight(bias_hh, g, 1));
      if (!started_ && layer.has(ih)) clear(gate_dweight(ih, g, shape.inputs), width * shape.inputs);
      if (!started_ && layer.has(hh)) clear(gate_dweight(hh, g, shape.outputs), width * shape.outputs);
    }
    if (!started_ && layer.has(hr)) clear(dweight(hr), shape.outputs * width);
    for (int p = 0; p < 3 * layer.has(ch); ++p)
      copy(sums_[1] + (cell.slots + p) * width, width, gate_dweight(ch, p, 1));
  }

  Team<T>& team_;
  const Totals<T>& totals_;
  const Backward& io_;
  const Index recurrent_start_;  // of the recurrent projection's gradient in a row of dgates_
  std::optional<Right<T>> input_weights_, recurrent_weights_, output_weights_;
  const Matrix<T> dgates_, previous_, dh_, dc_, sums_, doutputs_, unprojected_, dunprojected_;
  std::optional<Right<T>> factors_[weight_count];  // what each weight multiplied, over the chunk
  bool started_ = false;                           // false to the end if all this group's lengths are 0
};

template <class T>
bool run_backward(const Shape& shape, Split split, const Weights& weights, const Weights& dweights,
                  const Backward& io) {
  const Layer<T> layer(shape, split, weights.data());
  layer.check_saved(io.saved_size);
  const Totals<T> totals(layer, dweights, io);
  Crew<Team<T>> teams;
  Crew<BackwardWorker<T>> workers;
  for (int w = 0; w < shape.directions * split.groups * split.slices; ++w) {
    if (w % split.slices == 0) teams.push_back(std::make_unique<Team<T>>(layer));
    workers.push_back(std::make_unique<BackwardWorker<T>>(layer, w, *teams.back(), totals, io));
  }
  return run_workers(workers, split, [&](int thread, int threads) { totals.add_up(thread, threads); });
}

}  // namespace

void backward(const Shape& shape, Split split, const Weights& weights, const Weights& dweights, const Backward& io) {
  const auto run = shape.is_double ? run_backward<double> : run_backward<float>;
  if (!run(shape, split, weights, dweights, io)) run(shape, {split.threads, split.groups, 1}, weights, dweights, io);
}

}  // namespace fastpose::recurrent
