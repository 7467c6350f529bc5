#include "cpu/recurrent/worker.h"

namespace fastpose::recurrent {
namespace {

template <class T>
struct Team {
  explicit Team(const Layer<T>& layer) : band_size(layer.band_size), states(2 * band_size, layer.shape.outputs) {}
  // Steps alternate between two copies, so a slice can write the next h while its partners read this one.
  Index before(Index step) const { return step % 2 * band_size; }

  const Index band_size;
  const Matrix<T> states;
  Barrier barrier;
};

template <class T>
class ForwardWorker : Worker<T> {
  using W = Worker<T>;
  using W::layer, W::shape, W::cell, W::schedule, W::direction, W::first, W::width, W::output_width, W::entries,
      W::steps, W::weight, W::entry, W::time, W::live, W::state_row, W::row, W::offset;

 public:
  ForwardWorker(const Layer<T>& layer, int index, Team<T>& team, const Forward& io)
      : W(layer, index),
        team_(team),
        io_(io),
        input_weights_(W::gate_rows(ih, shape.inputs, true, W::total_chunks())),
        recurrent_weights_(W::gate_rows(hh, shape.outputs, true, W::total_steps())),
        output_weights_(layer.has(hr) ? W::operand({weight(hr), width, true}, width, shape.outputs, W::total_steps())
                                      : std::nullopt),
        bias_(1, cell.slots * width),
        projected_(layer.chunk_size, cell.gates * width),
        recurrent_(layer.band_size, cell.gates * width),
        cells_(layer.band_size, width),
        unprojected_(layer.has(hr) ? layer.band_size : 0, width) {}

  void run() {
    clear(bias_[0], cell.slots * width);
    for (int g = 0; g < cell.gates; ++g) {
      add(weight(bias_ih, g * shape.hidden + first), width, bias_[0] + g * width);
      add(weight(bias_hh, g * shape.hidden + first), width, bias_[0] + cell.recurrent_slot(g) * width);
    }
    if (!recurrent_weights_) clear(recurrent_[0], cell.gates * width);
    W::for_each_band([&] {
      read_initial_state();
      team_.barrier.wait(layer.split.slices);
      for (Index step = 0; step < steps;) {
        const Chunk chunk = W::take_chunk(step, 1);
        project(chunk);
        for (Index r = 0; step < chunk.end; ++step) r += advance(step, r);
      }
      write_final_state();
    });
  }

 private:
  T* h(Index step, Index i) const { return team_.states[team_.before(step) + i] + first; }

  void read_initial_state() {
    for (Index i = 0; i < entries; ++i) {
      const bool fresh = schedule.starts_fresh(direction, entry(i));
      // Going backwards, a short entry joins at a later step, which may use either copy.
      for (int copy_of : {0, 1})
        copy(array<T>(fresh ? 0 : io_.h0, state_row(i) * shape.outputs + first), output_width, h(copy_of, i));
      if (cell.has_cell) copy(array<T>(fresh ? 0 : io_.c0, state_row(i) * shape.hidden + first), width, cells_[i]);
    }
  }

  void write_final_state() {
    for (Index i = 0; i < entries; ++i) {
      const Index end = direction ? steps : schedule.length(entry(i));
      copy(h(end, i), output_width, array<T>(io_.hn, state_row(i) * shape.outputs + first));
      if (cell.has_cell) copy(cells_[i], width, array<T>(io_.cn, state_row(i) * shape.hidden + first));
    }
  }

  void project(const Chunk& chunk) {
    if (input_weights_) {
      W::gather_inputs(io_.x);
      return input_weights_->multiply(W::inputs.from(0), chunk.rows, projected_[0], projected_.stride);
    }
    for (Index r = 0; layer.split.slices > 1 && r < chunk.rows; ++r)
      for (int g = 0; g < cell.gates; ++g)
        copy(array<T>(io_.x, offset(row(r), cell.gates * shape.hidden) + g * shape.hidden), width,
             projected_[r] + g * width);
  }

  // The caller's own projection is read where it lies, unless slicing has to bring its gates together.
  const T* projection(Index r) const {
    if (input_weights_ || layer.split.slices > 1) return projected_[r];
    return array<T>(io_.x, offset(row(r), cell.gates * shape.hidden));
  }

