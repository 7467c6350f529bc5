// The backward pass. It recomputes each message, and sums gradients as operands, so each is transformed back once.
#include "cpu/spatial/sweep.h"

namespace fastpose::spatial {
namespace {

// A task is one source with one part of the joints. Each part has its own gradient of the maps.
template <class Stored>
struct Gradients {
  const Stored* out;
  Stored *heatmaps, *weight, *bias;
  Index parts;
  Stored* further_heatmaps;  // of the parts after the first
};

// The largest entries of the maps' and the weight's gradients, and estimates of their round-off.
struct alignas(64) Noise {
  double largest[2] = {}, error[2] = {};  // by Plane

  void include(const Noise& other) {
    for (int i = 0; i < 2; ++i)
      largest[i] = std::max(largest[i], other.largest[i]), error[i] = std::max(error[i], other.error[i]);
  }

  // No method helps an infinite cotangent, which loss scaling makes on purpose.
  bool exceeds(double tolerance) const {
    const auto over = [&](int i) { return std::isfinite(error[i]) && error[i] > tolerance * largest[i]; };
    return over(0) || over(1);
  }
};

template <class T, class Stored>
class Backward : Pass<T, Stored> {
  using Base = Pass<T, Stored>;
  using V = Vector<T>;
  using Base::call, Base::convolver, Base::header, Base::height, Base::n, Base::settings, Base::strips, Base::width;

 public:
  // The first method overwrites every gradient. The others add to them.
  Backward(const Pass<T, Stored>& pass, int method, const Gradients<Stored>& gradients)
      : Base(pass), method_(method), gradients_(gradients) {}

  Noise run() const {
    const Work work = this->work_of(method_, method_ == 0);
    const Index samples = work.samples.size(), joints = work.joints.size(), parts = gradients_.parts;
    if (samples == 0) return {};
    const Index tasks = call.sources * parts, threads = std::min<Index>(call.threads, tasks);
    Sweep<T> sweep(*this, threads, samples, ceil_div(joints, parts), true);
    std::vector<Noise> noise(threads);
    for_each_task(threads, tasks, [&](int thread, Index task) {
      const Index source = task / parts, part = task % parts;
      V* scratch = sweep.scratch(thread);
      sweep.run(
          thread, work, {0, samples}, Span::part(joints, part, parts),
          [&](Slot<T>& map, Slot<T>& prior, Index) { differentiate(scratch, source, map, prior); },
          [&](const Slot<T>& slot) { noise[thread].include(close(scratch, source, part, slot)); });
    });
    for (const Noise& other : noise) noise[0].include(other);
    return noise[0];
  }

 private:
  void differentiate(V* scratch, Index source, Slot<T>& map, Slot<T>& prior) const {
    if (this->method_of(map.member, prior.member) != method_) return;
    for (const Slot<T>* slot : {&map, &prior})
      if (slot->fresh) this->make_operand(scratch, slot->plane, slot->member, source, slot->step, slot->operand);

    V *column = scratch, *work = scratch + this->column_size;
    const auto [bias, slope] = this->background(prior.member, source);
    const V floor = splat(bias);
    const Index rows = height, pitch = width;
    const Stored* dout = gradients_.out + (map.member * call.joints + prior.member) * rows * pitch;
    const bool correlating = gradients_.heatmaps || gradients_.weight;
    V dbias{};
    typename Base::Gauge gauge;
    convolver.convolve(work, map.operand + header, prior.operand + header);
    for (Index strip = 0; strip < strips; ++strip, dout += n) {
      convolver.read(work, Plane::message, strip, column);
      const int count = this->lanes_in(strip, pitch);
      V total{};
      for (Index row = 0; row < rows; ++row) {
        const V dmessage = this->fetch(dout + row * pitch, count) / maximum(floor, column[row] + floor);
        column[row] = dmessage, total += dmessage;
        gauge.add(maximum(dmessage, -dmessage));
      }
      dbias += total;
      if (correlating) convolver.write(work, Plane::message, strip, column);
    }
    if (correlating)
      convolver.correlate(work, map.operand + header, prior.operand + header,
                          {gradients_.heatmaps ? map.gradient : nullptr, map.fresh},
                          {gradients_.weight ? prior.gradient : nullptr, prior.fresh});
    prior.dbias += slope * this->sum_of_lanes(dbias);
    const auto norms = gauge.norms(rows * pitch);
    map.variance += std::pow(this->round_off(norms, this->norms_of(prior.operand)), 2);
    prior.variance += std::pow(this->round_off(norms, this->norms_of(map.operand)), 2);
    map.fresh = prior.fresh = false;
  }

