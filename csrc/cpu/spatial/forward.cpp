// Multiply, inverse transform, bias, log and sum, with no message leaving the cache.
//
// The sum of logs is the log of a product. Each factor is scaled by a power of two that centres its range on 1,
// and the log is taken early only if the product could otherwise leave the floating-point range.
#include "cpu/spatial/sweep.h"

namespace fastpose::spatial {
namespace {

// A task is a block of samples by joints, through all the sources.
struct Blocks {
  Index sample_parts, joint_parts;
};

// The blocks that end soonest. Every block makes its own operands, at these costs relative to a message.
Blocks choose_blocks(Index samples, Index joints, Index most_cells, int threads, bool frozen) {
  const double map_cost = 0.8, prior_cost = frozen ? 0.6 : 1.7;
  Blocks best{samples, joints};
  double soonest = INFINITY;
  for (Index joint_parts = 1; joint_parts <= joints; ++joint_parts) {
    const Index width = ceil_div(joints, joint_parts);
    if (width > most_cells) continue;
    const Index fewest_rounds = ceil_div(joint_parts * ceil_div(samples, most_cells / width), threads);
    for (const Index rounds : {fewest_rounds, fewest_rounds + 1}) {
      const Index sample_parts = std::min(samples, rounds * threads / joint_parts);
      const Index height = ceil_div(samples, sample_parts);
      const double time =
          ceil_div(sample_parts * joint_parts, threads) * (height * width + height * map_cost + width * prior_cost);
      if (time < soonest) soonest = time, best = {sample_parts, joint_parts};
    }
  }
  return best;
}

template <class T, class Stored>
class Forward : Pass<T, Stored> {
  using Base = Pass<T, Stored>;
  using V = Vector<T>;
  using Limits = std::numeric_limits<T>;
  using Base::call, Base::convolver, Base::header, Base::height, Base::n, Base::settings, Base::strips, Base::width;

 public:
  Forward(const Pass<T, Stored>& pass, int method, Address spectra, Address out)
      : Base(pass),
        method_(method),
        spectra_(reinterpret_cast<const V*>(spectra)),
        out_(reinterpret_cast<Stored*>(out)) {}

  // Returns whether any result was left to the next method.
  bool run() {
    const Work work = this->work_of(method_);
    const Index samples = work.samples.size(), joints = work.joints.size(), plane = strips * height;
    const Index most_cells = std::max<Index>(products_bytes / (plane * vector_bytes), 32);
    const Blocks blocks = choose_blocks(samples, joints, most_cells, call.threads, spectra_);
    const Index rows = ceil_div(samples, blocks.sample_parts), columns = ceil_div(joints, blocks.joint_parts);
    const Index tasks = blocks.sample_parts * blocks.joint_parts, threads = std::min<Index>(call.threads, tasks);

    Sweep<T> sweep(*this, threads, rows, columns, false);
    std::vector<Cell> cells(threads * rows * columns);
    const Workspace products(cells.size() * plane * vector_bytes);
    for_each_task(threads, tasks, [&](int thread, Index task) {
      const Span some_samples = Span::part(samples, task / blocks.joint_parts, blocks.sample_parts);
      const Span some_joints = Span::part(joints, task % blocks.joint_parts, blocks.joint_parts);
      for (Index source = 0; source < call.sources; ++source) {
        const auto meet = [&](Slot<T>& map, Slot<T>& prior, Index cell) {
          cell += thread * rows * columns;
          add_message(sweep.scratch(thread), source, map, prior, cells[cell], products.as<V>() + cell * plane);
        };
        sweep.run(thread, work, some_samples, some_joints, meet, [](const Slot<T>&) {});
      }
    });
    return deferred_;
  }

 private:
  static constexpr Index products_bytes = 8 << 20;  // of one thread
  // No input is NaN and nothing overflows while a message stays below this.
  static constexpr double largest_message = sizeof(T) == 4 ? 1e25 : 1e290;

  // One (sample, joint) under construction.
  struct alignas(64) Cell {
    bool live;     // this method is to compute it
    bool started;  // `out` holds the log of earlier factors
    int spread;    // the product lies within 2^spread of 1 either way; 0 if it has no factor
    int shift;     // the true product is 2^shift times as large
    double error;  // the estimate of round-off in the log-energy
  };

  const V* operand(V* scratch, Index source, Slot<T>& slot) const {
    if (spectra_ && slot.plane == Plane::prior)
      return spectra_ + (slot.member * call.sources + source) * this->operand_size(Plane::prior);
    if (slot.fresh) this->make_operand(scratch, slot.plane, slot.member, source, slot.step, slot.operand);
    slot.fresh = false;
    return slot.operand;
  }