  // One step, whose rows start at `r` in the chunk. Returns their number.
  Index advance(Index step, Index r) {
    const Index t = time(step), count = live(step);
    const auto y = [&](Index i) { return array<T>(io_.y, offset(row(r + i), shape.outputs)); };
    if (recurrent_weights_)
      recurrent_weights_->multiply(team_.states.from(team_.before(step)), count, recurrent_[0], recurrent_.stride);
    for (Index i = 0; i < count; ++i) {
      T* saved = W::saved_row(io_.saved, t, i);
      if (saved) saved += first, copy(h(step, i), output_width, saved + layer.saved_h());
      cell.forward(W::cell_slice(), {projection(r + i), recurrent_[recurrent_weights_ ? i : 0], bias_[0], h(step, i),
                                     output_weights_ ? unprojected_[i] : h(step + 1, i), cells_[i],
                                     output_weights_ ? nullptr : y(i), saved});
      if (io_.cells) copy(cells_[i], width, array<T>(io_.cells, offset(row(r + i), shape.hidden)));
      if (saved && output_weights_) copy(unprojected_[i], width, saved + layer.saved_h() + shape.outputs);
    }
    if (output_weights_) {
      output_weights_->multiply(unprojected_.from(0), count, h(step + 1, 0), team_.states.stride);
      for (Index i = 0; i < count; ++i) copy(h(step + 1, i), output_width, y(i));
    }
    for (Index i = 0; shape.reset && i < count; ++i)
      if (schedule.cut_after(direction, t, entry(i))) clear(h(step + 1, i), output_width), clear(cells_[i], width);
    team_.barrier.wait(layer.split.slices);
    return count;
  }

  Team<T>& team_;
  const Forward& io_;
  std::optional<Right<T>> input_weights_, recurrent_weights_, output_weights_;
  const Matrix<T> bias_, projected_, recurrent_, cells_, unprojected_;
};

template <class T>
bool run_layer(const Shape& shape, Split split, const Weights::value_type* weights, PackedWeights* packed,
               const Forward& io) {
  const Layer<T> layer(shape, split, weights, packed);
  if (io.saved) layer.check_saved(io.saved_size);
  Crew<Team<T>> teams;
  Crew<ForwardWorker<T>> workers;
  for (int w = 0; w < shape.directions * split.groups * split.slices; ++w) {
    if (w % split.slices == 0) teams.push_back(std::make_unique<Team<T>>(layer));
    workers.push_back(std::make_unique<ForwardWorker<T>>(layer, w, *teams.back(), io));
  }
  return run_workers(workers, split, [&](int thread, int threads) {
    if (!layer.schedule.has_padding()) return;
    const Index outputs = shape.directions * shape.outputs, cells = shape.directions * shape.hidden;
    layer.schedule.for_each_row(thread, threads, [&](Index row, bool is_live) {
      if (is_live) return;
      clear(array<T>(io.y, row * outputs), outputs);
      if (io.cells) clear(array<T>(io.cells, row * cells), cells);
    });
  });
}

template <class T>
void run_layers(Shape shape, std::array<Split, 2> splits, const Weights& weights, PackedWeights* packed, Forward io) {
  const Index layers = weights.size() / shape.directions, width = shape.directions * shape.outputs;
  const Index bytes = shape.rows * width * sizeof(T), states = shape.directions * shape.batch * sizeof(T);
  const Workspace between[] = {Workspace(bytes * (layers > 1)), Workspace(bytes * (layers > 2))};
  for (Index l = 0; l < layers; ++l) {
    Forward own = io;
    if (l + 1 < layers) own.y = Address(between[l % 2].as<T>()), own.cells = 0;
    const Split split = splits[l > 0];
    const auto* first = &weights[l * shape.directions];
    if (!run_layer<T>(shape, split, first, packed, own))
      run_layer<T>(shape, {split.threads, split.groups, 1}, first, packed, own);
    io.x = own.y, shape.inputs = width;
    for (Address* h : {&io.h0, &io.hn}) *h += *h ? states * shape.outputs : 0;
    for (Address* c : {&io.c0, &io.cn}) *c += *c ? states * shape.hidden : 0;
  }
}

}  // namespace

void forward(const Shape& shape, std::array<Split, 2> splits, const Weights& weights, PackedWeights* packed,
             const Forward& io) {
  (shape.is_double ? run_layers<double> : run_layers<float>)(shape, splits, weights, packed, io);
}

}  // namespace fastpose::recurrent