  // Takes a slot's gradient back through the clamp or the softplus, and into its tensor.
  Noise close(V* scratch, Index source, Index part, const Slot<T>& slot) const {
    const bool adding = method_ > 0, is_map = slot.plane == Plane::map;
    const Index index = slot.member * call.sources + source;
    if (!is_map && gradients_.bias) gradients_.bias[index] = slot.dbias + (adding ? gradients_.bias[index] : 0);
    Stored* gradient = is_map ? gradients_.heatmaps : gradients_.weight;
    if (!gradient) return {};
    if (is_map && part > 0)
      gradient = gradients_.further_heatmaps + (part - 1) * call.batch * call.sources * height * width;

    const auto area = this->region(slot.plane, slot.member, source);
    const Index whole = is_map ? height * width : settings.rows.kernel * settings.columns.kernel;
    if (!adding) {
      Stored* unwritten = gradient + index * whole;
      for (Index row = 0; !slot.fresh && row < area.rows; ++row) {
        Stored* used = gradient + area.offset + row * area.pitch;
        std::fill(unwritten, used, 0);
        unwritten = used + area.columns;
      }
      std::fill(unwritten, gradient + (index + 1) * whole, 0);
    }
    if (slot.fresh) return {};

    V *column = scratch, *work = scratch + this->column_size;
    // Rounded up, so that the clamp's edge is where float64 puts it.
    const Stored near = settings.eps;
    const T beta = settings.beta, eps = near < settings.eps ? std::nextafter(near, Stored(INFINITY)) : near;
    V highs{};
    convolver.restore(work, slot.plane, slot.gradient);
    for (Index strip = 0; strip * n < area.columns; ++strip) {
      convolver.read(work, slot.plane, strip, column);
      const Stored* input = this->tensor(slot.plane) + area.offset + strip * n;
      Stored* to = gradient + area.offset + strip * n;
      const int count = this->lanes_in(strip, area.columns);
      V high = highs;
      const auto drain = [&](auto chain) {
        for (Index row = 0; row < area.rows; ++row, input += area.pitch, to += area.pitch) {
          prefetch(input + 2 * n), prefetch(to + 2 * n);
          const V value = chain(this->fetch(input, count), column[row]);
          high = maximum(high, maximum(value, -value));
          this->put(to, adding ? value + this->fetch(to, count) : value, count);
        }
      };
      if (is_map) drain([&](V x, V dx) { return x < eps ? V{} : dx; });
      else drain([&](V w, V dk) { return dk * sigmoid(w * beta); });
      highs = this->first_lanes(count) ? high : highs;
    }
    const double largest = this->norms_of(slot.operand).largest;
    const double steepest = is_map ? largest > eps : -std::expm1(-beta * largest);
    Noise noise;
    noise.largest[int(slot.plane)] = this->largest_lane(highs);
    noise.error[int(slot.plane)] = steepest * std::sqrt(slot.variance);
    return noise;
  }

  const int method_;
  const Gradients<Stored> gradients_;
};

// The split of the joints that ends soonest. A part costs about one joint more, for transforming the maps again.
Index count_parts(const Call& call) {
  const auto time = [&](Index parts) {
    return ceil_div(call.sources * parts, call.threads) * (ceil_div(call.joints, parts) + 1);
  };
  Index best = 1;
  for (Index parts = 2; parts <= std::min<Index>(call.joints, 4); ++parts)
    if (time(parts) < time(best)) best = parts;
  return best;
}

}  // namespace

void Model::backward(Call call, Address dout, Address dheatmaps, Address dweight, Address dbias) const {
  const Index parts = count_parts(call), further = dheatmaps ? parts - 1 : 0;
  const Index sample_size = call.sources * settings_.rows.size * settings_.columns.size;
  const Index size = call.batch * sample_size;
  const Workspace partial(further * size * (settings_.float64 ? sizeof(double) : sizeof(float)));

  const auto* flags = reinterpret_cast<const std::uint8_t*>(call.methods);
  std::vector<std::uint8_t> methods(flags, flags + call.batch * call.joints);
  call.methods = reinterpret_cast<Address>(methods.data());

  // What was enough for the log-energies may leave a gradient as mere noise, as when every message falls off the
  // map. Then all start again from a better method. The last has no such noise.
  const std::size_t last = convolvers_.size() - 1;
  for (std::size_t least = 0;; ++least) {
    for (std::uint8_t& method : methods) method = std::clamp<std::size_t>(method, least, last);
    Noise noise;
    for (std::size_t method = 0; method <= last; ++method)
      with_method(method, [&](const auto& convolver, auto stored) {
        using Stored = decltype(stored);
        const auto at = [](Address address) { return reinterpret_cast<Stored*>(address); };
        const Gradients<Stored> gradients{at(dout), at(dheatmaps), at(dweight), at(dbias), parts, partial.as<Stored>()};
        noise.include(Backward(Pass(settings_, convolver, call, stored), method, gradients).run());
      });
    if (least == last || !noise.exceeds(settings_.accuracy.tolerance)) break;
  }

  if (further > 0)
    with_method(0, [&](const auto&, auto stored) {
      using Stored = decltype(stored);
      for_each_task(call.threads, call.batch, [&](int, Index sample) {
        for (Index part = 0; part < further; ++part)
          for (Index i = sample * sample_size; i < (sample + 1) * sample_size; ++i)
            reinterpret_cast<Stored*>(dheatmaps)[i] += partial.as<Stored>()[part * size + i];
      });
    });
}

}  // namespace fastpose::spatial