  void add_message(V* scratch, Index source, Slot<T>& sample, Slot<T>& joint, Cell& cell, V* product) {
    std::uint8_t& method = this->method_of(sample.member, joint.member);
    if (source == 0) cell = {method == method_, false, 0, 0, 0};
    if (!cell.live) return;
    const V *map = operand(scratch, source, sample), *prior = operand(scratch, source, joint);
    Stored* out = out_ + (sample.member * call.joints + joint.member) * height * width;
    const auto defer = [&] { cell.live = false, deferred_ = true, ++method; };

    // No message exceeds the product of the Euclidean norms.
    const auto x = this->norms_of(map), k = this->norms_of(prior);
    const double norms = x.euclidean * k.euclidean;
    const double bias = this->background(joint.member, source).first;
    if (!(norms + bias < largest_message)) {
      if (sizeof(T) == 4) return defer();
      std::fill_n(out, height * width, std::numeric_limits<Stored>::quiet_NaN());
      cell.live = false;
      return;
    }
    const int low = std::ilogb(bias), high = std::ilogb(norms + bias);
    const int shift = (low + high) / 2, spread = (high - low) / 2 + 2;
    if (cell.spread + spread > -Limits::min_exponent) take_log(cell, product, out);
    convolver.convolve(scratch + this->column_size, map + header, prior + header);
    // Kept spectra come from main memory, so start on the next one.
    const V* next = spectra_ && joint.fresh ? prior + joint.step * this->operand_size(Plane::prior) : nullptr;
    joint.fresh = false;
    const T least = multiply_in(scratch, bias, std::ldexp(T(1), -shift), cell.spread == 0, product, next);
    cell.spread += spread, cell.shift += shift;

    cell.error += this->round_off(x, k) / (std::max<T>(least, 0) + bias);
    if (cell.error > settings.accuracy.tolerance) return defer();
    if (source == call.sources - 1) take_log(cell, product, out);
  }

  // Multiplies the product by scale * (message + bias). Returns the message's least value. Prefetches `next`.
  T multiply_in(V* scratch, T bias, T scale, bool first, V* product, const V* next) const {
    V *column = scratch, *work = scratch + this->column_size;
    const Index rows = height;
    const V floor = splat(bias * scale);
    const V* const end = next ? next + this->operand_size(Plane::prior) : next;
    V lows = splat(Limits::infinity());
    for (Index strip = 0; strip < strips; ++strip, product += rows) {
      convolver.read(work, Plane::message, strip, column);
      V low = lows;
      for (Index row = 0; row < rows; ++row) {
        prefetch(product + rows + row);
        if (next < end)
          for (int i = 0; i < 4; ++i) prefetch(next++);
        const V message = column[row], factor = maximum(floor, message * scale + floor);
        low = minimum(low, message);
        product[row] = first ? factor : product[row] * factor;
      }
      lows = this->first_lanes(this->lanes_in(strip, width)) ? low : lows;
    }
    return -this->largest_lane(-lows);
  }

  // Moves the product into `out`.
  void take_log(Cell& cell, const V* product, Stored* out) const {
    const Cell old = cell;
    for (Index row = 0; row < height; ++row)
      for (Index strip = 0; strip < strips; ++strip) {
        Stored* to = out + row * width + strip * n;
        const int count = this->lanes_in(strip, width);
        const V log = shifted_log(product[strip * height + row], old.shift);
        this->put(to, old.started ? log + this->fetch(to, count) : log, count);
      }
    cell.started = true, cell.spread = cell.shift = 0;
  }

  const int method_;
  const V* const spectra_;
  Stored* const out_;
  std::atomic<bool> deferred_{false};
};

}  // namespace

Index Model::spectrum_bytes() const {
  Index vectors = 0;
  with_method(0, [&](const auto& convolver, auto stored) {
    vectors = Pass(settings_, convolver, Call{}, stored).operand_size(Plane::prior);
  });
  return vectors * vector_bytes;
}

void Model::transform_priors(const Call& call, Address spectra) const {
  with_method(0, [&](const auto& convolver, auto stored) {
    const Pass pass(settings_, convolver, call, stored);
    using V = typename decltype(pass)::V;
    const Index size = pass.operand_size(Plane::prior);
    const Workspace scratch(call.threads * pass.scratch_size * vector_bytes);
    for_each_task(call.threads, call.joints, [&](int thread, Index joint) {
      for (Index source = 0; source < call.sources; ++source)
        pass.make_operand(scratch.as<V>() + thread * pass.scratch_size, Plane::prior, joint, source, 1,
                          reinterpret_cast<V*>(spectra) + (joint * call.sources + source) * size);
    });
  });
}

void Model::forward(const Call& call, Address spectra, Address out) const {
  std::memset(reinterpret_cast<void*>(call.methods), 0, call.batch * call.joints);
  bool pending = true;
  for (int method = 0; pending; ++method)
    with_method(method, [&](const auto& convolver, auto stored) {
      pending = Forward(Pass(settings_, convolver, call, stored), method, method == 0 ? spectra : 0, out).run();
    });
}

}  // namespace fastpose::spatial
